"""The cohorts that ``data`` can name, and cohorts from arrays."""
