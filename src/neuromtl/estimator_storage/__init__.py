"""Fitted scikit-learn estimators as skops archives: the trusted types, migration and validation."""
