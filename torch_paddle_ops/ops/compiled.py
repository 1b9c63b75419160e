"""The kernels as custom operators that a compiler does not decompose, and their gradients.

They mutate no argument, so a compiler may move, repeat or remove them. Generated code updates the
running statistics. The backend puts `compiled_norm` and `compiled_prelu` into a graph.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from . import prelu
from .history import restore_parameter
from .kernels import KernelPair
from .norm import kernels
from .norm.autograd import PaddleNorm
from .norm.config import GRADIENT_COUNT, NormConfig, NormInputs, RunningStats, make_launch_plan
from .norm.kernels import BACKWARD_SCHEMA, CONFIG_SCHEMA, INPUTS_SCHEMA, NATIVE_KERNELS
from .operands import DTYPES_BY_CODE, get_compute_dtype
from .registry import check_fake, define_composite_op, define_custom_op

_TENSOR_COUNT = len(NormInputs._fields) + 2  # with a mean and a variance


def _allocate_like(*operands: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """An empty output with the strides that `Broadcast` in csrc gives it."""
    x = operands[0]
    check_fake(all(each.dim() == x.dim() for each in operands), "an operand does not have x's rank")
    order = list(range(x.dim()))
    for operand in operands:
        sizes, strides = operand.shape, operand.stride()
        if not any(sizes[axis] > 1 and strides[axis] == 0 for axis in order):
            order.sort(key=lambda axis: (-strides[axis], bool(sizes[axis] == 1)))
            break
    return torch.empty_permuted(x.shape, order, dtype=dtype or x.dtype, device=x.device)


def _select_by_mask(output_mask: int, values: Sequence[Any]) -> list[Any]:
    selected = [value for index, value in enumerate(values) if output_mask >> index & 1]
    check_fake(
        all(value is not None for value in selected), "output_mask selects an absent operand"
    )
    return selected


def _expand_by_mask(output_mask: int, selected: Sequence[Tensor], count: int) -> list[Any]:
    remaining = iter(selected)
    return [next(remaining) if output_mask >> index & 1 else None for index in range(count)]


def _fake_norm_forward(x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    *_, dtype, groups, _, _, _, _, _ = arguments
    check_fake(
        x.dim() >= 2 and dtype in DTYPES_BY_CODE,
        "expected an x of rank 2 or more, and a float dtype",
    )
    saved = x.new_empty(sum(kernels.get_saved_sizes(x, groups)), dtype=get_compute_dtype(x.dtype))
    return _allocate_like(x, dtype=DTYPES_BY_CODE[dtype]), saved


@define_custom_op(
    f"opaque_norm({INPUTS_SCHEMA}, Tensor? mean, Tensor? variance, int dtype, {CONFIG_SCHEMA}) "
    "-> (Tensor, Tensor)",
    _fake_norm_forward,
)
def _opaque_norm(*arguments: Any) -> tuple[Tensor, Tensor]:
    """`mean` and `variance` are given only in evaluation mode."""
    tensors, (dtype, *config) = arguments[:_TENSOR_COUNT], arguments[_TENSOR_COUNT:]
    return NATIVE_KERNELS.forward(*tensors, None, 0.0, True, dtype, False, *config)


def _run_opaque_forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    _count, _momentum, _saves_values, dtype, _contiguous, *config = arguments[_TENSOR_COUNT:]
    return _opaque_norm(*arguments[:_TENSOR_COUNT], dtype, *config)


def _fake_norm_backward(
    grad: Tensor, x: Tensor, residual: Any, saved: Any, has_output: bool, mask: int, *more: Any
) -> list[Tensor]:
    *dtype_codes, has_single_alpha, _, _, _, _, _, _, second_grad, _ = more
    check_fake(x.dim() >= 2, "expected an x of rank 2 or more")
    operands = _select_by_mask(mask, (x, residual if second_grad is None else grad))
    sizes = [x.shape[1]] * 3 + [1 if has_single_alpha else x.shape[1]]
    pairs = zip(sizes, dtype_codes, strict=True)
    vectors = [
        (size, DTYPES_BY_CODE[code]) if code in DTYPES_BY_CODE else None for size, code in pairs
    ]
    return [_allocate_like(x, dtype=operand.dtype) for operand in operands] + [
        x.new_empty(size, dtype=dtype) for size, dtype in _select_by_mask(mask >> 2, vectors)
    ]


def _get_output_mask(*arguments: Any) -> int:
    _grad, _x, _residual, _saved, _has_output, output_mask, *_ = arguments
    return output_mask


@define_custom_op(f"opaque_norm_gradients({BACKWARD_SCHEMA}) -> Tensor[]", _fake_norm_backward)
def _opaque_norm_gradients(*arguments: Any) -> list[Tensor]:
    return _select_by_mask(_get_output_mask(*arguments), NATIVE_KERNELS.backward(*arguments))


def _run_opaque_backward(*arguments: Any) -> list[Tensor | None]:
    gradients = _opaque_norm_gradients(*arguments)
    return _expand_by_mask(_get_output_mask(*arguments), gradients, GRADIENT_COUNT)


# With gradients enabled in backward, the graph itself takes a second derivative.
_OPAQUE_KERNELS = KernelPair(
    _run_opaque_forward, _run_opaque_backward, lambda *tensors: not torch.is_grad_enabled()
)


@define_composite_op(
    f"compiled_norm({INPUTS_SCHEMA}, {kernels.RUNNING_STATS_SCHEMA}, float? momentum, str kind, "
    "int groups, bool training, bool is_cumulative, float eps, int activation, "
    "float negative_slope, bool activates_first, ScalarType? dtype, bool contiguous, "
    "bool saves_output, bool saves_input, bool returns_output_alias) -> Tensor[]"
)
def compiled_norm(*arguments: Any) -> list[Tensor]:
    """Takes the fields of NormInputs, RunningStats and NormConfig, which need no conversion."""
    remaining = iter(arguments)
    groups: Any = NormInputs, RunningStats, NormConfig
    inputs, stats, config = (cls(*islice(remaining, len(cls._fields))) for cls in groups)
    plan = make_launch_plan(inputs, stats, config)
    plan = replace(plan, kernels=_OPAQUE_KERNELS, updates_stats_in_python=plan.config.training)
    out = PaddleNorm.apply(plan, tuple(stats), *inputs)
    if config.returns_output_alias:
        return list(out)
    return [out.contiguous() if config.contiguous else out]


def _concatenate_parameters(alpha: Tensor, bias: Tensor | None) -> Tensor:
    return torch.cat([alpha.flatten()] if bias is None else [alpha.flatten(), bias.flatten()])


def _fake_prelu_forward(
    x: Tensor, alpha: Tensor, axis: int, bias: Tensor | None, bias_axis: int
) -> tuple[Tensor, Tensor]:
    return _allocate_like(x), _concatenate_parameters(alpha, bias)


@define_custom_op(f"opaque_prelu({prelu.INPUTS_SCHEMA}) -> (Tensor, Tensor)", _fake_prelu_forward)
def _opaque_prelu(
    x: Tensor, alpha: Tensor, axis: int, bias: Tensor | None, bias_axis: int
) -> tuple[Tensor, Tensor]:
    """The output, and a copy of alpha and bias. Inductor would remove a clone in the graph."""
    out = prelu.apply_no_grad(x, alpha, axis, bias, bias_axis)
    return out, _concatenate_parameters(alpha, bias)


def _fake_prelu_backward(
    grad: Tensor, x: Tensor, alpha: Tensor, axis: int, bias: Any, bias_axis: int, output_mask: int
) -> list[Tensor]:
    parameters = _select_by_mask(output_mask >> 1, (alpha, bias))
    gradients = [parameter.new_empty(parameter.shape) for parameter in parameters]
    return [_allocate_like(x, grad), *gradients] if output_mask & 1 else gradients


@define_custom_op(
    f"opaque_prelu_gradients(Tensor grad_output, {prelu.INPUTS_SCHEMA}, int output_mask) "
    "-> Tensor[]",
    _fake_prelu_backward,
)
def _opaque_prelu_gradients(*arguments: Any) -> list[Tensor]:
    *operands, output_mask = arguments
    return _select_by_mask(output_mask, prelu.backward_kernel(*operands, None, output_mask))


class OpaquePrelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, alpha: Tensor, axis: int, bias: Any, bias_axis: int) -> Tensor:
        out, saved = _opaque_prelu(x, alpha, axis, bias, bias_axis)
        ctx.save_for_backward(x, saved)
        ctx.operand_parameters, ctx.axes = (alpha, bias), (axis, bias_axis)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (x, saved), (alpha, bias) = ctx.saved_tensors, ctx.operand_parameters
        bias = restore_parameter(ctx, bias, saved[alpha.numel() :])
        alpha = restore_parameter(ctx, alpha, saved)
        if torch.is_grad_enabled():
            return prelu.compute_input_gradients(ctx, grad, (x, alpha, bias))
        (axis, bias_axis), output_mask = ctx.axes, prelu.get_output_mask(ctx)
        gradients = _opaque_prelu_gradients(grad, x, alpha, axis, bias, bias_axis, output_mask)
        grad_x, grad_alpha, grad_bias = _expand_by_mask(output_mask, gradients, 3)
        return grad_x, grad_alpha, None, grad_bias, None


compiled_prelu = define_composite_op(f"compiled_prelu({prelu.INPUTS_SCHEMA}) -> Tensor")(
    OpaquePrelu.apply
)
