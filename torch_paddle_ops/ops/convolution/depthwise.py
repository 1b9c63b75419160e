"""The depthwise kernels in 1-D and 2-D, and their autograd Function.

They read float32 parameters for a half-precision x, so autocast's casts are not needed.
"""

from collections.abc import Sequence
from operator import mul
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._compat.core import get_direct_apply
from ..fast_path import can_use_backward_kernel
from ..history import restore_parameter
from ..kernels import KernelPair, define_kernel_op
from ..operands import DTYPE_CODES, DTYPES_BY_CODE, cast, get_compute_dtype, to_strided
from ..reformat import copy_to_channels_last, empty_channels_last
from ..registry import check_fake, define_composite_op, define_custom_op
from .options import OPTIONS_SCHEMA, Options

MAX_KERNEL_SIZE = 7
MAX_STRIDE = 2
_MAX_OFFSET = 2**31 - 2
_FORWARD_SCHEMA = f"Tensor x, Tensor weight, Tensor? bias, {OPTIONS_SCHEMA}"
_BACKWARD_SCHEMA = (
    f"Tensor grad_output, Tensor x, Tensor weight, {OPTIONS_SCHEMA}, bool needs_grad_x, "
    "int weight_dtype, int bias_dtype"
)

_forward = define_kernel_op(
    f"depthwise_forward({_FORWARD_SCHEMA}, bool saves_weight) -> (Tensor, Tensor?)"
)
_backward = define_kernel_op(
    f"depthwise_backward({_BACKWARD_SCHEMA}) -> (Tensor?, Tensor?, Tensor?)"
)


_forward_with_norms = define_kernel_op(
    f"depthwise_with_norms({_FORWARD_SCHEMA}, Tensor[] vectors, int vector_mask, float[] eps, "
    "float[] negative_slope, int[] activation) -> Tensor"
)


def _make_kernel_input(x: Tensor) -> Tensor:
    """The kernels are fast where channels are adjacent, as in a slice of a concatenation too."""
    strides = x.stride()
    if strides[1:2] == (1,) and sum(map(mul, x.shape, strides)) - sum(strides) <= _MAX_OFFSET:
        return x
    return copy_to_channels_last(x, x.dtype)


def _compute_differentiable_gradients(ctx: Any, grad: Tensor, x: Tensor, saved: Tensor) -> Any:
    weight = cast(restore_parameter(ctx, ctx.weight, saved.flatten()), x.dtype)
    channel_count, output_padding = x.shape[1], [0] * (x.dim() - 2)
    return torch.ops.aten.convolution_backward(
        *(to_strided(grad), x, weight, [channel_count], *ctx.options),
        *(False, output_padding, channel_count, ctx.needs_input_grad[:3]),
    )


class PaddleDepthwise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, options: Any, kernels: KernelPair
    ) -> Tensor:
        # Under autocast PyTorch's backward reads a copy of the weight, so it may be updated first.
        out, saved = kernels.forward(_make_kernel_input(x), weight, bias, *options, True)
        ctx.save_for_backward(x, saved)
        ctx.weight, ctx.options, ctx.kernels = weight, options, kernels
        ctx.dtypes = DTYPE_CODES[weight.dtype], 0 if bias is None else DTYPE_CODES[bias.dtype]
        ctx.set_materialize_grads(False)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        if grad is None:
            return (None,) * 5
        (x, saved), (weight_dtype, bias_dtype) = ctx.saved_tensors, ctx.dtypes
        if not ctx.kernels.can_use_backward(grad, x, saved):
            return *_compute_differentiable_gradients(ctx, grad, x, saved), None, None
        needs_x, needs_weight, needs_bias, _, _ = ctx.needs_input_grad
        grad_x, grad_weight, grad_bias = ctx.kernels.backward(
            *(_make_kernel_input(grad), _make_kernel_input(x), saved, *ctx.options),
            *(needs_x, weight_dtype * needs_weight, bias_dtype * needs_bias),
        )
        weight = ctx.weight
        if needs_weight and weight.stride() != grad_weight.stride() and weight.is_contiguous():
            grad_weight = grad_weight.as_strided(weight.shape, weight.stride())  # of size-1 axes
        return grad_x, grad_weight, grad_bias, None, None


_NATIVE_KERNELS = KernelPair(_forward, _backward, can_use_backward_kernel)
_apply = get_direct_apply(PaddleDepthwise)


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    if torch.is_grad_enabled():
        return _apply(x, weight, bias, options[:3], _NATIVE_KERNELS)
    return _forward(_make_kernel_input(x), weight, bias, *options[:3], False)[0]


class NormConstants(NamedTuple):
    """The defaults are those of an absent norm."""

    eps: float = 0.0
    negative_slope: float = 1.0
    activation: int = 0


def convolve_with_norms(
    options: Options,
    constants: Sequence[NormConstants],
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *vectors: Tensor | None,
) -> Tensor:
    """Inference with a batch norm and its activation before the layer, and another after it.

    `vectors` has input_bias, alpha, running_mean, running_var, weight and bias of each. The layer
    has at most 3 x 3 taps, and a multiple of 4 channels.
    """
    if x.data_ptr() % 16 or not x.movedim(1, -1).is_contiguous():
        x = copy_to_channels_last(x, x.dtype)
    mask = sum(1 << index for index, vector in enumerate(vectors) if vector is not None)
    present = [vector for vector in vectors if vector is not None]
    settings = zip(*constants, strict=True)
    return _forward_with_norms(x, weight, bias, *options[:3], present, mask, *settings)


def _fake_forward(x: Tensor, weight: Tensor, bias: Any, *options: Any) -> tuple[Tensor, Tensor]:
    dtypes = {tensor.dtype for tensor in (x, weight, bias) if tensor is not None}
    check_fake(dtypes <= DTYPE_CODES.keys(), "expected floating-point operands")
    check_fake(min(options[0], default=0) > 0, "expected a positive stride")
    shape = *x.shape[:2], *Options(*options).get_output_sizes(x, weight)
    saved = weight.new_empty(weight.shape, dtype=get_compute_dtype(x.dtype))
    return empty_channels_last(x, shape, x.dtype), saved


@define_custom_op(
    f"opaque_depthwise({_FORWARD_SCHEMA}) -> (Tensor, Tensor)",
    _fake_forward,
    takes_any_layout=False,
)
def _opaque_forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    return _forward(*arguments, True)


def _fake_backward(grad: Tensor, x: Tensor, weight: Tensor, *arguments: Any) -> list[Tensor]:
    *_, needs_x, weight_dtype, bias_dtype = arguments
    check_fake({weight_dtype, bias_dtype} <= {0, *DTYPES_BY_CODE}, "a dtype code is out of range")
    pairs = (weight.shape, weight_dtype), (x.shape[1:2], bias_dtype)
    gradients = [x.new_empty(shape, dtype=DTYPES_BY_CODE[code]) for shape, code in pairs if code]
    return [empty_channels_last(x, x.shape, x.dtype), *gradients] if needs_x else gradients


@define_custom_op(
    f"opaque_depthwise_gradients({_BACKWARD_SCHEMA}) -> Tensor[]",
    _fake_backward,
    takes_any_layout=False,
)
def _opaque_backward(*arguments: Any) -> list[Tensor]:
    return [gradient for gradient in _backward(*arguments) if gradient is not None]


def _run_opaque_backward(*arguments: Any) -> list[Tensor | None]:
    gradients = iter(_opaque_backward(*arguments))
    return [next(gradients) if is_needed else None for is_needed in arguments[-3:]]


_OPAQUE_KERNELS = KernelPair(
    lambda *arguments: _opaque_forward(*arguments[:-1]),
    _run_opaque_backward,
    lambda *tensors: not torch.is_grad_enabled(),
)


@define_composite_op(f"compiled_depthwise({_FORWARD_SCHEMA}, int[] output_padding) -> Tensor")
def compiled_convolve(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    return PaddleDepthwise.apply(x, weight, bias, options[:3], _OPAQUE_KERNELS)
