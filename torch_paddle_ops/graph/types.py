"""The data that the passes share: patterns, their matches, and the state of one rewrite."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import fx

from .alias_analysis import AliasAnalysis
from .layout.convolution_costs import Choice
from .nodes import Mode, get_data_users


class NodeMatch(NamedTuple):
    node: fx.Node
    inputs: tuple[fx.Node, ...]  # the operands through which a match may enter the node
    attributes: Any = None  # for the checks and the lowering; layout copies replace nodes in it
    auxiliary_nodes: tuple[fx.Node, ...] = ()  # earlier nodes whose work the kernel also does


@dataclass(eq=False)
class NodePattern:
    targets: Collection[Any]
    match_node: Callable[[fx.Node, "PassContext"], NodeMatch | str]  # a string says why not
    is_retained: bool = (
        False  # the node still runs, and gives only a part of its work to the kernel
    )
    accepts_any_format: bool = False  # the kernel does, even where PyTorch's operation does not
    is_reported: bool = False  # a rejected anchor gets an entry in the report


@dataclass
class PatternMatch:
    pattern: "FusionPattern"
    entries: list[tuple[NodePattern, NodeMatch]]  # in the order of the data flow
    context: "PassContext"

    def __post_init__(self) -> None:
        self.nodes = [entry.node for _, entry in self.entries]
        self.output_node = self.nodes[-1]
        # Their work moves to the position of the last.
        self.replaced_nodes = [
            node
            for pattern, entry in self.entries
            for node in (*entry.auxiliary_nodes, entry.node)
            if not pattern.is_retained
        ]
        self.users = get_data_users(self.output_node)  # before any layout conversion
        # A fake tensor's requires_grad is less reliable.
        self.grad_enabled = self.context.modes[self.output_node].grad_enabled

    @property
    def input_node(self) -> fx.Node:
        pattern, first = self.entries[0]
        return first.node if pattern.is_retained else first.inputs[0]

    def __contains__(self, pattern: NodePattern) -> bool:
        return any(each is pattern for each, _ in self.entries)

    def __getitem__(self, pattern: NodePattern) -> NodeMatch:
        return next(entry for each, entry in self.entries if each is pattern)


class FusionPattern(NamedTuple):
    """A match grows from its anchor node, by each neighbour in `before` and `after` that fits."""

    priority: int  # lower numbers match first
    anchor: NodePattern
    lower: Callable[[PatternMatch], fx.Node]  # inserts the call that replaces the match
    before: tuple[NodePattern, ...] = ()
    after: tuple[NodePattern, ...] = ()
    required: tuple[NodePattern, ...] = ()  # without one of these, later patterns get the anchor
    # Checks each partial match too. A reason stops the growth, and appears in the report.
    get_rejection_reason: Callable[[PatternMatch], str | None] = lambda match: None
    is_profitable: Callable[[PatternMatch], bool] = lambda match: True  # of the complete match
    is_enabled: Callable[["PassContext", Mode], bool] = lambda context, mode: True
    # Marks a pattern that mutates its input, and so is tried only for inplace=True.
    get_inplace_rejection_reason: Callable[[PatternMatch], str | None] | None = None


class MatchResult(NamedTuple):
    """A match, or a PReLU or norm that is left to PyTorch."""

    subject: fx.Node  # its PReLU, or else its anchor
    other_nodes: list[fx.Node]
    has_kernel: bool
    inplace: bool
    reason: str
    cause: fx.Node | None = None  # the node that the reason is about, if not the subject


@dataclass
class PassContext:
    graph: fx.Graph
    modes: dict[fx.Node, Mode]
    inplace: bool
    for_compiler: bool  # the graph goes to Inductor, which caches it only if it calls operators
    expects_replay: bool  # as a CUDA graph, so that host time does not count
    aliases: AliasAnalysis = field(init=False)
    matches: list[PatternMatch] = field(default_factory=list)
    convolutions: dict[fx.Node, Choice] = field(default_factory=dict)  # that may join a region
    results: list[MatchResult] = field(default_factory=list)
