"""Validation of scans: quality thresholds, outliers, duplicates and overlap with a training set."""
