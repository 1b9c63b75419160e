"""Lists the implementations that are right for a convolution. The cost model chooses among them."""

import math
from collections.abc import Iterator
from enum import Enum
from itertools import product
from typing import Any

import torch

from ...ops.convolution import depthwise, direct
from ...ops.convolution.folding import Folding
from .layers import Convolution

CHANNEL_MULTIPLE = 8  # 16 bytes of a half type, which tensor cores load at once
_FACTORS = 1, 2, 4, 8, 16, 32
# The kernels' limits, as in csrc/tensors/convolution_call.cpp.
_MAX_AXIS_SIZE, _MAX_OPTION = 2**28, 2**14


class Kernel(Enum):
    DEPTHWISE = "depthwise kernel"
    DIRECT = "direct kernel"


Implementation = Kernel | Folding


def _may_multiply_by_zeros(layer: Convolution) -> bool:
    """Whether a NaN that a zero weight spreads would also have reached the weight's gradient.

    That needs each position of the last axis, on both sides, to be in some product.
    """
    options: Any = layer.options
    stride, padding, dilation = (values[-1] for values in options[:3])
    fine, coarse = (shape[-1] for shape in layer.fine_and_coarse_shapes)
    kernel_size = layer.kernel_size[-1]
    reach = dilation * (kernel_size - 1)
    has_no_gap = (
        kernel_size >= stride if dilation == 1 else stride == 1 and coarse >= dilation <= fine
    )
    return (
        layer.trains_weight
        and has_no_gap
        and padding <= reach
        and stride * (coarse - 1) + reach - padding >= fine - 1
    )


def _list_kernels(layer: Convolution) -> Iterator[Kernel]:
    options: Any = layer.options
    limited = *options.padding, *options.dilation, *options.output_padding
    if max(limited) > _MAX_OPTION or max(layer.input_shape + layer.output_shape) > _MAX_AXIS_SIZE:
        return
    if layer.is_depthwise and len(layer.kernel_size) < 3:
        fits = max(layer.kernel_size) <= depthwise.MAX_KERNEL_SIZE
        yield from [Kernel.DEPTHWISE] * (fits and max(options.stride) <= depthwise.MAX_STRIDE)
    elif layer.groups == 1 and not layer.grad_enabled and max(layer.kernel_size) <= 256:
        fits = layer.in_channels * math.prod(layer.kernel_size) <= direct.MAX_WEIGHT_COUNT
        yield from [Kernel.DIRECT] * (fits and max(options.stride) <= direct.MAX_STRIDE)


def _list_foldings(layer: Convolution, is_width_static: bool) -> Iterator[Folding]:
    options: Any = layer.options
    yield Folding()
    if layer.is_depthwise or (layer.groups > 1 and not _may_multiply_by_zeros(layer)):
        return
    channels = [shape[1] for shape in layer.fine_and_coarse_shapes]
    # A half-precision weight's gradient would be rounded twice: in the band, and after its sum.
    can_fold = (
        is_width_static and layer.weight_dtype.itemsize >= 4 and _may_multiply_by_zeros(layer)
    )
    for fine, coarse in product(_FACTORS if can_fold else [1], repeat=2):
        if fine not in (coarse, options.stride[-1] * coarse) or fine > layer.input_shape[-1]:
            continue
        paddings = [
            -count % max(1, CHANNEL_MULTIPLE // factor)
            for count, factor in zip(channels, (fine, coarse), strict=True)
        ]
        folding = Folding(fine, coarse, paddings[0], paddings[1], layer.groups > 1)
        yield from [folding] * (folding != Folding())


def list_implementations(layer: Convolution) -> list[Implementation]:
    """`Folding()` is cuDNN's own channels-last layer."""
    constants = layer.in_channels, layer.out_channels, layer.groups
    if layer.options is None or any(isinstance(each, torch.SymInt) for each in constants):
        return []
    is_width_static, layer = isinstance(layer.input_shape[-1], int), layer.specialize_sizes()
    return [*_list_kernels(layer), *_list_foldings(layer, is_width_static)]
