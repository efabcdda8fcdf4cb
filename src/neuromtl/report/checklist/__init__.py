"""The TRIPOD+AI reporting checklist (Collins et al., 2024), filled in from a run."""
