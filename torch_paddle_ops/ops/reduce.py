"""reduce_sum, reduce_mean, reduce_max and reduce_min.

Short contiguous rows use the kernels (the tiny path). Other inputs use PyTorch (the library path).
"""

import math
import weakref
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled
from torch.masked import MaskedTensor

from .._compat.core import (
    get_direct_apply,
    get_shape,
    guard_or_false,
    is_any_autocast_enabled,
    is_compiled_with_gradients,
)
from .fast_path import Function, can_use_backward_kernel, make_dispatcher
from .kernels import define_kernel_op
from .operands import FLOATS, Shape, cast, does_autocast_promote, get_compute_dtype, to_strided
from .registry import define_public_op
from .ties import CompiledExtreme, split_gradient_among_ties

MAX_ROW_LENGTH = 832  # kMaxRowLength in csrc/core/layout.h
LIBRARY: dict[str, Callable[..., Tensor]] = {
    "sum": torch.sum,
    "mean": torch.mean,
    "max": torch.amax,
    "min": torch.amin,
}

_FORWARD = {
    op: define_kernel_op(
        f"reduce_{op}_forward(Tensor x, int axes, bool keepdim, bool widen) -> Tensor"
    )
    for op in LIBRARY
}
_WITH_TIES = {
    op: define_kernel_op(
        f"reduce_{op}_forward_with_ties(Tensor x, int axes, bool keepdim) -> (Tensor, Tensor?)",
        torch.Tag.dynamic_output_shape,  # the size of the tie mask depends on the device
    )
    for op in ("max", "min")
}
_backward_broadcast = define_kernel_op(
    "reduce_even_backward(Tensor grad, int[] sizes, int[] strides, int axes, bool mean) -> Tensor"
)
_backward_ties = define_kernel_op(
    "reduce_ties_backward(Tensor grad, Tensor x, Tensor out, Tensor? ties, int axes) -> Tensor"
)


class AxisError(RuntimeError, IndexError):
    """For an invalid axis, PyTorch raises either base class."""


def normalize_axes(
    op: str, shape: Shape, dtype: torch.dtype, axis: Sequence[int] | None
) -> tuple[int, ...]:
    """Validates `axis`, and returns the axes to reduce, non-negative and sorted."""
    if op == "mean" and not (dtype.is_floating_point or dtype.is_complex):
        raise RuntimeError(f"reduce_mean: x has dtype {dtype}; expected a float dtype")
    if any(isinstance(d, float | bool) for d in axis or ()):
        raise AxisError(f"reduce_{op}: axis is {list(axis or ())}; expected integers")
    bound = max(len(shape), 1)  # a 0-d tensor has axes 0 and -1, as in PyTorch and Paddle
    if any(not -bound <= d < bound for d in axis or ()):
        raise AxisError(
            f"reduce_{op}: axis {list(axis or ())} is out of range for x {list(shape)}; "
            f"expected {-bound} to {bound - 1}"
        )
    axes = sorted(d % bound for d in axis or range(bound))
    if len(set(axes)) < len(axes):
        raise AxisError(
            f"reduce_{op}: axis {list(axis or ())} is repeated for x {list(shape)}; "
            "expected each axis once"
        )
    if op in ("max", "min") and shape and any(guard_or_false(shape[d] == 0) for d in axes):
        raise AxisError(
            f"reduce_{op}: axis {axes} of x {list(shape)} is empty; expected at least one element"
        )
    return tuple(axes) if shape else ()


class Plan(NamedTuple):
    op: str
    shape: Shape
    strides: Shape
    axes: tuple[int, ...]
    mask: int | None  # a bit for each axis; None on the library path


@lru_cache(1024, typed=True)
def make_launch_plan(op: str, shape: Shape, strides: Shape, dtype: torch.dtype, *axis: int) -> Plan:
    axes = normalize_axes(op, shape, dtype, axis)
    is_tiny = dtype in (*FLOATS, torch.int32, torch.int64) and 0 not in shape and len(shape) < 63
    length = 1
    for stride, size in sorted((strides[d], shape[d]) for d in axes if shape[d] > 1):
        is_tiny &= stride == length
        length *= size
    mask = sum(1 << int(d) for d in axes) if is_tiny and length <= MAX_ROW_LENGTH else None
    return Plan(op, shape, strides, axes, mask)


def decompose_backward(
    op: str, grad: Tensor, shape: Shape, axes: tuple[int, ...], saved: Sequence[Tensor]
) -> Tensor:
    """The backward kernels in differentiable operations. For max and min, `saved` is x, out."""
    grad, kept_shape = to_strided(grad), [1 if d in axes else size for d, size in enumerate(shape)]
    if op == "sum":
        return grad.reshape(kept_shape).expand(shape)
    if op == "mean":
        length = 1
        for d in axes:
            length *= shape[d]
        grad = cast(cast(grad, get_compute_dtype(grad.dtype)) / length, grad.dtype)
        return grad.reshape(kept_shape).expand(shape)
    x, out = saved[:2]
    return split_gradient_among_ties(grad.reshape(kept_shape), x == out.reshape(kept_shape), axes)


class PaddleReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, plan: Plan, keepdim: bool, widen: bool) -> Tensor:
        ctx.arguments = plan, x.dtype, weakref.ref(x) if x.is_leaf else None
        if plan.op not in _WITH_TIES:
            return _FORWARD[plan.op](x, plan.mask, keepdim, widen)
        out, ties = _WITH_TIES[plan.op](x, plan.mask, keepdim)
        ctx.save_for_backward(x, out, ties)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (op, shape, strides, axes, mask), dtype, leaf = ctx.arguments
        grad, saved = cast(grad, dtype), ctx.saved_tensors
        # A sum's gradient is a view of grad, which most users read without a copy. A leaf whose
        # grad is None would copy it, and the kernel writes that copy faster.
        needs_copy = leaf is not None and getattr(leaf(), "grad", None) is None
        needs_copy = needs_copy and grad.numel() < math.prod(shape)  # length-1 rows need no copy
        # The tie mask follows x's memory order, which a saved-tensor hook may have changed.
        skips_kernel = (saved and saved[0].stride() != strides) or (op == "sum" and not needs_copy)
        if not can_use_backward_kernel(grad, *saved[:2]) or skips_kernel:
            return decompose_backward(op, grad, shape, axes, saved), None, None, None
        if saved:
            return _backward_ties(grad, *saved, mask), None, None, None
        return _backward_broadcast(grad, shape, strides, mask, op == "mean"), None, None, None


_apply = get_direct_apply(PaddleReduce)


def _make_kernel_path(op: str, widen: bool = False) -> Function:
    """If `widen`, the sum of a half dtype is returned in float32."""
    forward = _FORWARD[op]
    library = partial(torch.sum, dtype=torch.float32) if widen else LIBRARY[op]

    def _run_kernel(x: Tensor, axis: Sequence[int] | None = None, keepdim: bool = False) -> Tensor:
        plan = make_launch_plan(op, x.shape, x.stride(), x.dtype, *(axis or ()))
        if plan.mask is None:
            return library(x, plan.axes, bool(keepdim))
        promote = widen or (op == "sum" and is_any_autocast_enabled() and does_autocast_promote(x))
        if x.requires_grad and is_grad_enabled():
            return _apply(x, plan, keepdim, promote)
        return forward(x, plan.mask, keepdim, promote)

    return _run_kernel


def _decompose(op: str, x: Tensor, axis: Sequence[int] | None, keepdim: bool) -> Tensor:
    has_no_shape = x.is_nested and x.layout is torch.strided
    axes = normalize_axes(op, [1] * x.dim() if has_no_shape else get_shape(x), x.dtype, axis)
    if not axes and not isinstance(x, MaskedTensor):  # ONNX cannot reduce at rank 0
        x, axes, keepdim = x.unsqueeze(0), (0,), False
    if op in _WITH_TIES and axes and x.is_floating_point() and is_compiled_with_gradients(x):
        out, _ = CompiledExtreme.apply(x, list(axes), op == "max")
        for d in () if keepdim else reversed(axes):  # torch 2.10's DTensor: one axis per call
            out = out.squeeze(d)
        return out
    # Compressed and jagged layouts support a full sum or mean only in the overload without axes.
    reduces_all = op not in _WITH_TIES and len(axes) == x.dim() and not keepdim
    arguments = (x,) if reduces_all else (x, axes, keepdim)
    if isinstance(x, MaskedTensor):  # only this method applies the mask to the gradient
        return x.__torch_function__(LIBRARY[op], (type(x),), arguments)
    return LIBRARY[op](*arguments)


REDUCE = {
    op: define_public_op(
        f"reduce_{op}(Tensor x, int[]? axis=None, bool keepdim=False) -> Tensor",
        kernels=_make_kernel_path(op),
        decomposition=partial(_decompose, op),
    )
    for op in LIBRARY
}
_sum_in_float32 = make_dispatcher(
    _make_kernel_path("sum", widen=True),
    lambda x, axis, keepdim: REDUCE["sum"](x.float(), axis, keepdim),
)


def reduce_as(dtype: torch.dtype, op: str, x: Tensor, axis: Any, keepdim: bool) -> Tensor:
    """Reduces x after casting it to `dtype`."""
    if op == "sum" and dtype == torch.float32 and isinstance(x, Tensor) and x.dtype in FLOATS[:2]:
        return _sum_in_float32(x, axis, keepdim)
    return REDUCE[op](x.to(dtype), axis, keepdim).to(dtype)
