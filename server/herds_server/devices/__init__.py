"""A node's accelerator: the interface to a chip, CUDA behind it, and all the logic above it."""
