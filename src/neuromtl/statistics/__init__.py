"""Intervals, baselines, permutation tests and findings. Arrays and tables go in, and typed results come out."""
