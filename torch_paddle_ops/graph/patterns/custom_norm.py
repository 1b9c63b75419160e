"""bias → one of this package's norm operators, which a compiler would otherwise decompose."""

from torch import fx

from ...ops.fast_path import has_kernels
from ...ops.norm.operators import BINDERS, name_arguments
from ..node_patterns import BIAS
from ..nodes import get_example_value, has_same_strides
from ..types import FusionPattern, NodeMatch, NodePattern, PassContext, PatternMatch
from .norm import NON_CONSTANT, NormCall, is_call_profitable, lower_call


def _match_custom_norm(node: fx.Node, context: PassContext) -> NodeMatch | str:
    call = NormCall(*BINDERS[node.target](name_arguments)(*node.args, **node.kwargs))
    if any(isinstance(setting, fx.Node) for setting in (call.stats.momentum, *call.config)):
        return NON_CONSTANT
    x = call.inputs.x
    is_supported = has_kernels(get_example_value(x)) and not call.make_plan().needs_conversion
    if not (is_supported and has_same_strides(x, node)):
        return "the kernels do not take its tensors as they are"
    return NodeMatch(node, (x,), call)


CUSTOM_NORM = NodePattern(BINDERS, _match_custom_norm)


def _get_rejection_reason(match: PatternMatch) -> str | None:
    has_input_bias = match[CUSTOM_NORM].attributes.inputs.input_bias is not None
    if BIAS in match and (match[BIAS].attributes.axis != 1 or has_input_bias):
        return "the bias before it cannot be its input_bias"
    return None


PATTERNS = [
    FusionPattern(
        priority=0,
        anchor=CUSTOM_NORM,
        before=(BIAS,),
        lower=lambda match: lower_call(match, match[CUSTOM_NORM].attributes),
        get_rejection_reason=_get_rejection_reason,
        is_profitable=lambda match: is_call_profitable(match, match[CUSTOM_NORM].attributes),
        is_enabled=lambda context, mode: context.for_compiler,
    )
]
