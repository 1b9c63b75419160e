"""The checks that precede an in-place operation on x."""

from typing import Any

import torch
from torch import Tensor

from .._compat.core import get_direct_apply, get_unwritable_reason
from .operands import to_strided


def has_internal_overlap(x: Tensor) -> bool:
    max_offset, is_nested = 0, True
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        is_nested &= size == 1 or stride > max_offset
        max_offset += (size - 1) * stride
    if is_nested or x.numel() > max_offset + 1:
        return not is_nested
    # Only unusual results of as_strided and unfold get here.
    return torch.arange(max_offset + 1).as_strided(x.shape, x.stride()).unique().numel() < x.numel()


def check_writable(op: str, x: Tensor, needs_grad: bool) -> None:
    if not x.is_contiguous() and has_internal_overlap(x):
        raise RuntimeError(
            f"{op}: more than one element of x refers to a single memory location, so the writes "
            "would overlap; clone() it first"
        )
    if reason := get_unwritable_reason(x, needs_grad):
        raise RuntimeError(
            f"{op}: x is {reason}, which an in-place operation cannot change; clone() it first"
        )


def clone_if_aliased(parameter: Tensor, x: Tensor) -> Tensor:
    """A parameter that backward can still read after x is overwritten."""
    return parameter.clone() if parameter.untyped_storage() is x.untyped_storage() else parameter


class WriteBack(torch.autograd.Function):
    """x.copy_(result), whose own backward rejects a sparse gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, result: Tensor) -> Tensor:
        ctx.mark_dirty(x)
        return x.copy_(result)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        grad = to_strided(grad)
        return torch.zeros_like(grad), grad


write_back = get_direct_apply(WriteBack)
