"""Benchmarks of neuromtl against other libraries, on simulated data: ``python -m benchmarks``."""
