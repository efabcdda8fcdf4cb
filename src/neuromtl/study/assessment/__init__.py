"""Runs the functions of ``statistics`` on the folds of a study, on an evaluation, or on finished runs."""
