"""Autocast by the name of its dtype."""

import torch

DTYPES = ("bfloat16", "float16", "float32")


def make_autocast(device: str, dtype: str) -> torch.autocast:
    """Returns a context that is disabled for float32."""
    return torch.autocast(device, getattr(torch, dtype), enabled=dtype != "float32")
