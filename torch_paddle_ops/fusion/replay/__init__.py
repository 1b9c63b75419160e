"""Replays a captured graph as CUDA graphs, so that a call runs no Python for each layer.

`eligibility` checks a graph once, `policy` decides for each call, `recording` holds the CUDA graphs
and their buffers, and `autograd` differentiates them. Only `cuda` calls into CUDA.
"""
