"""Lets a split along the channels join a region, whose nodes must each return one tensor.

Between these two passes, each piece is a node of its own that reads the tensor that was split.
"""

import operator
from typing import Any

from torch import Tensor, fx

from ..nodes import get_example_value, get_tensors
from ..op_table import Trait, get_arguments, has_trait, select_piece
from ..types import PassContext
from .memory_formats import has_memory_format, has_size_one_dim

_SPLIT = "split"  # key of the original node, in a piece's `meta`


def _can_separate(node: fx.Node) -> bool:
    arguments, pieces = get_arguments(node), get_tensors(node)
    x = arguments.input
    return (
        node.all_input_nodes == [x]
        and has_memory_format(x)
        and arguments.dim in (1, 1 - get_example_value(x).dim())
        and len(pieces) > 1
        and all(isinstance(piece.shape[1], int) and piece.shape[1] > 1 for piece in pieces)
        and not has_size_one_dim(get_example_value(x))
        and all(_is_piece(user) for user in node.users)
    )


def _is_piece(node: fx.Node) -> bool:
    return node.target is operator.getitem and isinstance(get_example_value(node), Tensor)


def separate_channel_splits(context: PassContext) -> None:
    for node in context.graph.nodes:
        if has_trait(node, Trait.SPLIT) and _can_separate(node):
            x, sizes = get_arguments(node).input, tuple(each.shape[1] for each in get_tensors(node))
            pieces = sorted(node.users)
            # No mode switch or mutation may lie between the split and the position of a piece.
            if [each.prev for each in pieces] != [node, *pieces[:-1]]:
                continue
            for piece in pieces:
                piece.target, piece.args = select_piece, (x, sizes, piece.args[1])
                piece.meta[_SPLIT] = node.name
            context.graph.erase_node(node)


def merge_channel_splits(context: PassContext) -> None:
    """One split's backward concatenates the gradients, where several would each pad one."""
    splits: dict[Any, fx.Node] = {}
    for piece in context.graph.nodes:
        if piece.target is select_piece:
            x, sizes, index = piece.args
            if (key := (x, piece.meta[_SPLIT])) not in splits:
                with context.graph.inserting_before(piece):
                    splits[key] = context.graph.call_method("split", (x, sizes, 1))
            piece.target, piece.args = operator.getitem, (splits[key], index)
