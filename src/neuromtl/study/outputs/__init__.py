"""The outputs of a study: result tables and the saved model."""
