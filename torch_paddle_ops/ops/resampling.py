"""Pools and upsampling, on kernels that gather a box of the source for each element.

Each is separable: along one axis it is a banded matrix, and its gradient is the transpose. The
matrices come from PyTorch's own 1-D operations, so every option keeps PyTorch's meaning.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compat.core import get_direct_apply
from .fast_path import can_use_backward_kernel
from .kernels import define_kernel_op
from .operands import DTYPE_CODES, cast, get_compute_dtype, to_strided

_SCHEMA = "Tensor source, Tensor[] tables, bool is_channels_last"
_resample = define_kernel_op(f"resample({_SCHEMA}, int dtype) -> Tensor")
_max_forward = define_kernel_op(
    f"max_pool_forward({_SCHEMA}, bool saves_codes) -> (Tensor, Tensor?)"
)
_max_backward = define_kernel_op(f"max_pool_backward({_SCHEMA}, Tensor codes) -> Tensor")


class ResamplePlan(NamedTuple):
    function: Callable[[Tensor], Tensor]  # PyTorch's call
    tables: list[Tensor]
    transposed_tables: list[Tensor]
    dtype: torch.dtype  # of the output
    is_pool: bool
    is_max: bool


def make_table(matrix: Tensor, like: Tensor) -> Tensor:
    """Each row of a banded matrix as its first nonzero column, their count, and their values."""
    is_tap = matrix != 0
    first, count = is_tap.byte().argmax(1, keepdim=True), is_tap.sum(1, keepdim=True)
    columns = first + torch.arange(int(count.max()), device=matrix.device)
    weights = matrix.gather(1, columns.clamp(max=matrix.shape[1] - 1))
    return torch.cat([first, count, weights], 1).to(like.device, get_compute_dtype(like.dtype))


def make_tables(matrices: Sequence[Tensor], like: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    """Takes an [input size, output size] matrix for each axis."""
    return [make_table(m.T, like) for m in matrices], [make_table(m, like) for m in matrices]


def _is_channels_last(x: Tensor) -> bool:
    """prefers_channels_last() for a tensor with no size-1 dimension, in far less host time."""
    sizes, strides, extent = x.shape, x.stride(), 1
    for dim in 1, *range(len(sizes) - 1, 1, -1), 0:
        if strides[dim] < extent:
            return False
        extent = strides[dim] * sizes[dim]
    return True


def apply_no_grad(plan: ResamplePlan, x: Tensor) -> Tensor:
    if plan.is_max:
        return _max_forward(x, plan.tables, _is_channels_last(x), False)[0]
    return _resample(x, plan.tables, _is_channels_last(x), DTYPE_CODES[plan.dtype])


def _differentiate_in_pytorch(ctx: Any, grad: Tensor, x: Tensor | None) -> Tensor:
    create_graph = torch.is_grad_enabled()
    if x is None:  # the operation is linear
        dtype = get_compute_dtype(ctx.dtype)
        x = torch.zeros(ctx.shape, dtype=dtype, device=grad.device, requires_grad=True)
    with torch.enable_grad():
        out = ctx.plan.function(x)
    grad = cast(to_strided(grad), out.dtype)
    return torch.autograd.grad(out, x, grad, create_graph=create_graph)[0]


class PaddleResample(torch.autograd.Function):
    """Like PyTorch's, a pool saves its input, and gives its gradient the input's format."""

    @staticmethod
    def forward(ctx: Any, plan: ResamplePlan, x: Tensor) -> Tensor:
        ctx.plan, ctx.shape, ctx.dtype = plan, x.shape, x.dtype
        ctx.set_materialize_grads(False)
        if plan.is_max:
            out, codes = _max_forward(x, plan.tables, _is_channels_last(x), True)
        else:
            out, codes = apply_no_grad(plan, x), None
        ctx.save_for_backward(x if plan.is_pool else None, codes)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        if grad is None:
            return None, None
        x, codes = ctx.saved_tensors
        # It may be a slice of a concatenation's gradient, beyond the kernel's 32-bit offsets.
        if (
            not can_use_backward_kernel(grad)
            or grad.untyped_storage().size() >= grad.itemsize << 31
        ):
            return None, _differentiate_in_pytorch(ctx, grad, x)
        arguments = grad, ctx.plan.transposed_tables, _is_channels_last(grad if x is None else x)
        if codes is None:
            return None, _resample(*arguments, DTYPE_CODES[ctx.dtype])
        return None, _max_backward(*arguments, codes)


apply_with_grad = get_direct_apply(PaddleResample)
