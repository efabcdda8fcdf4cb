"""Atlases, region files, and the pairing and mapping of regions between atlases."""
