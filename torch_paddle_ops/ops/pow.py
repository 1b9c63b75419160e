"""elementwise_pow and elementwise_pow_grad: x ** y, with Paddle's `axis`."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.masked import MaskedTensor

from .._compat.core import (
    get_direct_apply,
    get_shape,
    is_any_autocast_enabled,
    may_differentiate_twice,
)
from .fast_path import can_use_backward_kernel
from .kernels import define_kernel_op
from .operands import (
    DTYPE_CODES,
    FLOATS,
    NUMBERS,
    Shape,
    broadcast_if_jagged,
    broadcast_shape,
    cast,
    check_same_device,
    does_autocast_promote,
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
    unsqueeze_trailing,
)
from .registry import define_public_op

_OP = "elementwise_pow"
_REALS = (float, torch.SymFloat)
_INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)

_forward = define_kernel_op(
    f"{_OP}_forward(Tensor x, Tensor? y, float number, int axis, int dtype) -> Tensor"
)
_int_kernel = define_kernel_op(
    f"{_OP}_integers(Tensor x, Tensor? y, int number, int axis) -> Tensor"
)
_backward = define_kernel_op(
    f"{_OP}_backward(Tensor grad, Tensor x, Tensor? y, float number, int axis, "
    "int output_mask) -> (Tensor?, Tensor?)"
)


@dataclass(slots=True)
class Plan:
    shape: tuple[int, ...]
    dtype: torch.dtype
    x_dtype: torch.dtype  # the dtype in which the kernels read x
    y_dtype: torch.dtype
    needs_conversion: bool  # x or y must be cast to that dtype
    x_trailing: int  # the number of size-1 dimensions that `axis` appends to x's shape
    y_trailing: int


def _promote_types(
    x: Shape, x_dtype: torch.dtype, y: Shape | None, y_dtype: torch.dtype
) -> torch.dtype:
    """Like torch.result_type: a 0-d tensor or a number counts only if its category is higher."""
    x_priority, y_priority = min(len(x), 1), -1 if y is None else min(len(y), 1)
    strong, weak = (x_dtype, y_dtype) if x_priority > y_priority else (y_dtype, x_dtype)
    is_higher_category = strong == torch.bool or weak.is_floating_point > strong.is_floating_point
    if x_priority == y_priority or is_higher_category:
        return torch.promote_types(x_dtype, y_dtype)
    return strong


def make_launch_plan(
    x: Shape, x_dtype: torch.dtype, y: Shape | None, y_dtype: torch.dtype, axis: int, widen: bool
) -> Plan:
    """Validates the operands. `y` is None for a Python number."""
    for name, dtype in ("x", x_dtype), ("y", y_dtype):
        if dtype not in FLOATS + _INTEGERS:
            raise RuntimeError(
                f"{_OP}: {name} has dtype {dtype}; expected a real float or integer dtype"
            )
    dtype = _promote_types(x, x_dtype, y, y_dtype)
    if dtype == torch.bool:
        raise RuntimeError(
            f"{_OP}: x and y both have dtype torch.bool; expected a float or an integer"
        )
    y = y or ()
    max_axis = abs(len(x) - len(y))
    if axis not in range(-1, max_axis + 1):
        raise RuntimeError(
            f"{_OP}: axis is {axis}; for x {list(x)} and y {list(y)} "
            f"expected -1, or 0 to {max_axis}"
        )
    trailing = 0 if axis == -1 else max_axis - axis
    x_trailing, y_trailing = (trailing, 0) if len(x) < len(y) else (0, trailing)
    shape = broadcast_shape(_OP, x=(*x, *[1] * x_trailing), y=(*y, *[1] * y_trailing))
    if dtype.is_floating_point:
        dtype = get_compute_dtype(dtype) if widen else dtype
        dtypes = get_kernel_dtype(x_dtype, dtype), get_kernel_dtype(y_dtype, dtype)
    else:  # narrow integers wrap identically if computed in a wider dtype and then truncated
        int_dtype = torch.int64 if torch.int64 in (dtype, x_dtype, y_dtype) else torch.int32
        dtypes = int_dtype, int_dtype
    return Plan(shape, dtype, *dtypes, dtypes != (x_dtype, y_dtype), x_trailing, y_trailing)


_get_plan = lru_cache(1024)(make_launch_plan)


def _get_number_dtype(x: Tensor, number: Any) -> torch.dtype:
    if isinstance(number, _REALS):
        return torch.get_default_dtype()
    if isinstance(number, complex):
        raise RuntimeError(f"{_OP}: y is {number}; expected a real number")
    # An int32 base stays in the 32-bit kernel if the exponent fits there.
    return torch.int32 if x.dtype == torch.int32 and abs(number) < 2**31 else torch.int64


def _should_widen(x: Tensor, y: Tensor | None) -> bool:
    return does_autocast_promote(x) or (y is not None and does_autocast_promote(y))


def _make_uncached_plan(x: Tensor, y: Tensor | float, axis: int) -> Plan:
    if not isinstance(y, Tensor):
        y_dtype = _get_number_dtype(x, y)
        return make_launch_plan(get_shape(x), x.dtype, None, y_dtype, axis, _should_widen(x, None))
    plan = make_launch_plan(get_shape(x), x.dtype, get_shape(y), y.dtype, axis, _should_widen(x, y))
    check_same_device(_OP, x, y=y)
    return plan


def _pow_tensor(x: Tensor, y: Tensor) -> Tensor:
    """torch.pow's gradient in x is a constant 0 where y is 0, so it lacks its derivative in y."""
    if not (x.is_floating_point() and may_differentiate_twice()):
        return x.pow(y)
    is_zero = (x >= torch.finfo(x.dtype).smallest_normal) & x.isfinite() & (y == 0)
    near_one = (torch.where(is_zero, x, 1).log() * torch.where(is_zero, y, 0)).exp()
    return torch.where(is_zero, near_one, x.pow(y))


def _pow_scalar(x: Tensor, y: float) -> Tensor:
    """torch.pow and its gradient use sqrt for x ** ±0.5, which is wrong at -0 and -inf."""
    if x.layout not in (torch.strided, torch.jagged) or isinstance(x, MaskedTensor):
        return x.pow(y)  # these tensors do not support the operations below
    if y == 0.5 or y == -0.5:
        x = torch.where(x == -math.inf, math.inf, torch.where(x == 0, x - x.detach(), x))
    # For an integer x, torch rejects a negative number as exponent but accepts a tensor.
    if y == 1.5 or not x.is_floating_point():
        return x.pow(broadcast_if_jagged(make_scalar_tensor(y, x, x.dtype), x))
    return x.pow(y)


def _align_operands(x: Tensor, y: Tensor, plan: Plan, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    x = unsqueeze_trailing(cast(x, dtype), plan.x_trailing)
    y = unsqueeze_trailing(cast(y, dtype), plan.y_trailing)
    return x, y


def _has_host_scalar(x: Tensor, y: Tensor) -> bool:
    return x.is_cpu != y.is_cpu and is_host_scalar(x if x.is_cpu else y)


def _decompose(x: Tensor, y: Tensor | float, axis: int) -> Tensor:
    if isinstance(y, Tensor) and _has_host_scalar(x, y):
        return elementwise_pow(move_scalar_to_device(x, y), move_scalar_to_device(y, x), axis)
    plan = _make_uncached_plan(x, y, axis)
    compute = get_compute_dtype(plan.dtype) if plan.dtype.is_floating_point else plan.x_dtype
    if isinstance(y, Tensor):
        return cast(_pow_tensor(*_align_operands(x, y, plan, compute)), plan.dtype)
    return cast(_pow_scalar(cast(x, compute), y), plan.dtype)


def _decompose_backward(
    grad: Tensor, x: Tensor, y: Tensor, plan: Plan, output_mask: int
) -> tuple[Tensor | None, Tensor | None]:
    """Computes the backward kernel's results with differentiable operations."""
    compute = get_compute_dtype(plan.dtype)
    grad, (base, exponent) = cast(to_strided(grad), compute), _align_operands(x, y, plan, compute)
    dx = dy = None
    # Where a gradient is defined as 0, a base of 1 keeps NaN out of the next derivative too.
    if output_mask & 1:
        is_zero = (exponent == 0) & ~(grad / base).isfinite()
        derivative = exponent * torch.where(is_zero, 1, base).pow(exponent - 1)
        dx = sum_to(torch.where(is_zero, 0, grad) * derivative, x, plan.x_trailing)
    if output_mask & 2:
        is_zero = (base == 0) & (exponent >= 0)
        safe_base = torch.where(is_zero, 1, base)
        derivative = safe_base.pow(exponent) * safe_base.log()
        dy = sum_to(torch.where(is_zero, 0, grad) * derivative, y, plan.y_trailing)
    return dx, dy


class PaddlePow(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, y: Tensor | None, number: float, axis: int, plan: Plan) -> Any:
        ctx.save_for_backward(x, y)
        ctx.arguments = number, axis, plan
        return _forward(x, y, number, axis, DTYPE_CODES[plan.dtype])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, y = ctx.saved_tensors
        number, axis, plan = ctx.arguments
        output_mask = make_output_mask(*ctx.needs_input_grad[:2])
        if can_use_backward_kernel(grad, x, y):
            return *_backward(grad, x, y, number, axis, output_mask), None, None, None
        y = make_scalar_tensor(number, x, get_compute_dtype(plan.dtype)) if y is None else y
        return *_decompose_backward(grad, x, y, plan, output_mask), None, None, None


_apply = get_direct_apply(PaddlePow)


def _run_kernel(x: Tensor, y: Tensor | float, axis: int = -1) -> Tensor:
    tensor: Any
    number: Any
    tensor, number = (None, y) if type(y) in NUMBERS else (y, 0.0)
    widen = is_any_autocast_enabled() and _should_widen(x, tensor)
    if tensor is None:
        plan = _get_plan(x.shape, x.dtype, None, _get_number_dtype(x, number), axis, widen)
    else:
        plan = _get_plan(x.shape, x.dtype, tensor.shape, tensor.dtype, axis, widen)
    if plan.needs_conversion:
        x, tensor = cast(x, plan.x_dtype), None if tensor is None else cast(tensor, plan.y_dtype)
    code = DTYPE_CODES.get(plan.dtype)
    if code is None:  # an integer result
        if not -(2**63) <= number < 2**63:
            raise RuntimeError(
                f"{_OP}: y is {number}; for an integer x expected one that fits int64"
            )
        return cast(_int_kernel(x, tensor, int(number), axis), plan.dtype)
    if needs_grad(x, tensor):
        return _apply(x, tensor, number, axis, plan)
    return _forward(x, tensor, number, axis, code)


elementwise_pow = define_public_op(
    f"{_OP}(Tensor x, Tensor y, int axis=-1) -> Tensor",
    f"{_OP}.Scalar(Tensor x, Scalar y, int axis=-1) -> Tensor",
    kernels=_run_kernel,
    composite=_decompose,
)


def _compute_integer_gradients(
    grad: Tensor, x: Tensor, y: Tensor, plan: Plan
) -> tuple[Tensor, Tensor]:
    base, exponent = _align_operands(x, y, plan, torch.int64)
    dx = cast(grad, torch.int64) * exponent * elementwise_pow(base, exponent - 1, -1)
    # dy is defined as 0 for x <= 0, and log(1) is 0.
    base = base.clamp(min=1).double()
    dy = grad.double() * elementwise_pow(base, exponent.double(), -1) * base.log()
    return sum_to(dx, x, plan.x_trailing), sum_to(torch.where(grad == 0, 0, dy), y, plan.y_trailing)


def _make_grad_plan(grad: Tensor, x: Tensor, y: Tensor, axis: int) -> Plan:
    plan = _make_uncached_plan(x, y, axis)
    check_same_device(f"{_OP}_grad", x, grad=grad)
    valid_dtypes = FLOATS if plan.dtype.is_floating_point else _INTEGERS
    if not is_same_shape(get_shape(grad), plan.shape) or grad.dtype not in valid_dtypes:
        raise RuntimeError(
            f"{_OP}_grad: grad has shape {list(grad.shape)} and dtype {grad.dtype}; "
            f"expected the result's, {list(plan.shape)} and {plan.dtype}"
        )
    return plan


def _decompose_grad(grad: Tensor, x: Tensor, y: Tensor, axis: int) -> Any:
    if _has_host_scalar(x, y):
        operands = move_scalar_to_device(x, y), move_scalar_to_device(y, x)
        dx, dy = _elementwise_pow_grad(grad, *operands, axis)
        return dx.to(x), dy.to(y)
    plan = _make_grad_plan(grad, x, y, axis)
    if plan.dtype.is_floating_point:
        return _decompose_backward(grad, x, y, plan, 3)
    return _compute_integer_gradients(grad, x, y, plan)


def _run_grad_kernel(grad: Tensor, x: Tensor, y: Tensor, axis: int = -1) -> Any:
    plan = _make_grad_plan(grad, x, y, axis)
    if needs_grad(grad, x, y) or not plan.dtype.is_floating_point:
        return _decompose_grad(grad, x, y, axis)
    compute = get_compute_dtype(plan.dtype)
    grad = grad if get_compute_dtype(grad.dtype) == compute else grad.to(compute)
    dx, dy = _backward(grad, cast(x, plan.x_dtype), cast(y, plan.y_dtype), 0.0, axis, 3)
    return cast(dx, x.dtype), cast(dy, y.dtype)


_elementwise_pow_grad = define_public_op(
    f"{_OP}_grad(Tensor grad, Tensor x, Tensor y, int axis=-1) -> (Tensor, Tensor)",
    kernels=_run_grad_kernel,
    composite=_decompose_grad,
)
