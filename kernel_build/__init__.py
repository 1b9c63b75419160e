"""Builds csrc into one library for each target: every CPU instruction set, and CUDA.

The libraries use only LibTorch's stable ABI and no Python API, so one wheel serves every Python,
and every torch from 2.10 on. This package is not installed; docs/building.md has its options.
"""
