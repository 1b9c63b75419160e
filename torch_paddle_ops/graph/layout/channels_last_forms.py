"""Operations whose CUDA kernels give a contiguous result, and their forms inside a region."""

import torch
from torch import Tensor, fx

from ..._compat.core import hide_view
from ...ops.registry import define_composite_op
from ..nodes import get_example_value, get_op_name, get_sizes
from ..op_table import Trait, get_arguments, has_trait


@define_composite_op("shuffle_channels_last(Tensor x, int factor) -> Tensor")
def _shuffle_pixels(x: Tensor, factor: int) -> Tensor:
    sample_count, _, height, width = x.shape
    blocks = x.movedim(1, -1).unflatten(-1, (-1, factor, factor)).permute(0, 1, 4, 2, 5, 3)
    pixels = blocks.clone(memory_format=torch.contiguous_format)
    return hide_view(pixels.view(sample_count, height * factor, width * factor, -1).movedim(-1, 1))


def has_channels_last_form(node: fx.Node) -> bool:
    if not has_trait(node, Trait.RESETS_FORMAT):
        return False
    arguments = get_arguments(node)
    x = get_example_value(arguments.input)
    if node.all_input_nodes != [arguments.input] or x.dtype != get_example_value(node).dtype:
        return False
    if get_op_name(node) == "pad":
        return not any(get_sizes(arguments.pad))  # as MONAI's UNets pad even sizes
    return x.dim() == 4


def use_channels_last_form(node: fx.Node) -> None:
    arguments = get_arguments(node)
    if get_op_name(node) == "pad":
        node.target, node.args = torch.clone, (arguments.input,)
    else:
        node.target, node.args = _shuffle_pixels, (arguments.input, arguments.upscale_factor)
    node.kwargs = {}
