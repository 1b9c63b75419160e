"""Finds the float32 values that autocast would round before any code computes with them."""

import torch
from torch import fx

from ..ops.operands import HALF_DTYPES
from .nodes import get_data_users, get_example_value, get_op_name
from .op_table import Trait, is_input_of


def _get_dtypes_read(value: fx.Node) -> set[torch.dtype]:
    users, traits = get_data_users(value), Trait.CONVOLUTION | Trait.LINEAR | Trait.PRELU
    if len(users) == 1 and get_op_name(cat := users[0]) == "cat" and "out" not in cat.kwargs:
        # Another half type among its inputs would only keep its result float32.
        readers = get_data_users(cat)
        if len(readers) == 1 and is_input_of(cat, readers[0], Trait.CONVOLUTION):
            return {get_example_value(readers[0]).dtype}
    if all(is_input_of(value, user, traits) for user in users):
        return {get_example_value(user).dtype for user in users}
    return set()


def get_output_dtype(input_node: fx.Node, output_node: fx.Node) -> torch.dtype:
    """The dtype in which a kernel between the two nodes may write its output."""
    dtype = get_example_value(output_node).dtype
    for half in HALF_DTYPES if dtype == torch.float32 else ():
        is_supported = get_example_value(input_node).dtype in (half, torch.float32)
        if is_supported and _get_dtypes_read(output_node) == {half}:
            return half
    return dtype
