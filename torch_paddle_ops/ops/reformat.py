"""Copies between memory formats. Here `torch.channels_last` also applies to rank 3."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._compat.core import is_legacy_batched
from .fast_path import can_use_kernel
from .kernels import define_kernel_op

MIN_TRANSPOSED_COUNT = 2**19  # from there, a tiled transpose is faster than PyTorch's copy

_make_contiguous = define_kernel_op("contiguous(Tensor x) -> Tensor")


def empty_channels_last(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    order = 0, *range(2, len(shape)), 1
    return torch.empty_permuted(shape, order, dtype=dtype, device=like.device)


def _should_transpose(x: Tensor, dtype: torch.dtype) -> bool:
    """The kernel is not differentiable, and gives size-1 dimensions its own strides."""
    if not can_use_kernel(x) or x.dtype != dtype or x.numel() < MIN_TRANSPOSED_COUNT:
        return False
    return not (torch.is_grad_enabled() or 1 in x.shape[1:] or is_legacy_batched(x))


def copy_to_format(x: Tensor, dtype: torch.dtype, memory_format: torch.memory_format) -> Tensor:
    if memory_format is torch.contiguous_format:
        if _should_transpose(x, dtype) and not x.is_contiguous():
            return _make_contiguous(x)
        return x.to(dtype, copy=True, memory_format=memory_format)
    if _should_transpose(x, dtype) and not (moved := x.movedim(1, -1)).is_contiguous():
        return _make_contiguous(moved).movedim(-1, 1).detach()  # which is no view for autograd
    if x.dim() > 3:
        return x.to(dtype, copy=True, memory_format=get_channels_last(x.dim()))
    return empty_channels_last(x, x.shape, dtype).copy_(x)


def get_channels_last(rank: int) -> torch.memory_format:
    return torch.channels_last_3d if rank == 5 else torch.channels_last


def copy_to_channels_last(x: Tensor, dtype: torch.dtype) -> Tensor:
    return copy_to_format(x, dtype, torch.channels_last)


def convert_to_format(x: Tensor, dtype: torch.dtype, memory_format: torch.memory_format) -> Tensor:
    """Like `Tensor.to`, it returns x itself if that has the dtype and the format."""
    is_contiguous = memory_format is torch.contiguous_format
    if x.dtype != dtype or not (x if is_contiguous else x.movedim(1, -1)).is_contiguous():
        return copy_to_format(x, dtype, memory_format)
    return x if x.dim() == 3 else x.to(memory_format=memory_format)  # for size-1 dimensions
