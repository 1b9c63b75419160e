"""A convolution's options."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class Options(NamedTuple):
    """Each has a value for every spatial axis."""

    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    output_padding: Sequence[int] = ()  # empty unless the convolution is transposed

    def get_output_sizes(self, x: Tensor, weight: Tensor) -> list[int]:
        sizes, axes = [], zip(x.shape[2:], weight.shape[2:], *self[:3], strict=True)
        for axis, (size, kernel_size, stride, padding, dilation) in enumerate(axes):
            span = dilation * (kernel_size - 1) + 1 - 2 * padding
            if self.output_padding:
                sizes.append((size - 1) * stride + span + self.output_padding[axis])
            else:
                sizes.append((size - span) // stride + 1)
        return sizes


OPTIONS_SCHEMA = "int[] stride, int[] padding, int[] dilation"
