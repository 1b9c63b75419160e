"""Describes a convolution for the cost model."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._compat.dynamo import get_hint
from ...ops.convolution.options import Options
from ..nodes import get_example_value, get_sizes
from ..op_table import bind_arguments


class Convolution(NamedTuple):
    """Its sizes may be symbolic."""

    input_shape: tuple[int, ...]
    output_shape: tuple[int, ...]
    kernel_size: tuple[int, ...]
    groups: int
    options: Options | None  # None unless they are constants, with equal padding at both ends
    is_transposed: bool
    dtype: torch.dtype
    weight_dtype: torch.dtype
    grad_enabled: bool
    trains_weight: bool
    needs_grad_input: bool

    @property
    def in_channels(self) -> int:
        return self.input_shape[1]

    @property
    def out_channels(self) -> int:
        return self.output_shape[1]

    @property
    def element_count(self) -> int:
        return math.prod(self.input_shape) + math.prod(self.output_shape)

    @property
    def is_depthwise(self) -> bool:
        return not self.is_transposed and 1 < self.groups == self.in_channels == self.out_channels

    @property
    def fine_and_coarse_shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """See `Folding`."""
        if self.is_transposed:
            return self.output_shape, self.input_shape
        return self.input_shape, self.output_shape

    def specialize_sizes(self) -> "Convolution":
        """Takes the sizes of the call that is traced, without a guard."""
        names = "input_shape", "output_shape"
        sizes: Any = {name: tuple(map(get_hint, getattr(self, name))) for name in names}
        return self._replace(**sizes)


def _parse_options(arguments: Any, kernel_size: tuple[int, ...]) -> Options | None:
    def expand(argument: Any) -> Any:
        values = get_sizes(argument)
        return tuple(values * len(kernel_size) if len(values) == 1 else values)

    stride, padding, dilation = map(
        expand, (arguments.stride, arguments.padding, arguments.dilation)
    )
    if isinstance(arguments.padding, str):
        totals = (d * (size - 1) for d, size in zip(dilation, kernel_size, strict=True))
        is_same = arguments.padding == "same"
        padding = tuple(None if is_same and n % 2 else is_same * n // 2 for n in totals)
    extra = expand(arguments.output_padding) if hasattr(arguments, "output_padding") else ()
    values = *stride, *padding, *dilation, *extra, *kernel_size
    is_constant = all(type(value) is int for value in values)
    return Options(stride, padding, dilation, extra) if is_constant else None


def describe_convolution(
    target: Any, args: Any, kwargs: Any, out: Tensor, grad_enabled: bool = True
) -> Convolution:
    arguments = bind_arguments(target, args, kwargs)
    x, weight = get_example_value(arguments.input), get_example_value(arguments.weight)
    kernel_size = tuple(weight.shape[2:])
    return Convolution(
        *(tuple(x.shape), tuple(out.shape), kernel_size, get_example_value(arguments.groups)),
        options=_parse_options(arguments, kernel_size),
        is_transposed=hasattr(arguments, "output_padding"),
        dtype=out.dtype,
        weight_dtype=weight.dtype,
        grad_enabled=grad_enabled,
        trains_weight=grad_enabled and weight.requires_grad,
        needs_grad_input=grad_enabled and x.requires_grad,
    )
