"""The list of passes that rewrite a graph."""

import logging

from torch import Tensor, fx

from .._compat import dynamo
from .alias_analysis import AliasAnalysis
from .convolutions import choose_convolutions, lower_convolutions
from .depthwise_norms import merge_depthwise_norms
from .grad_accumulation import assign_output_aliases
from .layout.channel_splits import merge_channel_splits, separate_channel_splits
from .layout.conversion import convert_layouts
from .layout.stride_correction import correct_norm_strides
from .layout.stride_observability import mark_flexible_layouts, mark_layout_dependent_pools
from .lowering import lower_matches
from .matcher import match_patterns
from .nodes import get_example_value, get_node_modes, get_op_name
from .norm_substitution import restore_norm_formulas, substitute_norm_formulas
from .normalize import normalize_graph
from .op_table import mutates_metadata
from .swish import replace_swishes
from .types import MatchResult, PassContext

logger = logging.getLogger(__name__)


def analyze_aliases(context: PassContext) -> None:
    context.aliases = AliasAnalysis(context.graph)


def remark_flexible_layouts(context: PassContext) -> None:
    mark_flexible_layouts(context, is_matched=True)


PASSES = [
    correct_norm_strides,
    analyze_aliases,  # needs the no-op dropouts: only they show that a fake output is their input
    normalize_graph,
    substitute_norm_formulas,
    replace_swishes,
    separate_channel_splits,
    mark_layout_dependent_pools,
    mark_flexible_layouts,
    match_patterns,
    remark_flexible_layouts,
    choose_convolutions,
    convert_layouts,
    merge_depthwise_norms,
    lower_matches,
    assign_output_aliases,
    lower_convolutions,
    merge_channel_splits,
    restore_norm_formulas,
]


def get_unsupported_reason(node: fx.Node) -> str | None:
    """A caller must not rewrite a graph whose node changes what the passes assume is constant."""
    if not node.op.startswith("call") or node.target in dynamo.MODE_SWITCHES:
        return None
    if mutates_metadata(node):
        return f"calls {get_op_name(node)}"
    has_data = node.all_input_nodes or isinstance(get_example_value(node), Tensor)
    if not has_data and node.target is not dynamo.log_api_usage:
        return f"changes the state of torch, with {get_op_name(node)}"
    return None


def run_passes(
    graph: fx.Graph, inplace: bool = False, for_compiler: bool = False, expects_replay: bool = False
) -> list[MatchResult]:
    context = PassContext(graph, get_node_modes(graph), inplace, for_compiler, expects_replay)
    for run_pass in PASSES:
        run_pass(context)
        logger.debug("after %s: %s", run_pass.__name__, graph)
    return context.results
