"""Cross-validation, scores, run directories and saved models."""
