"""Memory formats: which strides are known, which are observable, and which format is faster."""
