"""Benchmarks torch_paddle_ops against its baselines: python -m benchmarks --help."""
