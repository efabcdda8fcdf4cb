"""Cohorts: from files on disk to a subject table and connectomes."""
