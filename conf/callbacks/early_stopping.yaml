# Stop each network independently, validating on a tenth of its training subjects.
early_stopping:
  patience: 3  # epochs without a better validation loss
