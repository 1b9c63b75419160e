"""prelu: x > 0 ? x : alpha * x, after an optional bias."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from .._compat.core import (
    broadcasting_prelu,
    get_direct_apply,
    get_shape,
    is_any_autocast_enabled,
    is_compiled_with_gradients,
    is_transform_active,
    may_differentiate_twice,
)
from .fast_path import Function, can_use_backward_kernel
from .history import add_dependencies
from .kernels import define_kernel_op
from .operands import (
    Shape,
    cast,
    channels_last,
    check_float_dtypes,
    check_same_device,
    get_autocast_dtype,
    get_compute_dtype,
    get_kernel_dtype,
    is_same_shape,
    is_sharded,
    make_output_mask,
    sum_to,
    to_strided,
    unsqueeze_trailing,
)
from .registry import define_public_op

MODES = ["all", "channel", "element"]
AlphaLayout = tuple[list[int], int]  # a shape of alpha, and the axis of x where it starts

INPUTS_SCHEMA = "Tensor x, Tensor alpha, int axis, Tensor? bias, int bias_axis"
apply_no_grad = define_kernel_op(f"prelu_forward({INPUTS_SCHEMA}) -> Tensor")
inplace_kernel = define_kernel_op(
    "prelu_overwrite(Tensor(a!) x, Tensor alpha, int axis, Tensor? bias, int bias_axis, "
    "bool invertible) -> Tensor?"
)
backward_kernel = define_kernel_op(
    f"prelu_backward(Tensor grad_output, {INPUTS_SCHEMA}, Tensor? mask, int output_mask) "
    "-> (Tensor?, Tensor?, Tensor?)"
)


@dataclass(slots=True)
class PreluPlan:
    mode: str
    axis: int  # of x, where alpha's first axis goes
    bias_axis: int
    needs_conversion: bool  # the kernels cannot take alpha and bias as they are


def _get_alpha_layouts(mode: str, x: list[int], channel: int, alpha_rank: int) -> list[AlphaLayout]:
    if mode == "all":
        return [([1] * alpha_rank, 0)]
    if mode == "channel" and len(x) >= 2:
        full_rank = [n if d == channel else 1 for d, n in enumerate(x)]
        return [([x[channel]], channel), (full_rank, 0)]
    if mode == "element" and len(x) >= 1:
        return [(x[1:], 1), ([1, *x[1:]], 0)]
    return []


def _describe_mode(mode: str, x: list[int], channel: int) -> str:
    shapes = " or ".join(str(shape) for shape, _ in _get_alpha_layouts(mode, x, channel, 0))
    takes = "one element" if mode == "all" else shapes or f"no x of rank {len(x)}"
    return f"mode {mode!r} takes {takes}"


def make_launch_plan(
    x: Shape,
    x_dtype: torch.dtype,
    alpha: Shape,
    alpha_dtype: torch.dtype,
    mode: str | None,
    data_format: str,
    bias: Shape | None = None,
    bias_dtype: torch.dtype | None = None,
) -> PreluPlan:
    check_float_dtypes("prelu", x=x_dtype, alpha=alpha_dtype, bias=bias_dtype)
    if mode not in (None, *MODES):
        raise RuntimeError(f"prelu: mode is {mode!r}; expected 'all', 'channel', 'element' or None")
    x, alpha, rank = list(x), list(alpha), len(x)
    channel = rank - 1 if channels_last("prelu", data_format) else 1
    if bias is not None and (rank < 2 or list(bias) != [x[channel]]):
        expected = f"[{x[channel]}]" if rank >= 2 else "an x of rank 2 or more"
        raise RuntimeError(
            f"prelu: bias has shape {list(bias)} and x {x} ({data_format}); expected {expected}"
        )
    modes = MODES if mode is None else [mode]
    for name in modes:
        for shape, axis in _get_alpha_layouts(name, x, channel, len(alpha)):
            if is_same_shape(shape, alpha):
                dtypes = (alpha_dtype, bias_dtype or x_dtype)
                is_ready = len(alpha) <= rank and all(
                    get_kernel_dtype(d, x_dtype) == d for d in dtypes
                )
                return PreluPlan(name, axis, channel, not is_ready)
    options = "; ".join(_describe_mode(name, x, channel) for name in modes)
    raise RuntimeError(
        f"prelu: alpha has shape {alpha}, which does not fit x {x} ({data_format}); {options}"
    )


_get_cached_plan = lru_cache(1024)(make_launch_plan)


def _limit_rank(x: Tensor, alpha: Tensor) -> Tensor:
    """A single slope may have more axes than x."""
    return alpha.reshape(()) if alpha.dim() > x.dim() else alpha


def make_kernel_call(with_grad: Function, no_grad: Function) -> Function:
    """A function that checks prelu's arguments, and passes them on as the kernels take them."""

    def call(
        x: Tensor,
        alpha: Tensor,
        mode: str | None = None,
        data_format: str = "NCHW",
        bias: Tensor | None = None,
    ) -> Tensor:
        if is_any_autocast_enabled():
            x = cast(x, get_autocast_dtype(x) or x.dtype)
        if bias is None:
            plan = _get_cached_plan(x.shape, x.dtype, alpha.shape, alpha.dtype, mode, data_format)
        else:
            metadata = bias.shape, bias.dtype
            plan = _get_cached_plan(
                x.shape, x.dtype, alpha.shape, alpha.dtype, mode, data_format, *metadata
            )
        if plan.needs_conversion:
            alpha = cast(_limit_rank(x, alpha), get_kernel_dtype(alpha.dtype, x.dtype))
            bias = None if bias is None else cast(bias, get_kernel_dtype(bias.dtype, x.dtype))
        is_recorded = is_grad_enabled() and (  # needs_grad, without the cost of a call
            x.requires_grad or alpha.requires_grad or (bias is not None and bias.requires_grad)
        )
        run = with_grad if is_recorded else no_grad
        return run(x, alpha, plan.axis, bias, plan.bias_axis)

    return call


def broadcast_parameter(x: Tensor, parameter: Tensor, axis: int) -> Tensor:
    """A parameter in the compute dtype, ready to broadcast against x."""
    return unsqueeze_trailing(
        cast(parameter, get_compute_dtype(x.dtype)), x.dim() - axis - parameter.dim()
    )


def add_bias(x: Tensor, bias: Tensor | None, bias_axis: int) -> Tensor:
    promoted = cast(x, get_compute_dtype(x.dtype))
    return promoted if bias is None else promoted + broadcast_parameter(x, bias, bias_axis)


def _call_torch_prelu(x: Tensor, alpha: Tensor, plan: PreluPlan) -> Tensor:
    """Exporters know torch.prelu, whose slopes lie along axis 1."""
    slopes = alpha if alpha.dim() == 1 else alpha.flatten()
    if x.dim() == 0:  # ONNX wants x to have the slopes' rank at least
        return torch.prelu(x.reshape(1), slopes).reshape(())
    if math.prod(get_shape(alpha)) == 1 or (plan.mode == "channel" and plan.bias_axis == 1):
        return torch.prelu(x, slopes)
    if plan.mode == "channel":
        return torch.prelu(x.transpose(1, -1), slopes).transpose(1, -1)
    return torch.prelu(x.flatten(1), slopes).reshape_as(x)


class CompiledHalfPrelu(torch.autograd.Function):
    """Selects in x's dtype: where Inductor stores a selection, float32 would double its bytes."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, slope: Tensor) -> Tensor:
        ctx.save_for_backward(x, slope)
        return torch.where(x > 0, x, (slope * x.float()).to(x.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, slope = ctx.saved_tensors
        grad_x = torch.where(x > 0, grad, (slope * grad.float()).to(grad.dtype))
        return grad_x, torch.where(x > 0, 0, x.float() * grad).sum_to_size(slope.shape)


def _decompose(
    x: Tensor, alpha: Tensor, mode: str | None, data_format: str, bias: Tensor | None
) -> Tensor:
    bias_metadata = () if bias is None else (get_shape(bias), bias.dtype)
    plan = make_launch_plan(
        get_shape(x), x.dtype, get_shape(alpha), alpha.dtype, mode, data_format, *bias_metadata
    )
    check_same_device("prelu", x, alpha=alpha, bias=bias)
    x, alpha = cast(x, get_autocast_dtype(x) or x.dtype), _limit_rank(x, alpha)
    if torch.jit.is_tracing() or torch.onnx.is_in_onnx_export():
        promoted = (
            x if bias is None and alpha.dtype == x.dtype else add_bias(x, bias, plan.bias_axis)
        )
        return cast(_call_torch_prelu(promoted, cast(alpha, promoted.dtype), plan), x.dtype)
    slope = broadcast_parameter(x, alpha, plan.axis)
    is_half = bias is None and x.dtype != slope.dtype
    if is_half and is_compiled_with_gradients(x) and not may_differentiate_twice():
        return CompiledHalfPrelu.apply(x, slope)
    promoted = add_bias(x, bias, plan.bias_axis)
    # torch's prelu has no sharding rule, and its backward cannot take a batch of slopes.
    if is_sharded(promoted) or is_transform_active():
        return cast(promoted * _select_slopes(promoted > 0, slope), x.dtype)
    # With the product above, the compiler would save one more float32 tensor for backward.
    return cast(broadcasting_prelu(promoted, slope), x.dtype)


def _select_slopes(mask: Tensor, alpha: Tensor) -> Tensor:
    """A factor, since where(mask, x, alpha * x) has a NaN gradient beside an infinite x."""
    return torch.where(mask, 1, alpha)


def decompose_backward(
    ctx: Any,
    grad: Tensor,
    x: Tensor,
    mask: Tensor,
    selector: Tensor,
    alpha: Tensor,
    bias: Tensor | None,
) -> tuple[Tensor | None, ...]:
    """The backward kernel in differentiable operations; x includes the bias.

    `mask` is True where x is positive, and `selector` is the differentiable tensor that gave it.
    """
    axis, bias_axis = ctx.axes
    needs_x, needs_alpha, _, needs_bias, _ = ctx.needs_input_grad
    promoted = add_dependencies(
        cast(to_strided(grad), get_compute_dtype(grad.dtype)), selector, alpha
    )
    grad_x = promoted * _select_slopes(mask, broadcast_parameter(grad, alpha, axis))
    grad_alpha = grad_bias = None
    if needs_alpha:
        product = torch.where(mask, 0, promoted) * torch.where(mask, 0, x)
        grad_alpha = sum_to(product, alpha, grad.dim() - axis - alpha.dim())
    if needs_bias and bias is not None:
        grad_bias = sum_to(grad_x, bias, grad.dim() - bias_axis - 1)
    return cast(grad_x, grad.dtype) if needs_x else None, grad_alpha, None, grad_bias, None


def get_output_mask(ctx: Any) -> int:
    x, alpha, _, bias, _ = ctx.needs_input_grad
    return make_output_mask(x, alpha, bias)


def compute_input_gradients(ctx: Any, grad: Tensor, operands: Sequence[Any] | None = None) -> Any:
    """`operands` are forward's x, alpha and bias; by default, the tensors that `ctx` saved."""
    x, alpha, bias = operands or ctx.saved_tensors
    axis, bias_axis = ctx.axes
    if not can_use_backward_kernel(grad, x, alpha):
        x = add_bias(x, bias, bias_axis)
        return decompose_backward(ctx, grad, x, x > 0, x, alpha, bias)
    grad_x, grad_alpha, grad_bias = backward_kernel(
        grad, x, alpha, axis, bias, bias_axis, None, get_output_mask(ctx)
    )
    return grad_x, grad_alpha, None, grad_bias, None


class PaddlePrelu(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, alpha: Tensor, axis: int, bias: Tensor | None, bias_axis: int
    ) -> Tensor:
        ctx.save_for_backward(x, alpha, bias)
        ctx.axes = axis, bias_axis
        return apply_no_grad(x, alpha, axis, bias, bias_axis)

    backward: Any = staticmethod(compute_input_gradients)


_apply = get_direct_apply(PaddlePrelu)


def apply_with_grad(
    x: Tensor, alpha: Tensor, axis: int, bias: Tensor | None, bias_axis: int
) -> Tensor:
    """Saves copies of what may be updated before backward: a bias, and alpha under autocast."""
    if is_any_autocast_enabled() and alpha.dtype != x.dtype:
        alpha = alpha.clone()
    return _apply(x, alpha, axis, None if bias is None else bias.clone(), bias_axis)


prelu = define_public_op(
    'prelu(Tensor x, Tensor alpha, str? mode=None, str data_format="NCHW", '
    "Tensor? bias=None) -> Tensor",
    kernels=make_kernel_call(apply_with_grad, apply_no_grad),
    decomposition=_decompose,
)
