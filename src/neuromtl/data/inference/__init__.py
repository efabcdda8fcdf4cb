"""Inference of how scans are stored: series or matrix, which axis is time, r or Fisher z, and the edge order."""
