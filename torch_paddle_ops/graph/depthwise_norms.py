"""In inference, merges a depthwise layer with the batch norm and activation on each side of it."""

import math
from functools import partial
from typing import Any

from torch import fx

from ..ops.convolution import depthwise
from ..ops.norm.activations import LINEAR_KINDS
from .layout.implementations import Kernel
from .layout.layers import Convolution
from .layout.memory_formats import has_size_one_dim
from .lowering import call_python
from .matcher import get_motion_rejection_reason
from .node_patterns import BIAS, SUM, extract_bias
from .nodes import get_example_value
from .op_table import get_arguments
from .patterns.norm import NORM, make_final_call
from .types import FusionPattern, NodeMatch, NodePattern, PassContext, PatternMatch

_DEPTHWISE = NodePattern((), lambda node, context: "the cost model chooses its implementation")


def _can_apply_norm(match: PatternMatch, layer: Convolution) -> bool:
    if NORM not in match or SUM in match or match.grad_enabled:
        return False
    (inputs, _, config), x = make_final_call(match), get_example_value(match.input_node)
    if config.activation not in LINEAR_KINDS or config.activates_first or inputs.sample_scale:
        return False
    is_elementwise = config.kind == "batch" and not config.training
    keeps_layout = not (config.contiguous or has_size_one_dim(x))
    return is_elementwise and keeps_layout and x.dtype == config.dtype == layer.dtype


def _describe_norm(match: PatternMatch | None, takes_bias: bool) -> tuple[list[Any], Any]:
    """Returns the nodes of its vectors, and its constants."""
    if match is None:
        return [None] * 6, depthwise.NormConstants()
    inputs, stats, config = make_final_call(match)
    vectors = [extract_bias(match) if takes_bias else None, inputs.alpha]
    vectors += stats.running_mean, stats.running_var, inputs.weight, inputs.bias
    return vectors, depthwise.NormConstants(config.eps, config.negative_slope, config.activation)


def _lower_match(sides: list[PatternMatch | None], layer: Any, match: PatternMatch) -> fx.Node:
    arguments = get_arguments(match[_DEPTHWISE].node)
    (before, first), (after, second) = map(_describe_norm, sides, (True, False))
    function = partial(depthwise.convolve_with_norms, layer.options, (first, second))
    operands = match.input_node, arguments.weight, arguments.bias, *before, *after
    return call_python(match.context.graph, function, *operands)


def _merge_matches(
    context: PassContext, node: fx.Node, before: PatternMatch | None, after: PatternMatch | None
) -> PatternMatch | None:
    layer, x = context.convolutions[node].layer, get_arguments(node).input
    entries = [*(before.entries if before else ()), (_DEPTHWISE, NodeMatch(node, (x,)))]
    entries += (entry for entry in (after.entries if after else ()) if entry[0] is not BIAS)
    pattern = FusionPattern(0, _DEPTHWISE, partial(_lower_match, [before, after], layer))
    match = PatternMatch(pattern, entries, context)
    is_valid = (before or after) and get_example_value(x).dtype == layer.dtype
    return match if is_valid and get_motion_rejection_reason(match) is None else None


def _fits_kernel(layer: Convolution) -> bool:
    is_2d = math.prod(layer.kernel_size) > 3  # a line of taps has a faster kernel without norms
    return is_2d and max(layer.kernel_size) <= 3 and layer.in_channels % 4 == 0


def merge_depthwise_norms(context: PassContext) -> None:
    """A norm between two depthwise layers goes to the first, which applies it only once."""
    for node, (layer, implementation, _) in [*context.convolutions.items()]:
        if implementation is not Kernel.DEPTHWISE or layer.grad_enabled or not _fits_kernel(layer):
            continue

        def find_norm(end: str, value: fx.Node, layer: Convolution = layer) -> PatternMatch | None:
            matches = (each for each in context.matches if getattr(each, end) is value)
            unmerged = (each for each in matches if _DEPTHWISE not in each)
            return next((each for each in unmerged if _can_apply_norm(each, layer)), None)

        before = find_norm("output_node", get_arguments(node).input)
        after = find_norm("input_node", node)
        # Another match that takes this layer's bias needs the layer's node.
        if after is None and any(node in each.nodes for each in context.matches):
            continue
        for sides in (before, after), (None, after), (before, None):
            loses_bias_node = after and not sides[1] and BIAS in after
            if not loses_bias_node and (match := _merge_matches(context, node, *sides)):
                others = (each for each in context.matches if all(each is not x for x in sides))
                context.matches = [*others, match]
                del context.convolutions[node]
                break
