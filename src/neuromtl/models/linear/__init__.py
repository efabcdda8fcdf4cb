"""Centralized square-root multi-task regression, the baselines of its paper, and ridge."""
