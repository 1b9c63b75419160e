"""Rewrites a TorchDynamo graph, for `fuse` and the backend alike. `passes` lists the steps."""
