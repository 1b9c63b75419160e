"""Shows each norm formula to the passes as one node of PyTorch's norm function.

That function has other dtypes and strides than the formula, so it never runs: either a match
replaces the node by a kernel, or the last pass restores the formula.
"""

from typing import Any

import torch
from torch import fx

from .._compat import dynamo
from .._compat.core import guard_or_false
from .layout.norm_probe import NORM_PROBE, NormProbe
from .nodes import get_example_value, get_nodes_between, has_same_strides
from .norm_formulas import NormFormula, match_norm_formula
from .op_table import Trait, get_arguments, has_trait, replace_arguments
from .types import PassContext

FORMULA = "formula"  # key in a substituted norm's `meta`: a graph that takes its tensor arguments


def _get_formula_nodes(formula: NormFormula, last: fx.Node) -> list[fx.Node]:
    operands, nodes, stack = {formula.x, *formula.vectors.values()}, set(), [last]
    while stack:
        if (node := stack.pop()) not in nodes and node not in operands:
            nodes.add(node)
            stack += node.all_input_nodes
    return sorted(nodes)


def _can_substitute(context: PassContext, formula: NormFormula, nodes: list[fx.Node]) -> bool:
    (*inner_nodes, last), aliases = nodes, context.aliases
    # The result becomes a view then, for which autograd rejects some mutations.
    if formula.channel_axis != 1 and (aliases.escapes_graph(last) or aliases.is_mutated(last)):
        return False
    # A parameter's gradient, which DDP reduces, must not move past a collective.
    if any(has_trait(node, Trait.COLLECTIVE) for node in get_nodes_between(nodes[0], last)):
        return False
    return all(
        all(user in nodes for user in node.users)
        and context.modes[node] == context.modes[last]
        and aliases.can_move_before(node, last, nodes)
        for node in inner_nodes
    )


def _extract_graph(formula: NormFormula, nodes: list[fx.Node]) -> fx.Graph:
    """Its placeholders have the names and the shapes of the norm function's arguments."""
    graph, axis = fx.Graph(), formula.channel_axis

    def swap_channels(value: fx.Node) -> fx.Node:
        return value if axis == 1 else graph.call_method("transpose", (value, 1, axis))

    copies = {formula.x: swap_channels(graph.placeholder("input"))}
    for name, vector in formula.vectors.items():
        shape = [1 if guard_or_false(size == 1) else -1 for size in get_example_value(vector).shape]
        value = graph.placeholder(name)
        copies[vector] = value if len(shape) == 1 else graph.call_method("view", (value, shape))
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(swap_channels(copies[nodes[-1]]))
    return graph


def _compute_fake_view(value: fx.Node, method: str, *arguments: int) -> Any:
    with dynamo.enter_fake_mode(x := get_example_value(value)), torch.enable_grad():
        return getattr(x, method)(*arguments)


def _insert_view(
    context: PassContext, value: fx.Node, user: fx.Node, method: str, *arguments: int
) -> fx.Node:
    with context.graph.inserting_before(user):
        view = context.graph.call_method(method, (value, *arguments))
    view.meta["example_value"] = _compute_fake_view(value, method, *arguments)
    context.modes[view] = context.modes[user]
    context.aliases.add_copy(view, value)
    return view


def _swap_input_channels(context: PassContext, formula: NormFormula, nodes: list[fx.Node]) -> Any:
    """The transposition moves above a PReLU with one slope, which can then join the match."""
    x, swap = formula.x, ("transpose", 1, formula.channel_axis)
    arguments = get_arguments(x)
    if not (
        has_trait(x, Trait.PRELU)
        and not hasattr(arguments, "data_format")
        and guard_or_false(get_example_value(arguments.weight).numel() == 1)
        and has_same_strides(arguments.input, x)
        and all(user in nodes for user in x.users)
    ):
        return _insert_view(context, x, nodes[-1], *swap)
    x.args, x.kwargs = replace_arguments(x, input=_insert_view(context, arguments.input, x, *swap))
    x.meta["example_value"] = _compute_fake_view(x, *swap)
    return x


def _has_predictable_strides(norm: fx.Node) -> bool:
    """Pointwise operations with vectors keep the dimension order, but for dimensions of size 1."""
    return all(guard_or_false(size > 1) for size in get_example_value(norm).shape[1:])


def _substitute_formula(context: PassContext, formula: NormFormula, nodes: list[fx.Node]) -> None:
    graph, last, axis = context.graph, nodes[-1], formula.channel_axis
    extracted_graph = _extract_graph(formula, nodes)
    x = formula.x if axis == 1 else _swap_input_channels(context, formula, nodes)
    vectors = {
        name: _insert_view(context, each, last, "flatten")
        if get_example_value(each).dim() > 1
        else each
        for name, each in formula.vectors.items()
    }
    with graph.inserting_before(last):
        result = norm = graph.call_function(formula.function, (x,), vectors | formula.settings)
    norm.meta = last.meta | {FORMULA: extracted_graph}
    context.modes[norm] = context.modes[last]
    context.aliases.add_copy(norm, last)
    if axis != 1:
        norm.meta["example_value"] = _compute_fake_view(last, "transpose", 1, axis)
        result = _insert_view(context, norm, last, "transpose", 1, axis)
    if _has_predictable_strides(norm):
        norm.meta[NORM_PROBE] = NormProbe(get_example_value(norm).stride(), False, False)
    last.replace_all_uses_with(result)
    for node in reversed(nodes):
        graph.erase_node(node)


def substitute_norm_formulas(context: PassContext) -> None:
    # In reverse, so that a formula includes the transposition at its end.
    for node in reversed(context.graph.nodes):
        if formula := match_norm_formula(node):
            nodes = _get_formula_nodes(formula, node)
            if _can_substitute(context, formula, nodes):
                _substitute_formula(context, formula, nodes)


def restore_norm_formulas(context: PassContext) -> None:
    for node in context.graph.nodes:
        # A kernel's call has the `meta` of the last node that it replaced.
        if FORMULA in node.meta and has_trait(node, Trait.NORM):
            formula, arguments = node.meta[FORMULA], vars(get_arguments(node))
            inputs = {each: arguments[each.target] for each in formula.find_nodes(op="placeholder")}
            with context.graph.inserting_before(node):
                node.replace_all_uses_with(context.graph.graph_copy(formula, inputs))
            context.graph.erase_node(node)
