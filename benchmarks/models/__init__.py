"""Whole networks: python -m benchmarks.models --help."""
