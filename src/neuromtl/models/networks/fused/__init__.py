"""The optimised training of MMoE with Adam, in which the first layer never stores its gradient."""
