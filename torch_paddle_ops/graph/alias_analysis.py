"""Finds which values of a graph share a storage, and which storages are mutated.

Fake tensors answer most of this: views share a storage, and an ordinary mutation leaves a version
above 0 on some tensor of that storage. Other mutations are inferred from the call.
"""

import operator

from torch import fx

from .._compat import core
from .nodes import get_leaves, get_nodes_between, get_op_name, get_tensors, is_shape_query
from .op_table import MAY_RETURN_INPUT, Trait, has_trait, may_update_statistics

_ANY_INPUT = 0  # a storage id for all graph inputs, which may alias each other in a later call
_KNOWN_PACKAGES = ("torch", "_operator", "builtins", "math")


def _get_mutated_operands(node: fx.Node) -> list[fx.Node]:
    """The operands that a call may mutate without a version increment: all, if unknown."""
    name, operands = get_op_name(node), node.all_input_nodes
    if not operands or node.op == "output" or has_trait(node, Trait.NORM | Trait.CUSTOM_NORM):
        return []
    if core.is_operator(node.target):
        return operands if core.mutates_arguments(node.target) else []
    if name.strip("_") == "setitem":  # which torch 2.10 does not run in the trace
        return operands[:1]
    package = str(getattr(node.target, "__module__", None) or "torch").partition(".")[0]
    if package not in _KNOWN_PACKAGES:
        return operands
    if name.startswith("__") or package != "torch":
        return []
    indices = core.get_mutated_argument_indices(name)
    if indices is None:
        return operands if name.startswith("_") else []
    if indices == {0} and node.args:
        return [leaf for leaf in get_leaves(node.args[0]) if isinstance(leaf, fx.Node)]
    return operands if indices else []


class AliasAnalysis:
    def __init__(self, graph: fx.Graph) -> None:
        self._original: dict[int, int] = {}  # for a fake copy where the real call may not copy
        self._storages: dict[fx.Node, set[int]] = {}
        self._mutated_by: dict[fx.Node, set[int]] = {}
        self._inputs: set[int] = set()
        self._mutated: set[int] = set()
        for node in graph.nodes:
            self._add_node(node)
        self._last_mutation: dict[int, fx.Node] = {}
        for node in graph.nodes:
            self._last_mutation |= dict.fromkeys(self._get_writes(node) & self._mutated, node)
        self._outputs = self._get_storages(graph.output_node().all_input_nodes)

    def _add_node(self, node: fx.Node) -> None:
        tensors, operands, name = get_tensors(node), node.all_input_nodes, get_op_name(node)
        if tensors and operands and any(part in name for part in MAY_RETURN_INPUT):
            for storage in self._storages[operands[0]]:
                self._original.setdefault(core.get_storage_id(tensors[0]), storage)
        storages = self._storages[node] = set()
        for tensor in tensors:
            storage = self._original.get(storage := core.get_storage_id(tensor), storage)
            storages.add(storage)
            # An integer tensor, such as num_batches_tracked, is assumed to alias no float tensor.
            if node.op == "placeholder" and tensor.is_floating_point():
                self._inputs.add(storage)
            if core.was_mutated(tensor):
                self._mutated |= self._include_inputs({storage})
        self._mutated_by[node] = self._get_storages(_get_mutated_operands(node))
        self._mutated |= self._mutated_by[node]
        if may_update_statistics(node):
            for operand in operands[1:]:
                if not any(tensor.requires_grad for tensor in get_tensors(operand)):
                    self._mutated |= self._storages[operand]

    def _get_writes(self, node: fx.Node) -> set[int]:
        """An ordinary mutation returns its target, as a view does, or else no tensor."""
        is_view = node.target is operator.getitem or has_trait(node, Trait.SPLIT)
        if node.op == "output" or is_shape_query(node) or is_view:
            return set()
        accessed = self._get_storages(node.all_input_nodes)
        if self._storages[node]:
            return accessed & self._get_storages([node]) | self._mutated_by[node]
        return accessed

    def _get_storages(self, values: list[fx.Node]) -> set[int]:
        storages = (self._storages.get(value, ()) for value in values)
        return self._include_inputs(set().union(*storages))

    def _include_inputs(self, storages: set[int]) -> set[int]:
        return storages if storages.isdisjoint(self._inputs) else storages | {_ANY_INPUT}

    def add_copy(self, copy: fx.Node, value: fx.Node) -> None:
        """Gives a new node the mutations and the aliases of the value that it replaces."""
        self._storages[copy] = self._storages[value]

    def is_mutated(self, value: fx.Node) -> bool:
        return not self._storages[value].isdisjoint(self._mutated)

    def is_mutated_after(self, value: fx.Node, node: fx.Node) -> bool:
        storages = self._include_inputs(self._storages[value])
        return any(self._last_mutation.get(storage, node) > node for storage in storages)

    def escapes_graph(self, value: fx.Node) -> bool:
        """Whether `value` shares a storage with a graph input or output."""
        storages = self._storages[value]
        return not (storages.isdisjoint(self._outputs) and storages.isdisjoint(self._inputs))

    def can_move_before(self, node: fx.Node, target: fx.Node, moved_nodes: list[fx.Node]) -> bool:
        """False if a node before `target`, except `moved_nodes`, uses a mutated operand too."""
        storages = self._get_storages(node.all_input_nodes) & self._mutated
        return not storages or all(
            other in moved_nodes or storages.isdisjoint(self._get_storages(other.all_input_nodes))
            for other in get_nodes_between(node, target)
        )
