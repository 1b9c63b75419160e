"""bias → PReLU, on the PReLU kernels."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from ..._compat.core import is_view
from ...ops import prelu, prelu_inplace
from ...ops.compiled import compiled_prelu
from ..heuristics import can_beat_inductor
from ..lowering import call_python, clone_if_mutated
from ..node_patterns import BIAS, PRELU, extract_bias
from ..nodes import get_example_value
from ..op_table import Trait, has_trait
from ..saved_tensors import can_reuse_buffer
from ..types import FusionPattern, PatternMatch


def _get_rejection_reason(match: PatternMatch) -> str | None:
    plan = match[PRELU].attributes.plan
    if BIAS in match:
        if get_example_value(match.input_node).dtype != get_example_value(match.output_node).dtype:
            return "autocast rounds its input"
        if plan.mode == "channel" and plan.bias_axis != match[BIAS].attributes.axis:
            return "its slopes and the bias lie along different axes"
    return None


def _get_inplace_rejection_reason(match: PatternMatch) -> str | None:
    last, aliases = match.output_node, match.context.aliases
    x, out = get_example_value(match.input_node), get_example_value(last)
    # With its bias, a linear layer may return a view, which is slow to mutate.
    is_slow = is_view(x) and BIAS not in match
    if not can_reuse_buffer(match.input_node) or x.dtype != out.dtype or is_slow:
        return "its input may be needed again"
    if match.grad_enabled:
        if out.dtype == torch.float16:
            return "float16 has too little range to recover its input"
        if aliases.is_mutated_after(last, last):
            return "its output is mutated later"
        if aliases.escapes_graph(last):
            return "its output goes to code that may mutate it"
    return None


def _is_profitable(match: PatternMatch) -> bool:
    x, (alpha, plan) = match.input_node, match[PRELU].attributes
    return not match.context.for_compiler or (
        get_example_value(alpha).requires_grad
        and plan.mode != "element"
        # Inductor stores these in memory anyway.
        and (x.op == "placeholder" or has_trait(x, Trait.CONVOLUTION | Trait.LINEAR))
        and can_beat_inductor(match, (x, alpha))
    )


def _mutate_no_grad(x: Tensor, *operands: Any) -> Tensor:
    prelu.inplace_kernel(x, *operands, False)
    return x


def _lower_match(with_grad: Any, no_grad: Any, match: PatternMatch) -> fx.Node:
    graph, x, (alpha, plan) = match.context.graph, match.input_node, match[PRELU].attributes
    if get_example_value(x).dtype != (dtype := get_example_value(match.output_node).dtype):
        x = graph.call_method("to", (x, dtype))
    bias_axis = match[BIAS].attributes.axis if BIAS in match else 0
    arguments = x, clone_if_mutated(match, alpha), plan.axis, extract_bias(match), bias_axis
    if match.context.for_compiler:
        return graph.call_function(compiled_prelu, arguments)
    return call_python(graph, with_grad if match.grad_enabled else no_grad, *arguments)


_make_pattern = partial(
    FusionPattern, anchor=PRELU, before=(BIAS,), get_rejection_reason=_get_rejection_reason
)
PATTERNS = [
    _make_pattern(
        priority=40,
        lower=partial(_lower_match, prelu_inplace.apply_with_grad, _mutate_no_grad),
        get_inplace_rejection_reason=_get_inplace_rejection_reason,
    ),
    _make_pattern(
        priority=70,
        lower=partial(_lower_match, prelu.apply_with_grad, prelu.apply_no_grad),
        is_profitable=_is_profitable,
    ),
]
