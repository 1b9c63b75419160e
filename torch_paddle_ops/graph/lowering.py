"""Replaces each match by its pattern's call, and has the helpers that build such a call."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import fx

from .nodes import is_shape_query
from .types import PassContext, PatternMatch


def call_python(graph: fx.Graph, function: Callable[..., Any], *arguments: Any) -> fx.Node:
    """fx would look a function up by its name, which Function.apply and closures do not have."""
    target: Any = partial(function)
    target.__name__, target.__module__ = "kernel", __name__
    return graph.call_function(target, arguments)


def clone_if_mutated(match: PatternMatch, value: Any) -> Any:
    """For an operand that the kernel's backward reads, although the eager backward may not."""
    if value is None or not match.grad_enabled:
        return value
    is_mutated = match.context.aliases.is_mutated_after(value, match.output_node)
    return match.context.graph.call_method("clone", (value,)) if is_mutated else value


def lower_matches(context: PassContext) -> None:
    # All calls are inserted before any node is erased, so that each lowering sees the traced graph.
    calls = {}
    for match in context.matches:
        last = match.output_node
        with context.graph.inserting_before(last if match.replaced_nodes else last.next):
            calls[last] = match.pattern.lower(match)
    for last, call in calls.items():
        call.meta.update(last.meta)
        last.replace_all_uses_with(call, partial(operator.is_not, call))
    for match in sorted(context.matches, key=lambda match: match.output_node, reverse=True):
        for node in reversed(match.replaced_nodes):
            node.replace_all_uses_with(
                calls.get(match.input_node, match.input_node), is_shape_query
            )
            context.graph.erase_node(node)
