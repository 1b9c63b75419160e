"""Decides from a traced graph whether a recording can replace it, and how it takes each input."""

from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from ..._compat import core, dynamo
from ..._compat.tracing import has_symbolic_sizes
from ...graph.alias_analysis import AliasAnalysis
from ...graph.nodes import get_example_value, get_op_name, get_tensors
from ...graph.op_table import MAY_ASSERT, NOT_REPLAYABLE, Trait, has_trait
from ..capture.graph_checks import is_builtin_operation
from . import cuda
from .weight_casts import is_cast_by_autocast

# With fewer, the copies in and out cost more than the launches that they save. A submodule needs
# more, so that a few small blocks do not take all of the model's recordings.
MIN_OPERATION_COUNT, MIN_SUBMODULE_OPERATION_COUNT = 6, 32


class RecordingError(RuntimeError):
    """The message says why no call with this signature can be recorded."""


@dataclass(eq=False)
class ReplayableGraph:
    """The lists hold indices into the graph's inputs."""

    device: cuda.Device
    input_count: int
    accepts_any_values: bool  # no kernel can fail an assertion, as an index out of range would
    pinned: list[int] = field(default_factory=list)  # parameters and buffers, used in place
    copied: list[int] = field(default_factory=list)  # into the recording's buffers
    symbolic: list[int] = field(default_factory=list)  # their sizes may differ between calls
    mutated: list[int] = field(default_factory=list)
    versioned: list[int] = field(default_factory=list)  # a call increments their versions
    cast: list[int] = field(default_factory=list)  # weights that the recording casts together
    function: Callable[..., Any] = tuple

    def set_rewritten_graph(self, graph: fx.Graph) -> None:
        placeholders = graph.find_nodes(op="placeholder")
        if not any(node.target in dynamo.MODE_SWITCHES for node in graph.nodes):
            constants = (index for index in self.pinned if index not in self.mutated)
            self.cast = [index for index in constants if is_cast_by_autocast(placeholders[index])]


def _get_node_rejection_reason(node: fx.Node, device: torch.device) -> str | None:
    name = get_op_name(node)
    if any(x.device != device or x.layout is not torch.strided for x in get_tensors(node)):
        return f"{name} is not a strided tensor on {device}"
    if not node.op.startswith("call"):
        return None
    if node.target is dynamo.set_grad_enabled and node.args[0] and not torch.is_grad_enabled():
        return "it enables gradients"
    # Each rank decides alone when it records, launches early or recomputes.
    if has_trait(node, Trait.COLLECTIVE):
        return f"{name} communicates with other processes"
    uses_host = name == "item" or any(part in name for part in NOT_REPLAYABLE)
    if uses_host or not is_builtin_operation(node):
        return f"{name} may do work on the host"
    return None


def _accepts_any_values(node: fx.Node) -> bool:
    has_integers = not all(
        x.is_floating_point() or x.dtype == torch.bool for x in get_tensors(node)
    )
    return not has_integers and not any(part in get_op_name(node) for part in MAY_ASSERT)


def analyze_graph(
    graph: fx.Graph, module_state: Container[fx.Node], is_submodule: bool
) -> ReplayableGraph | str | None:
    """Returns None if it uses no GPU, or else a reason if it cannot be replayed.

    `module_state` has the placeholders of the module's parameters and buffers.
    """
    devices = (x.device for node in graph.nodes for x in get_tensors(node))
    if not (device := next(filter(None, map(cuda.get_device, devices)), None)):
        return None
    reasons = (_get_node_rejection_reason(node, device.device) for node in graph.nodes)
    if reason := next(filter(None, reasons), None):
        return reason
    min_count = MIN_SUBMODULE_OPERATION_COUNT if is_submodule else MIN_OPERATION_COUNT
    if sum(node.op.startswith("call") for node in graph.nodes) < min_count:
        return f"it has fewer than {min_count} operations"
    aliases, placeholders = AliasAnalysis(graph), graph.find_nodes(op="placeholder")
    result = ReplayableGraph(device, len(placeholders), all(map(_accepts_any_values, graph.nodes)))
    for index, node in enumerate(placeholders):
        if not isinstance(x := get_example_value(node), Tensor):
            continue
        is_mutated = aliases.is_mutated(node)
        if is_mutated and (node not in module_state or not x.is_leaf):
            return "it mutates an argument or a tensor attribute"
        (result.pinned if node in module_state else result.copied).append(index)
        result.symbolic += [index] * has_symbolic_sizes(x)
        result.mutated += [index] * is_mutated
        result.versioned += [index] * core.was_mutated(x)
    return result
