"""The cost model's first part: which implementation a convolution has in a channels-last region.

Times are picoseconds in half precision, measured on an H100 with torch 2.11. The benchmark
`benchmarks.tuning.convolutions` checks them.
"""

import math
from typing import Any, NamedTuple

from ...ops.convolution.folding import Folding, fold_axis
from .implementations import CHANNEL_MULTIPLE, Implementation, Kernel, list_implementations
from .layers import Convolution

FOLDING_COST = 35_000_000  # of the launches that build a band matrix and sum its gradient
FOLDING_HOST_COST = 600_000_000
MIN_FOLDING_SPEEDUP = 1.1  # which covers the error of the estimates
MIN_DIRECT_POSITION_COUNT = 2**14
_MAX_FOLDED_DILATION = 8  # on the other axes; with 16, cuDNN took a kernel 100 times slower
_TILE_SIZE = 64  # channels, in cuDNN's kernels
_MAX_FOLDED_CHANNEL_COUNT = 256  # of a dense layer; wider ones gained nothing


class Choice(NamedTuple):
    layer: Convolution
    implementation: Implementation | None = None  # None is PyTorch's own call
    savings: int = 0  # for each element, over PyTorch's channels-last call


def estimate_savings(layer: Convolution) -> int | None:
    """What PyTorch's channels-last call saves for each element, in a training step.

    None for a kind that has not been measured.
    """
    channels, kernel_size = (layer.in_channels, layer.out_channels), layer.kernel_size
    if layer.options is None:
        return None
    max_stride = max(layer.options.stride)
    if layer.groups == 1:
        is_aligned = all(count % CHANNEL_MULTIPLE == 0 for count in channels)
        has_odd_rows = len(kernel_size) == 1 and layer.specialize_sizes().input_shape[-1] % 8 != 0
        if is_aligned and has_odd_rows:  # which make cuDNN transpose even a 1x1 layer
            return 7
        if max(*kernel_size, max_stride) == 1:  # a matrix product, in either format
            return 2 if is_aligned else -2
        return 5 if all(count <= 4 or count % CHANNEL_MULTIPLE == 0 for count in channels) else -1
    if layer.is_transposed:
        return None
    # cuDNN has fast channels-last depthwise kernels for a few sizes, and a slow one for all others.
    if layer.is_depthwise:
        if max(layer.options.dilation) > 1 or len(kernel_size) != 2 or min(kernel_size) > 7:
            return -45
        return 18 if kernel_size in ((3, 3), (5, 5), (7, 7)) and max_stride <= 2 else None
    if (group_size := layer.in_channels // layer.groups) <= 2:
        return -45
    if max(kernel_size) == 1:
        return -10
    is_square = layer.in_channels == layer.out_channels
    return 5 if is_square and group_size in (4, 8, 16, 32, 64) else None


def _has_slow_fallback(rank: int, tap_count: int, fine_width: int, coarse_width: int) -> bool:
    """For these 3-D shapes, cuDNN's heuristics can choose a kernel 10 to 100 times slower."""
    is_narrowing = tap_count > 8 and fine_width == 64 and coarse_width <= 16
    return rank == 3 and (is_narrowing or (tap_count > 27 and min(fine_width, coarse_width) > 128))


def estimate_time(layer: Convolution, folding: Folding) -> float:
    """Of a training step on cuDNN, for a layer with static sizes. The constants are a fit."""
    options: Any = layer.options
    fine, coarse = layer.fine_and_coarse_shapes
    tap_count, is_input_copied = math.prod(layer.kernel_size), False
    if folding[:4] != Folding()[:4]:
        sizes = layer.input_shape[-1], layer.output_shape[-1]
        axis = fold_axis(*sizes, layer.kernel_size[-1], options, folding)
        tap_count = tap_count // layer.kernel_size[-1] * axis.tap_count
        is_input_copied = any(axis.input_padding)
    time, widths = 0.0, []
    for shape, factor, padding in zip((fine, coarse), folding[:2], folding[2:4], strict=True):
        widths.append(width := (shape[1] + padding) * factor)
        is_copied = (
            padding or shape[-1] % factor or (is_input_copied and shape is layer.input_shape)
        )
        is_padded_by_cudnn = width % CHANNEL_MULTIPLE != 0
        channel_time = width * (1.4 + 8 * bool(is_copied))
        channel_time += 4 * is_padded_by_cudnn * (width + -width % CHANNEL_MULTIPLE)
        time += math.prod(shape) / shape[1] / factor * channel_time
    tiles = [width + -width % _TILE_SIZE for width in widths]
    tap_time = 0.0068 * math.prod(tiles) + (20 + 0.1 * sum(tiles)) * (tap_count > 1)
    is_narrow = max(widths) <= (32 if len(layer.kernel_size) == 1 else 16)
    if folding == Folding() and options.dilation[-1] > 1 and is_narrow:
        tap_time *= 3
    tap_time *= 1 if layer.needs_grad_input else 2 / 3
    time += math.prod(coarse) / coarse[1] / folding.coarse_factor * (60 + tap_count * tap_time)
    time *= 10 if _has_slow_fallback(len(layer.kernel_size), tap_count, *widths) else 1
    return time * (4 if layer.groups > 1 and not folding.merges_groups else 1)


def _is_direct_faster(layer: Convolution) -> bool:
    """Its time grows with the product of the channel counts, and with a long row of inputs."""
    tap_count, position_count = math.prod(layer.kernel_size), math.prod(layer.output_shape[2:])
    max_product = 192 if tap_count <= 9 and layer.in_channels <= 4 else 144
    return (
        layer.in_channels * layer.out_channels <= max_product
        and layer.in_channels * layer.dtype.itemsize <= 64
        and layer.output_shape[0] * position_count >= MIN_DIRECT_POSITION_COUNT
    )


def choose_implementation(layer: Convolution, has_host_cost: bool) -> Choice:
    candidates, sized = list_implementations(layer), layer.specialize_sizes()
    if Kernel.DEPTHWISE in candidates:
        over_contiguous = 7 + math.prod(layer.kernel_size) * 4 // 3
        savings = max(over_contiguous - (estimate_savings(layer) or 0), 1)
        return Choice(layer, Kernel.DEPTHWISE, savings)
    if Kernel.DIRECT in candidates and _is_direct_faster(sized):
        return Choice(layer, Kernel.DIRECT, 10)
    # PyTorch's own 1-D call would make its input contiguous.
    default = Choice(layer, Folding() if candidates and len(layer.kernel_size) == 1 else None)
    foldings = [each for each in candidates if isinstance(each, Folding)]
    is_narrow = max(layer.in_channels, layer.out_channels) <= _MAX_FOLDED_CHANNEL_COUNT
    is_measured = is_narrow if layer.groups == 1 else max(layer.kernel_size) == 1
    dilations = layer.options.dilation[:-1] if layer.options else ()
    is_measured &= all(dilation <= _MAX_FOLDED_DILATION for dilation in dilations)
    if len(foldings) < 2 or not (is_measured and layer.grad_enabled):
        return default
    best = min(foldings, key=lambda folding: estimate_time(sized, folding))
    time = estimate_time(sized, best) + (FOLDING_HOST_COST if has_host_cost else FOLDING_COST)
    if (default_time := estimate_time(sized, Folding())) < MIN_FOLDING_SPEEDUP * time:
        return default
    return Choice(layer, best, int((default_time - time) / sized.element_count))
