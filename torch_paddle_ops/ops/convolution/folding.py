"""Runs a convolution on cuDNN as an equivalent one with more channels, which fills tensor cores.

In channels-last, n adjacent positions of the last axis are a view with n times the channels. The
weight becomes a band matrix, and that of a grouped layer a block-diagonal one. Their zeros would
spread a NaN, so the caller decides where that is allowed.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._compat.core import get_direct_apply
from ..operands import to_strided
from ..reformat import copy_to_channels_last
from ..registry import define_composite_op
from .options import OPTIONS_SCHEMA, Options


class Folding(NamedTuple):
    """The *fine* side is a convolution's input, or a transposed one's output."""

    fine_factor: int = 1  # positions that become one; it divides stride * coarse_factor
    coarse_factor: int = 1
    fine_padding: int = 0  # channels of zeros
    coarse_padding: int = 0
    merges_groups: bool = False


class FoldedAxis(NamedTuple):
    """The last axis of the folded convolution."""

    tap_count: int
    stride: int
    padding: int
    output_padding: int
    input_padding: tuple[int, int]  # in the positions of x
    offset: int  # of the first unfolded tap in the band's first row


def fold_axis(
    size: int, output_size: int, kernel_size: int, options: Options, folding: Folding
) -> FoldedAxis:
    fine, coarse = folding.fine_factor, folding.coarse_factor
    stride, padding = options.stride[-1], options.padding[-1]
    reach = stride * (coarse - 1) + options.dilation[-1] * (kernel_size - 1)
    new_stride, min_padding = stride * coarse // fine, -(-padding // fine)
    last_tap = (reach - padding) // fine
    if options.output_padding:
        excess = -(-output_size // fine) - (-(-size // coarse) - 1) * new_stride
        new_padding = max(min_padding, last_tap + 1 - excess)
        extra = min(new_stride - 1, excess + new_padding - last_tap - 1)
        geometry = excess + 2 * new_padding - extra, new_stride, new_padding, extra
        return FoldedAxis(*geometry, (0, -size % coarse), new_padding * fine - padding)
    last_center = (-(-output_size // coarse) - 1) * new_stride
    if size % fine or folding.fine_padding:  # x is copied anyway, and padding it saves a tap
        tap_count = reach // fine + 1
        right = (last_center + tap_count) * fine - size - padding
        return FoldedAxis(tap_count, new_stride, 0, 0, (padding, right), 0)
    new_size = size // fine
    new_padding = max(min_padding, last_center + last_tap + 1 - new_size)
    # cuDNN pads both ends alike, so taps of zeros remove the surplus outputs.
    tap_count = max(last_tap, new_size + new_padding - last_center - new_stride) + new_padding + 1
    return FoldedAxis(tap_count, new_stride, new_padding, 0, (0, 0), new_padding * fine - padding)


def _pad_channels_last(x: Tensor, *padding: int) -> Tensor:
    """`padding` is that after the channels, and before and after the last axis."""
    return pad(x.movedim(1, -1), (0, *padding)).movedim(-1, 1) if any(padding) else x


def _reshape_channels_last(x: Tensor, shape: Sequence[int]) -> Tensor:
    if not x.movedim(1, -1).is_contiguous():
        x = copy_to_channels_last(x, x.dtype)
    elements = x.movedim(1, -1).view(-1)
    return elements.view(shape[0], *shape[2:], shape[1]).movedim(-1, 1)


class Regroup(torch.autograd.Function):
    """A channels-last reshape. It is no view for autograd, whose in-place operations are slow."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, shape: Sequence[int]) -> Tensor:
        ctx.shape = x.shape
        ctx.set_materialize_grads(False)
        return _reshape_channels_last(x, shape).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        return grad if grad is None else _reshape_channels_last(to_strided(grad), ctx.shape), None


_regroup = get_direct_apply(Regroup)


def _merge_groups(weight: Tensor, groups: int) -> Tensor:
    blocks = weight.unflatten(0, (groups, -1)).movedim(0, -1)
    return torch.diag_embed(blocks, dim1=0, dim2=2).flatten(2, 3).flatten(0, 1)


def _make_band(
    weight: Tensor, options: Options, folding: Folding, axis: FoldedAxis, dtype: torch.dtype
) -> Tensor:
    """Autograd sums the band's gradient in the weight's dtype, and without atomics."""
    fine, coarse, stride = folding.fine_factor, folding.coarse_factor, options.stride[-1]
    if (dilation := options.dilation[-1]) > 1:
        weight = pad(weight.unsqueeze(-1), (0, dilation - 1)).flatten(-2)
    left, length = axis.offset + stride * (coarse - 1), axis.tap_count * fine
    right = length - axis.offset - weight.shape[-1]
    channels = 0, folding.fine_padding, 0, folding.coarse_padding
    padded = pad(weight, (left, right, *[0, 0] * (weight.dim() - 3), *channels))
    # [coarse channel, fine channel, ..., coarse position, tap, fine position]
    band = padded.unfold(-1, length, stride).flip(-2) if coarse > 1 else padded.unsqueeze(-2)
    band = band.unflatten(-1, (axis.tap_count, fine)).movedim(1, -1).movedim(-4, 0)
    band = band.to(dtype, memory_format=torch.contiguous_format)
    return band.flatten(0, 1).flatten(-2).movedim(-1, 1)


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, *arguments: Any, regroup: Any = _regroup
) -> Tensor:
    """`arguments` are the Options, `groups` and the Folding. A 1-D layer runs as a 2-D one."""
    options, groups, folding = Options(*arguments[:4]), arguments[4], Folding(*arguments[5:])
    if folding.merges_groups:
        weight, groups = _merge_groups(weight, groups), 1
    is_transposed, sizes = bool(options.output_padding), options.get_output_sizes(x, weight)
    channel_count = weight.shape[1] * groups if is_transposed else weight.shape[0]
    sides = [
        (folding.fine_factor, folding.fine_padding),
        (folding.coarse_factor, folding.coarse_padding),
    ]
    (factor, padding), (out_factor, out_padding) = sides[::-1] if is_transposed else sides
    stride, paddings, dilation, output_padding = map(list, options)
    output_padding = output_padding or [0] * len(stride)
    if any(side != (1, 0) for side in sides):
        axis = fold_axis(x.shape[-1], sizes[-1], weight.shape[-1], options, folding)
        x = _pad_channels_last(x, padding, *axis.input_padding)
        weight = _make_band(weight, options, folding, axis, x.dtype)
        stride[-1], paddings[-1], output_padding[-1], dilation[-1] = *axis[1:4], 1
        if bias is not None:
            bias = (pad(bias, (0, out_padding)) if out_padding else bias).repeat(out_factor)
    if new_axis := [1] * (x.dim() == 3):
        weight, stride, dilation = weight.unsqueeze(2), [1, *stride], [1, *dilation]
        paddings, output_padding = [0, *paddings], [0, *output_padding]
    shape = x.shape[0], x.shape[1] * factor, *new_axis, *x.shape[2:-1], x.shape[-1] // factor
    x = x if shape == x.shape else regroup(x, shape)
    parameters = weight.to(x.dtype), None if bias is None else bias.to(x.dtype)
    out = torch.convolution(
        x, *parameters, stride, paddings, dilation, is_transposed, output_padding, groups
    )
    shape = x.shape[0], channel_count + out_padding, *sizes[:-1], out.shape[-1] * out_factor
    if out_padding or shape[-1] != sizes[-1]:
        out = regroup(out, shape)[:, :channel_count, ..., : sizes[-1]]
    return regroup(out, (x.shape[0], channel_count, *sizes))


@define_composite_op(
    f"compiled_folding(Tensor x, Tensor weight, Tensor? bias, {OPTIONS_SCHEMA}, "
    "int[] output_padding, int groups, int fine_factor, int coarse_factor, int fine_padding, "
    "int coarse_padding, bool merges_groups) -> Tensor"
)
def compiled_convolve(*arguments: Any) -> Tensor:
    return convolve(*arguments, regroup=Regroup.apply)
