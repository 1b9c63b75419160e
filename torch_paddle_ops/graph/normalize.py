"""Puts a graph into the form that patterns expect: each node reads its predecessor directly."""

from typing import Any

import torch
from torch import fx

from .._compat import dynamo
from .node_patterns import ACTIVATION
from .nodes import get_example_value
from .op_table import Trait, get_arguments, has_trait
from .types import PassContext


def _specialize_float(node: fx.Node) -> Any:
    """Under dynamic=True a layer's eps is symbolic. Reading its value makes Dynamo guard it."""
    value = get_example_value(node)
    has_value = isinstance(value, torch.SymFloat) and dynamo.get_hint(value) is not None
    return float(value) if has_value else node


def _remove_prototype(node: fx.Node) -> None:
    """Drop-path's `x.new_empty(shape)` reads no value of x, and must not count as its user."""
    out, sizes = get_example_value(node), node.args[1:]
    options = {**node.kwargs, "dtype": out.dtype, "device": out.device}
    node.op, node.target, node.args, node.kwargs = "call_function", torch.empty, sizes, options


def normalize_graph(context: PassContext) -> None:
    for node in context.graph.nodes:
        is_norm = has_trait(node, Trait.NORM | Trait.CUSTOM_NORM)
        if context.for_compiler and (is_norm or node.target in ACTIVATION.targets):
            node.args, node.kwargs = fx.map_arg((node.args, node.kwargs), _specialize_float)
        if node.target == "new_empty" and get_example_value(node).layout is torch.strided:
            _remove_prototype(node)
        elif has_trait(node, Trait.IDENTITY):
            node.replace_all_uses_with(get_arguments(node).input)
            context.graph.erase_node(node)
        elif has_trait(node, Trait.INPLACE):  # after the statement `x.relu_()`, later nodes use x
            x = get_example_value(operand := get_arguments(node).input)
            if isinstance(x, torch.Tensor) and x.is_floating_point():
                operand.replace_all_uses_with(node, node.__lt__)
