"""Shared pytest marks."""

import pytest
import torch

from tests.support.reference import force_decomposition

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="needs TorchScript")
each_dispatch_path = pytest.mark.parametrize(
    "dispatch_path", [lambda f: f, force_decomposition], ids=["kernel", "decomposition"]
)
