# The run directory only.
name: local
