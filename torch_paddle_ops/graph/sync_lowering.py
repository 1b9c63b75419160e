"""Plans and lowers a norm match whose statistics are synchronized across ranks."""

from functools import partial
from typing import Any

from torch import fx

from ..ops.norm import synchronized
from ..ops.norm.config import NormInputs, NormPlan, RunningStats
from .lowering import call_python
from .op_table import Trait, get_arguments, has_trait
from .sync_batch_norm import PROCESS_GROUPS
from .types import PatternMatch


def find_sync_norm(match: PatternMatch) -> fx.Node | None:
    return next((node for node in match.nodes if has_trait(node, Trait.COLLECTIVE)), None)


def _synchronize_statistics(plan: NormPlan, group_key: int, *arguments: Any) -> Any:
    return synchronized.synchronize_statistics(plan, PROCESS_GROUPS[group_key], *arguments)


def lower_sync_norm(
    norm: fx.Node, plan: NormPlan, stats: RunningStats, inputs: NormInputs
) -> fx.Node:
    """The collectives stay at the position of `norm`, which decides their order in backward too."""
    arguments = get_arguments(norm)
    operands = arguments.input, inputs.input_bias, arguments.weight, arguments.bias
    function = partial(_synchronize_statistics, plan, arguments.group_key)
    with norm.graph.inserting_before(norm):
        statistics = call_python(norm.graph, function, tuple(stats), *operands)
    return call_python(norm.graph, synchronized.normalize, statistics, *inputs)
