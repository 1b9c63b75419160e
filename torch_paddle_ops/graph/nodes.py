"""Queries on the nodes of a graph that TorchDynamo captured."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from .._compat import dynamo
from .._compat.core import get_storage_id

_SHAPE_QUERIES = frozenset(("size", "dim", "numel", "shape", "ndim"))


def get_example_value(node: Any) -> Any:
    """The fake value that a node had in the trace. Any other argument is returned as it is."""
    return node.meta.get("example_value") if isinstance(node, fx.Node) else node


def get_leaves(nested: Any) -> list[Any]:
    leaves: list[Any] = []
    fx.node.map_aggregate(nested, leaves.append)
    return leaves


def get_tensors(value: Any) -> list[Tensor]:
    """The tensors in a node's example value, or in a nested container."""
    return [leaf for leaf in get_leaves(get_example_value(value)) if isinstance(leaf, Tensor)]


def get_sizes(argument: Any) -> list[Any]:
    """An argument such as `stride`, which may be one number or a sequence, as a list."""
    return [*map(get_example_value, get_leaves(argument))]


def get_op_name(node: fx.Node) -> str:
    """The name of the function or method, without an overload's suffix."""
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def has_same_strides(first: fx.Node, second: fx.Node) -> bool:
    x, out = get_example_value(first), get_example_value(second)
    axes = zip(out.shape, x.stride(), out.stride(), strict=True)
    return all(size == 1 or before == after for size, before, after in axes)


def is_shape_query(node: fx.Node) -> bool:
    if node.target is getattr:
        return node.args[1] in _SHAPE_QUERIES
    return node.op == "call_method" and node.target in _SHAPE_QUERIES


def get_data_users(node: fx.Node) -> list[fx.Node]:
    return [user for user in node.users if not is_shape_query(user)]


def get_aliased_operand(node: fx.Node) -> fx.Node | None:
    """The operand that the node mutates, views or returns."""
    if isinstance(out := get_example_value(node), Tensor):
        for operand in node.all_input_nodes:
            x = get_example_value(operand)
            if isinstance(x, Tensor) and get_storage_id(x) == get_storage_id(out):
                return operand
    return None


def get_nodes_between(first: fx.Node, last: fx.Node) -> Iterator[fx.Node]:
    while (first := first.next) is not last:
        yield first


class Mode(NamedTuple):
    region_id: int  # changes wherever a no_grad or autocast block starts or ends
    grad_enabled: bool


def get_node_modes(graph: fx.Graph) -> dict[fx.Node, Mode]:
    modes, mode = {}, Mode(0, torch.is_grad_enabled())
    for node in graph.nodes:
        if node.target in dynamo.MODE_SWITCHES:
            sets_grad = node.target is dynamo.set_grad_enabled
            mode = Mode(mode.region_id + 1, bool(node.args[0]) if sets_grad else mode.grad_enabled)
        modes[node] = mode
    return modes
