"""Hardware-specific code: matrix products, numba compilation, and the selection of GPU fast paths."""
