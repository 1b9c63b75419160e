"""Channels-last implementations of the convolutions that are slow in cuDNN. They are internal.

Each takes `(x, weight, bias, *Options)`, computes in x's dtype, and returns a channels-last tensor.
"""
