"""Counts the norms and activations of public models that `fuse` runs on the kernels."""
