"""The CPU back end. Its modules import numba, which is slow to import, so import them lazily."""
