"""Finds the matches of each fusion pattern, and records why a node is in none."""

from collections.abc import Iterator
from itertools import pairwise

from torch import fx

from ..ops.operands import is_same_shape
from .layer_kinds import ACTIVATION_KIND
from .node_patterns import NO_BIAS
from .nodes import get_data_users, get_example_value, get_nodes_between, get_op_name, is_shape_query
from .op_table import Trait, has_trait
from .patterns import load_patterns
from .types import FusionPattern, MatchResult, NodeMatch, NodePattern, PassContext, PatternMatch


def get_motion_rejection_reason(match: PatternMatch) -> str | None:
    """Why the work of its nodes cannot move to the position of the last."""
    (*inner_nodes, last), context, moved = match.nodes, match.context, match.replaced_nodes
    if any(len(get_data_users(node)) > 1 for node in inner_nodes):
        return "its input has another user"
    # The lowering redirects such a query to the match's input.
    queried = (node for node in inner_nodes if any(map(is_shape_query, node.users)))
    shape = get_example_value(match.input_node).shape
    if not all(is_same_shape(get_example_value(node).shape, shape) for node in queried):
        return "other code reads the shape of its input"
    if context.modes[match.nodes[0]] != context.modes[last]:
        return "no_grad or autocast begins or ends just before it"
    if not all(context.aliases.can_move_before(node, last, moved) for node in moved[:-1]):
        return "an operand is mutated between its layers"
    # A parameter's gradient, which DDP reduces, must not move past a collective. A synchronized
    # norm's does not: `sync_lowering.py` leaves a node at its position.
    gaps = (pair for pair in pairwise(match.nodes) if not has_trait(pair[0], Trait.COLLECTIVE))
    if any(has_trait(node, Trait.COLLECTIVE) for gap in gaps for node in get_nodes_between(*gap)):
        return "a synchronized norm runs between its layers"
    return None


def _get_rejection_reason(match: PatternMatch) -> str | None:
    return get_motion_rejection_reason(match) or match.pattern.get_rejection_reason(match)


def _is_activation(node: fx.Node) -> bool:
    return ACTIVATION_KIND.has_op(get_op_name(node))


class PatternMatcher:
    def __init__(self, context: PassContext) -> None:
        self.context = context
        self.matched_nodes: set[fx.Node] = set()
        self.boundary_reasons: dict[fx.Node, str] = {}  # why its input is not in its match
        self.inplace_reasons: dict[fx.Node, str] = {}
        self.anchor_reasons: dict[fx.Node, str] = {}  # why no kernel takes it even alone

    def _match_node(self, pattern: NodePattern, node: fx.Node) -> NodeMatch | str | None:
        is_call = node.op.startswith("call") and node.target in pattern.targets
        if not is_call or node in self.matched_nodes:
            return None
        has_out = node.kwargs.get("out") is not None
        return (
            "a layer has an `out` argument" if has_out else pattern.match_node(node, self.context)
        )

    def _extend_match(
        self, match: PatternMatch, pattern: NodePattern, is_after: bool
    ) -> PatternMatch:
        """Returns the match with the first neighbour that fits, or else unchanged."""
        (_, first), last = match.entries[0], match.output_node
        for node in match.users if is_after else first.inputs:
            reason = entry = self._match_node(pattern, node)
            if isinstance(entry, NodeMatch):
                if is_after and last not in entry.inputs:
                    continue
                new = [(pattern, entry)]
                entries = match.entries + new if is_after else new + match.entries
                extended = PatternMatch(match.pattern, entries, self.context)
                if (reason := _get_rejection_reason(extended)) is None:
                    return extended
            if isinstance(reason, str):
                self.boundary_reasons.setdefault(node if is_after else first.node, reason)
        return match

    def find_matches(self, pattern: FusionPattern) -> Iterator[PatternMatch]:
        for node in self.context.graph.nodes:
            if not pattern.is_enabled(self.context, self.context.modes[node]):
                continue
            reason = anchor = self._match_node(pattern.anchor, node)
            if anchor is None:
                continue
            if isinstance(anchor, NodeMatch):
                match = PatternMatch(pattern, [(pattern.anchor, anchor)], self.context)
                reason = _get_rejection_reason(match)
            if isinstance(reason, str):
                if pattern.anchor.is_reported:
                    self.anchor_reasons[node] = reason
                continue
            for neighbour in pattern.after:
                match = self._extend_match(match, neighbour, is_after=True)
            for neighbour in reversed(pattern.before):
                match = self._extend_match(match, neighbour, is_after=False)
            check_inplace = pattern.get_inplace_rejection_reason
            if check_inplace and (reason := check_inplace(match)):
                self.inplace_reasons[node] = reason
            elif not all(each in match for each in pattern.required):
                continue
            elif pattern.is_profitable(match):
                self.matched_nodes.update(match.nodes)
                yield match
            elif pattern.anchor.is_reported:
                self.anchor_reasons[node] = "PyTorch is faster at this size"

    def _find_unfused_user(self, match: PatternMatch) -> fx.Node | None:
        """An activation that the match stops short of, or else the only user of a lone norm."""
        if _is_activation(match.output_node):
            return None
        users = [user for user in match.users if user.op != "output"]
        is_only_user = len(match.nodes) == len(match.users) == 1
        return next((user for user in users if is_only_user or _is_activation(user)), None)

    def _explain_unfused_user(self, user: fx.Node) -> str:
        name, reason = get_op_name(user), self.boundary_reasons.get(user)
        if reason is None:
            return f"the kernel cannot apply the {name} after it"
        return f"the {name} after it is not fused: {reason}"

    def describe_match(self, match: PatternMatch) -> MatchResult:
        prelus = (node for node in match.nodes if has_trait(node, Trait.PRELU))
        subject = next(prelus, match[match.pattern.anchor].node)
        other_nodes = [node for node in match.nodes if node is not subject]
        before = None if other_nodes else self.boundary_reasons.get(subject)
        user, after = self._find_unfused_user(match), None
        if user is not None:
            before, after = None if before == NO_BIAS else before, self._explain_unfused_user(user)
        reason = "; ".join(filter(None, (before, self.inplace_reasons.get(subject), after)))
        inplace = match.pattern.get_inplace_rejection_reason is not None
        return MatchResult(subject, other_nodes, True, inplace, reason, user)


def match_patterns(context: PassContext) -> None:
    matcher = PatternMatcher(context)
    for pattern in load_patterns():
        if context.inplace or pattern.get_inplace_rejection_reason is None:
            context.matches += matcher.find_matches(pattern)
    context.results += map(matcher.describe_match, context.matches)
    for node, reason in matcher.anchor_reasons.items():
        if node not in matcher.matched_nodes:
            context.results.append(MatchResult(node, [], False, False, reason))
    context.results.sort(key=lambda result: result.subject)
