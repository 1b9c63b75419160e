"""lerp and lerp_: x + weight * (y - x), exact at both ends."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from .._compat.core import get_direct_apply, get_shape, may_differentiate_twice
from .fast_path import Function, can_use_backward_kernel, can_use_kernel
from .inplace_checks import check_writable, clone_if_aliased, write_back
from .kernels import define_kernel_op
from .operands import (
    DTYPE_CODES,
    NUMBERS,
    Shape,
    broadcast_if_jagged,
    broadcast_shape,
    cast,
    check_float_dtypes,
    check_same_device,
    get_compute_dtype,
    get_kernel_dtype,
    is_host_scalar,
    is_same_shape,
    make_output_mask,
    make_scalar_tensor,
    move_scalar_to_device,
    needs_grad,
    sum_to,
    to_strided,
)
from .registry import define_public_op

_WEIGHT = "Tensor? weight, float number"
_forward = define_kernel_op(f"lerp_forward(Tensor x, Tensor y, {_WEIGHT}, int dtype) -> Tensor")
_forward_inplace = define_kernel_op(f"lerp_overwrite(Tensor(a!) x, Tensor y, {_WEIGHT}) -> ()")
_check_no_overlap = define_kernel_op("lerp_require_apart(Tensor x, Tensor y, Tensor? weight) -> ()")
_backward = define_kernel_op(
    f"lerp_backward(Tensor grad, Tensor? x, Tensor? y, {_WEIGHT}, int output_mask) "
    "-> (Tensor?, Tensor?, Tensor?)"
)


@dataclass(slots=True)
class Plan:
    dtype: torch.dtype
    needs_conversion: bool  # an operand must be cast to a dtype that the kernels support
    x_is_like_result: bool
    y_is_like_result: bool


def make_launch_plan(
    op: str,
    x: Shape,
    x_dtype: torch.dtype,
    y: Shape,
    y_dtype: torch.dtype,
    weight: Shape = (),
    weight_dtype: torch.dtype = torch.float32,
) -> Plan:
    check_float_dtypes(op, x=x_dtype, y=y_dtype, weight=weight_dtype)
    shape = broadcast_shape(op, x=x, y=y, weight=weight)
    if op == "lerp_" and not is_same_shape(shape, x):
        raise RuntimeError(
            f"lerp_: y {list(y)} and weight {list(weight)} broadcast to shape "
            f"{list(shape)}; expected x's shape {list(x)}"
        )
    dtype = torch.promote_types(x_dtype, y_dtype)
    needs_cast = any(get_kernel_dtype(d, dtype) != d for d in (x_dtype, y_dtype, weight_dtype))
    x_is_like_result = x_dtype == dtype and is_same_shape(x, shape)
    y_is_like_result = y_dtype == dtype and is_same_shape(y, shape)
    return Plan(dtype, needs_cast, x_is_like_result, y_is_like_result)


_get_plan = lru_cache(1024)(make_launch_plan)


def _scale(factor: Tensor, value: Tensor) -> Tensor:
    """Returns factor * value. 0 * inf and 0 * NaN are 0, but keep their derivative."""
    is_zero, limit = factor == 0, torch.finfo(value.dtype).max
    # A graph from jit.trace must be valid with and without gradients.
    needs_derivative = factor.requires_grad or torch.jit.is_tracing() or may_differentiate_twice()
    if not needs_derivative:  # then backward need not save `value`
        return factor * torch.where(is_zero, 0, value)
    is_inf = is_zero & value.isinf()
    product = factor * torch.where(is_inf, value.clamp(-limit, limit), value)
    product = product * torch.where(is_inf, torch.full_like(value, limit), 1)
    return torch.where(is_zero & value.isnan(), 0, product)


def _interpolate(op: str, x: Tensor, y: Tensor, weight: Tensor | float) -> Tensor:
    if isinstance(weight, complex):
        raise RuntimeError(f"{op}: weight is {weight}; expected a real number")
    metadata = (get_shape(weight), weight.dtype) if isinstance(weight, Tensor) else ()
    dtype = make_launch_plan(op, get_shape(x), x.dtype, get_shape(y), y.dtype, *metadata).dtype
    check_same_device(op, x, y=y, weight=weight if isinstance(weight, Tensor) else None)
    compute = get_compute_dtype(dtype)
    w = weight if isinstance(weight, Tensor) else make_scalar_tensor(weight, x, compute)
    w, x, y = cast(w, compute), cast(x, compute), cast(y, compute)
    delta = -x + y  # the first operand decides the memory format
    w = broadcast_if_jagged(w, delta)
    finite, near_x = delta.isfinite(), w.abs() < 0.5
    # The inner `where` keeps an infinite delta out of the gradient of the unselected branch.
    out = torch.where(near_x, x, y) + torch.where(near_x, w, w - 1) * torch.where(finite, delta, 0)
    return cast(torch.where(finite, out, _scale(1 - w, x) + _scale(w, y)), dtype)


def _compute_gradients(ctx: Any, grad: Tensor) -> Any:
    x, y, weight = ctx.saved_tensors
    mask = ctx.needs_input_grad
    if can_use_backward_kernel(grad, x, weight):
        return *_backward(grad, x, y, weight, ctx.number, make_output_mask(*mask[:3])), None, None
    grad, compute = to_strided(grad), get_compute_dtype(grad.dtype)
    upcast = cast(grad, compute)
    w = make_scalar_tensor(ctx.number, grad, compute) if weight is None else cast(weight, compute)
    dx = sum_to(upcast * (1 - w), grad if x is None else x) if mask[0] else None
    dy = sum_to(upcast * w, grad if y is None else y) if mask[1] else None
    dweight = sum_to(upcast * (cast(y, compute) - cast(x, compute)), weight) if mask[2] else None
    return dx, dy, dweight, None, None


def _save_inputs(
    ctx: Any, x: Tensor, y: Tensor, weight: Tensor | None, number: float, plan: Plan
) -> None:
    """Saves x and y only for the weight's gradient. The others need just a shape and a dtype."""
    ctx.number = number
    if ctx.needs_input_grad[2]:
        ctx.save_for_backward(x, y, weight)
    else:
        ctx.save_for_backward(
            None if plan.x_is_like_result else _make_placeholder(x),
            None if plan.y_is_like_result else _make_placeholder(y),
            weight,
        )


def _make_placeholder(tensor: Tensor) -> Tensor:
    return tensor.new_zeros(()).expand(tensor.shape)


class PaddleLerp(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, y: Tensor, weight: Tensor | None, number: float, plan: Plan
    ) -> Tensor:
        _save_inputs(ctx, x, y, weight, number, plan)
        return _forward(x, y, weight, number, DTYPE_CODES[plan.dtype])

    backward = staticmethod(_compute_gradients)


class PaddleLerpInplace(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, y: Tensor, weight: Tensor | None, number: float, plan: Plan
    ) -> Tensor:
        _forward_inplace(x, y, weight, number)
        ctx.mark_dirty(x)
        _save_inputs(ctx, x, y, weight, number, plan)
        return x

    backward = staticmethod(_compute_gradients)


_apply, _apply_inplace = get_direct_apply(PaddleLerp), get_direct_apply(PaddleLerpInplace)


def _make_kernel_path(op: str) -> Function:
    def _run_kernel(x: Tensor, y: Tensor, weight: Tensor | float) -> Any:
        tensor: Any
        number: Any
        if type(weight) in NUMBERS:
            tensor, number = None, weight
            plan = _get_plan(op, x.shape, x.dtype, y.shape, y.dtype)
        else:
            tensor, number = weight, 0.0
            plan = _get_plan(op, x.shape, x.dtype, y.shape, y.dtype, tensor.shape, tensor.dtype)
        if plan.needs_conversion:
            x = x if op == "lerp_" else cast(x, get_kernel_dtype(x.dtype, plan.dtype))
            y = cast(y, get_kernel_dtype(y.dtype, plan.dtype))
            if tensor is not None:
                tensor = cast(tensor, get_kernel_dtype(tensor.dtype, plan.dtype))
        if op == "lerp_":
            return _run_inplace(x, y, tensor, number, plan)
        if needs_grad(x, y, tensor):
            return _apply(x, y, tensor, number, plan)
        return _forward(x, y, tensor, number, DTYPE_CODES[plan.dtype])

    return _run_kernel


def check_inplace_operands(x: Tensor, y: Tensor, weight: Tensor | float) -> None:
    """Raises the errors that lerp_ would raise, without mutating x."""
    tensor = weight if isinstance(weight, Tensor) else None
    metadata = () if tensor is None else (get_shape(tensor), tensor.dtype)
    make_launch_plan("lerp_", get_shape(x), x.dtype, get_shape(y), y.dtype, *metadata)
    device_weight = None if _is_host_weight(weight, x) else tensor
    check_same_device("lerp_", x, y=y, weight=device_weight)
    if can_use_kernel(x, y, device_weight):
        check_writable("lerp_", x, needs_grad(x, y, tensor))
        _check_no_overlap(x, y, device_weight)


def _run_inplace(x: Tensor, y: Tensor, weight: Tensor | None, number: float, plan: Plan) -> None:
    grad_enabled = needs_grad(x, y, weight)
    check_writable("lerp_", x, grad_enabled)
    trains_weight = grad_enabled and weight is not None and weight.requires_grad
    needs_float64 = plan.dtype is torch.float64 and x.dtype is not torch.float64
    if trains_weight or needs_float64 or x.is_neg():
        # The weight's gradient needs the old x; a float64 y needs float64 arithmetic; and
        # the kernels cannot write through a lazy negation.
        old = x.to(plan.dtype, copy=True)
        write_back(x, lerp(old, old if y is x else y, number if weight is None else weight))
    elif grad_enabled:
        weight = None if weight is None else clone_if_aliased(weight, x)
        y_is_like_x = plan.y_is_like_result and plan.dtype == x.dtype
        plan = replace(plan, x_is_like_result=True, y_is_like_result=y_is_like_x)
        _apply_inplace(x, y, weight, number, plan)
    else:
        _forward_inplace(x, y, weight, number)
        torch.autograd.graph.increment_version(x)


def _is_host_weight(weight: Any, x: Tensor) -> bool:
    return isinstance(weight, Tensor) and is_host_scalar(weight) and not x.is_cpu


def _convert_host_weight(weight: Any, x: Tensor) -> Tensor | float:
    """Converts a 0-d CPU `weight` to a number, or to a tensor on x's device."""
    is_constant = can_use_kernel(weight) and weight.is_floating_point() and not weight.requires_grad
    return weight.item() if is_constant else move_scalar_to_device(weight, x)


def _decompose(x: Tensor, y: Tensor, weight: Tensor | float) -> Tensor:
    if _is_host_weight(weight, x):
        return lerp(x, y, _convert_host_weight(weight, x))
    return _interpolate("lerp", x, y, weight)


def _decompose_inplace(x: Tensor, y: Tensor, weight: Tensor | float) -> None:
    if _is_host_weight(weight, x):
        lerp_(x, y, _convert_host_weight(weight, x))
    else:
        old = x.clone()
        x.copy_(_interpolate("lerp_", old, old if y is x else y, weight))


lerp = define_public_op(
    "lerp(Tensor x, Tensor y, Tensor weight) -> Tensor",
    "lerp.Scalar(Tensor x, Tensor y, Scalar weight) -> Tensor",
    kernels=_make_kernel_path("lerp"),
    composite=_decompose,
)
lerp_ = define_public_op(
    "lerp_(Tensor(a!) x, Tensor y, Tensor weight) -> ()",
    "lerp_.Scalar(Tensor(a!) x, Tensor y, Scalar weight) -> ()",
    kernels=_make_kernel_path("lerp_"),
    composite=_decompose_inplace,
)
