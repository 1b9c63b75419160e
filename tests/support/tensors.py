"""Tensors with a particular memory format or autograd state."""

import torch


def to_channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


def make_channels_last_view(values):
    """Returns a channels-last view of a permuted copy of `values`, at any rank."""
    return values.movedim(1, -1).contiguous().movedim(-1, 1)


def make_inference_tensor(values):
    with torch.inference_mode():
        return values.clone()
