"""Memory formats. PyTorch infers them from all strides, even those of size-1 dimensions."""

import math

import torch
from torch import Tensor, fx

from ..._compat.core import guard_or_false
from ...ops.reformat import get_channels_last
from ..nodes import get_example_value
from ..op_table import Trait, get_arguments, has_trait

AMBIGUOUS_FORMAT = "a dimension of size 1 makes its memory format ambiguous"


def get_memory_format(name: str, rank: int) -> torch.memory_format:
    return torch.contiguous_format if name == "contiguous" else get_channels_last(rank)


def _get_standard_strides(x: Tensor) -> dict[str, list[int]]:
    """For each dimension but the batch."""
    channel_count, *spatial_sizes = x.shape[1:]
    strides = [math.prod(spatial_sizes[dim:]) for dim in range(len(spatial_sizes) + 1)]
    channels_last = [1, *(channel_count * stride for stride in strides[1:])]
    return {"contiguous": strides, "channels_last": channels_last}


def get_exact_format(x: Tensor) -> torch.memory_format | None:
    """The format whose strides x has, in its size-1 dimensions too."""
    for name, strides in _get_standard_strides(x).items() if x.dim() in (3, 4, 5) else ():
        pairs = zip(x.stride(), (math.prod(x.shape[1:]), *strides), strict=True)
        if all(guard_or_false(actual == expected) for actual, expected in pairs):
            return get_memory_format(name, x.dim())
    return None


def has_size_one_dim(x: object) -> bool:
    return isinstance(x, Tensor) and x.dim() in (4, 5) and any(size == 1 for size in x.shape[1:])


def is_dense_in_either_format(x: Tensor) -> bool:
    name = "channels_last" if x.dim() in (4, 5) else "contiguous"
    # In torch 2.10, is_contiguous() misses a channels-last convolution with symbolic sizes.
    if x.dim() > 3 and get_exact_format(x) is not None:
        return True
    return x.is_contiguous() or x.is_contiguous(memory_format=get_memory_format(name, x.dim()))


def is_dense_in_both_formats(x: Tensor) -> bool:
    """With one channel or a spatial size of 1, both order the elements alike."""
    return x.dim() in (4, 5) and x.shape[1] in (1, math.prod(x.shape[1:])) and x.is_contiguous()


def has_ambiguous_format(value: fx.Node) -> bool:
    """Whether it has a size-1 dimension, and may have the exact strides of neither format.

    Fake calls normalize such strides where real ones propagate them, so its inputs count too.
    """
    stack, visited = [value], set()
    while stack:
        node = stack.pop()
        if node in visited or not has_size_one_dim(x := get_example_value(node)):
            continue
        if list(x.stride()[1:]) not in _get_standard_strides(x).values():
            return True
        visited.add(node)
        if not has_trait(node, Trait.CONVOLUTION):  # which gives standard strides
            stack += node.all_input_nodes
    return False


def has_memory_format(value: object) -> bool:
    """Whether it is a float tensor of rank 3 to 5."""
    x = get_example_value(value)
    return isinstance(x, Tensor) and x.dim() in (3, 4, 5) and x.is_floating_point()


def is_spatial_convolution(node: fx.Node) -> bool:
    """Whether it is a batched convolution."""
    if not (has_trait(node, Trait.CONVOLUTION) and has_memory_format(node)):
        return False
    return get_example_value(get_arguments(node).weight).dim() == get_example_value(node).dim()


def ignores_format(user: fx.Node, value: fx.Node) -> bool:
    """Whether `user` returns the same strides for either format of `value`, and copies neither."""
    if user.args[:1] != (value,):
        return False
    if has_trait(user, Trait.FLATTEN) and has_memory_format(value):
        is_pooled = all(guard_or_false(size == 1) for size in get_example_value(value).shape[2:])
        return is_pooled and get_example_value(user).dim() <= 2
    return has_trait(user, Trait.REDUCTION)
