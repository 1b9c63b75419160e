"""The measurements from which the heuristics of `fuse` are derived."""
