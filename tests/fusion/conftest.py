import pytest

from torch_paddle_ops.graph.patterns import norm


@pytest.fixture(autouse=True)
def _fuse_small_norms(monkeypatch):
    """On a GPU, most tests' tensors are small enough to be left to PyTorch."""
    monkeypatch.setattr(norm, "MIN_ELEMENT_COUNTS", {})
