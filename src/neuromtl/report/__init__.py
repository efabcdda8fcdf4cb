"""The HTML report, its figures and the terminal summary. All are built from a run directory alone."""
