"""The GPU back end: accelerated proximal gradient steps on a batch of fits."""
