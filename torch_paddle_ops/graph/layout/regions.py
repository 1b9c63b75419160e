"""Finds the regions of a graph whose values may have either memory format.

A region grows from its convolutions, through the operations and matches that accept any format.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from torch import fx

from ..._compat.core import guard_or_false
from ...ops.operands import HALF_DTYPES, is_same_shape
from ...ops.reformat import MIN_TRANSPOSED_COUNT
from ..nodes import get_aliased_operand, get_data_users, get_example_value
from ..op_table import Trait, accepts_any_format, get_arguments, has_trait, is_depthwise
from ..types import PassContext
from . import cost_model
from .channels_last_forms import has_channels_last_form
from .implementations import Kernel
from .memory_formats import has_memory_format, ignores_format, is_spatial_convolution
from .stride_inference import get_eager_format
from .stride_observability import LAYOUT_DEPENDENT

Unit = tuple[fx.Node, ...]  # the nodes of a match, or one node: all are in a region, or none
MAX_ELEMENT_COUNT = 2**31 - 1  # for some of PyTorch's channels-last kernels


def get_format_operands(node: fx.Node) -> list[fx.Node]:
    """The operands that a node in a region takes in the region's format."""
    rank, candidates = (
        get_example_value(node).dim(),
        filter(has_memory_format, node.all_input_nodes),
    )
    operands = [each for each in candidates if get_example_value(each).dim() == rank]
    return operands[:1] if has_trait(node, Trait.PRELU) else operands


def _get_unit_operands(unit: Unit) -> list[tuple[fx.Node, fx.Node]]:
    """Each value that enters the unit, with its user."""
    return [(x, node) for node in unit for x in get_format_operands(node) if x not in unit]


def _count_elements(values: Iterable[fx.Node]) -> int:
    return sum(get_example_value(value).numel() for value in values)


def _is_transposed_in_tiles(value: fx.Node) -> bool:
    x = get_example_value(value)
    is_large = guard_or_false(x.numel() >= MIN_TRANSPOSED_COUNT) and guard_or_false(
        x.shape[1] >= 16
    )
    return is_large and x.dtype in HALF_DTYPES and value.op != "placeholder"


class Regions:
    def __init__(self, context: PassContext) -> None:
        self.context, self.aliases, self.modes = context, context.aliases, context.modes
        self._matches = {node: (*match.nodes,) for match in context.matches for node in match.nodes}
        entries = (entry for match in context.matches for entry in match.entries)
        self._format_independent_nodes = {x.node for each, x in entries if each.accepts_any_format}
        pairs = ((node, self._matches.get(node, (node,))) for node in context.graph.nodes)
        units = [
            unit for node, unit in pairs if node is unit[-1] and all(map(self._can_join, unit))
        ]
        self._grow_regions(units)
        while rejected := self._shrink_regions(units):
            units = [unit for unit in units if unit not in rejected]
            self._grow_regions(units)

    def _can_join(self, node: fx.Node) -> bool:
        if not has_memory_format(node):
            return False
        if is_spatial_convolution(node):
            if (choice := self.context.convolutions.get(node)) is None:
                return False
            if isinstance(choice.implementation, Kernel):
                return True
            # Channels-last, a depthwise layer runs on cuDNN, which rounds before it adds the bias.
            has_bias = get_arguments(node).bias is not None
            return not (choice.layer.dtype in HALF_DTYPES and has_bias and is_depthwise(node))
        if has_trait(node, Trait.NORM):  # PyTorch's own channels-last kernels can be wrong
            return self.context.for_compiler or node in self._matches
        if node in self._format_independent_nodes or has_channels_last_form(node):
            return True
        return accepts_any_format(node) and not node.meta.get(LAYOUT_DEPENDENT)

    def _grow_regions(self, units: list[Unit]) -> None:
        self.nodes: set[fx.Node] = set()
        for unit in units:
            has_region_input = any(value in self.nodes for value, _ in _get_unit_operands(unit))
            if has_region_input or is_spatial_convolution(unit[0]):
                self.nodes.update(unit)

    def _shrink_regions(self, units: list[Unit]) -> set[Unit]:
        """Removes the units around which the eager strides cannot be restored, or not cheaply."""
        rejected, convolution_inputs = set(), set[fx.Node]()
        for unit in reversed(units):
            if unit[-1] not in self.nodes:
                continue
            feeds_convolution = unit[-1] in convolution_inputs or is_spatial_convolution(unit[0])
            if not self._can_restore(unit) or (not feeds_convolution and self._is_upsampling(unit)):
                self.nodes.difference_update(unit)
                rejected.add(unit)
            elif feeds_convolution:
                convolution_inputs.update(value for value, _ in _get_unit_operands(unit))
        return rejected

    def _is_upsampling(self, unit: Unit) -> bool:
        operands = (value for value, _ in _get_unit_operands(unit) if value in self.nodes)
        return guard_or_false(_count_elements(unit[-1:]) > _count_elements(operands))

    def _can_restore(self, unit: Unit) -> bool:
        out, operands = unit[-1], _get_unit_operands(unit)
        counts = (get_example_value(x).numel() for x in (*unit, *(value for value, _ in operands)))
        if not all(
            guard_or_false(n > 0) and guard_or_false(n <= MAX_ELEMENT_COUNT) for n in counts
        ):
            return False
        # Neither side of a boundary would see a mutation of the other side's copy.
        for value, user in operands:
            if has_trait(user, Trait.PIECE):
                if self.aliases.is_mutated_after(value, user) or self.aliases.escapes_graph(value):
                    return False
            elif value is get_aliased_operand(user):
                if not self._can_mutate(value, user):
                    return False
            elif not self.is_internal(value) and self.aliases.is_mutated_after(value, user):
                return False
        external = self.get_external_users(out)
        if external and get_eager_format(out) is None:
            return False
        has_two_copies = 0 < len(external) < len(get_data_users(out))
        return not (has_two_copies and self.aliases.is_mutated_after(out, min(external).prev))

    def _can_mutate(self, value: fx.Node, mutation: fx.Node) -> bool:
        """The mutating node must replace the value, with its history, for all later code."""
        users = get_data_users(value)
        is_internal = self.nodes.issuperset((value, *users))
        return is_internal and max(users) is mutation and self.modes[value] == self.modes[mutation]

    def get_external_users(self, value: fx.Node) -> list[fx.Node]:
        """Those that get a copy of a region's value, with the eager strides."""
        users = get_data_users(value)
        users = [x for x in users if x not in self.nodes or value not in get_format_operands(x)]
        return [] if all(ignores_format(user, value) for user in users) else users

    def is_internal(self, value: fx.Node) -> bool:
        """Whether its users in the region take it directly, and not through a copy.

        A caller may request the gradient of a value that it gets, so all must then use that one.
        """
        if value not in self.nodes:
            return False
        escapes = self.modes[value].grad_enabled and self.aliases.escapes_graph(value)
        return not (escapes and self.get_external_users(value))

    def reads_any_strides(self, user: fx.Node, value: fx.Node) -> bool:
        """Whether `value` is a weight that a kernel of ours reads."""
        choice = self.context.convolutions.get(user)
        has_kernel = choice is not None and isinstance(choice.implementation, Kernel)
        return has_kernel and value is not get_arguments(user).input

    def get_inputs(self, nodes: Iterable[fx.Node]) -> Iterator[tuple[fx.Node, fx.Node]]:
        """Each value that enters a region and is not broadcast, with its user."""
        for user in nodes:
            for value in get_format_operands(user):
                shapes = (get_example_value(each).shape[1:] for each in (value, user))
                if not (self.is_internal(value) or self.reads_any_strides(user, value)) and (
                    not has_trait(user, Trait.POINTWISE) or is_same_shape(*shapes)
                ):
                    yield value, user

    def __iter__(self) -> Iterator[list[fx.Node]]:
        """The nodes of each region, in the graph's order."""
        neighbours = defaultdict(list)
        for node in self.nodes:
            for value in filter(self.is_internal, get_format_operands(node)):
                neighbours[node].append(value)
                neighbours[value].append(node)
        unvisited = set(self.nodes)
        for first in filter(is_spatial_convolution, sorted(self.nodes)):
            component, stack = [], [first]
            while stack:
                if (node := stack.pop()) in unvisited:
                    unvisited.remove(node)
                    component.append(node)
                    stack += neighbours[node]
            if component:
                yield sorted(component)

    def describe_region(self, nodes: list[fx.Node], is_channels_last: bool) -> cost_model.Region:
        copied = [*{x for x, _ in self.get_inputs(nodes)}, *filter(self.get_external_users, nodes)]
        choices = [self.context.convolutions[x] for x in filter(is_spatial_convolution, nodes)]
        has_host_cost = not self.context.expects_replay
        transposed = () if self.context.for_compiler else filter(_is_transposed_in_tiles, copied)
        return cost_model.Region(
            choices,
            _count_elements(copied),
            has_host_cost,
            is_channels_last,
            _count_elements(transposed),
        )
