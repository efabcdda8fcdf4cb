"""Trains chunks of outer folds, and selects their hyperparameters in inner folds."""
