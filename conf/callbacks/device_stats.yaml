# Log the GPU's memory, or the processor's load and memory. It needs a logger.
device_stats: {}
