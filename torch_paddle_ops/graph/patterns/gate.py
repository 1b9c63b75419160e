"""Squeeze-and-excitation: a global mean of x, and x * gate → sum."""

import operator

import torch
from torch import Tensor, fx

from ...ops.fast_path import has_kernels
from ...ops.gate import apply_gate, apply_mean
from ...ops.operands import is_same_shape
from ..grad_accumulation import can_alias_for_later_user, unpack_input_alias
from ..heuristics import count_elements
from ..layout import memory_formats as formats
from ..layout.stride_inference import has_known_strides
from ..layout.stride_observability import has_flexible_layout
from ..lowering import call_python
from ..node_patterns import NO_KERNEL, SUM
from ..nodes import get_example_value, get_op_name, get_sizes, has_same_strides
from ..op_table import Trait, get_arguments, get_targets, has_trait
from ..types import FusionPattern, NodeMatch, NodePattern, PassContext, PatternMatch

# Of x, by device, with and without replay. The CPU's gain is not measured.
MIN_ELEMENT_COUNTS = {"cuda": (2**20, 2**23)}


def _get_input_rejection_reason(x: object, node: fx.Node) -> str | None:
    if not isinstance(x, Tensor) or x.dim() not in (3, 4, 5) or not has_kernels(x):
        return NO_KERNEL
    if x.dtype != get_example_value(node).dtype:
        return "its output has another dtype than its input"
    if any(size == 1 for size in x.shape[1:]) or not formats.is_dense_in_either_format(x):
        return "its input has a dimension of size 1, or is not dense"
    return None


def _match_gate(node: fx.Node, context: PassContext) -> NodeMatch | str:
    """The attribute is the gate."""
    arguments, out = get_arguments(node), get_example_value(node)
    for operands in (arguments.input, arguments.other), (arguments.other, arguments.input):
        x, gate = map(get_example_value, operands)
        if isinstance(gate, Tensor) and not _get_input_rejection_reason(x, node):
            is_pooled = is_same_shape(gate.shape, (*x.shape[:2], *[1] * (x.dim() - 2)))
            if is_pooled and (gate.dtype, gate.device) == (out.dtype, x.device):
                return NodeMatch(node, operands[:1], operands[1])
    return "it is no product with a value for each sample and channel"


GATE = NodePattern([operator.mul, torch.mul, "mul"], _match_gate)


def _get_residual(match: PatternMatch) -> fx.Node | None:
    terms = match[SUM].attributes if SUM in match else ()
    return next((term for term in terms if term is not match[GATE].node), None)


def _get_gate_rejection_reason(match: PatternMatch) -> str | None:
    x, last, residual = match.input_node, match.output_node, _get_residual(match)
    if residual is not None and get_example_value(residual).dtype != get_example_value(x).dtype:
        return "the terms of its sum differ in dtype"
    if has_flexible_layout(last):
        return None
    follows_x = SUM not in match or match[SUM].attributes[0] is not residual
    if has_same_strides(x, last) and (
        follows_x or (has_known_strides(last) and has_known_strides(x))
    ):
        return None
    return "PyTorch would give its output another dimension order than its input"


def _lower_gate(match: PatternMatch) -> fx.Node:
    operands = match.input_node, match[GATE].attributes, _get_residual(match)
    return call_python(match.context.graph, apply_gate, *operands)


def _match_mean(node: fx.Node, context: PassContext) -> NodeMatch | str:
    arguments = get_arguments(node)
    if reason := _get_input_rejection_reason(x := get_example_value(arguments.input), node):
        return reason
    if get_op_name(node) == "mean":
        axes = get_sizes(arguments.dim)
        is_constant = all(isinstance(axis, int) for axis in axes) and "axis" not in node.kwargs
        is_global = is_constant and sorted(axis % x.dim() for axis in axes) == [*range(2, x.dim())]
    else:
        is_global = x.dim() == 4 and has_trait(node, Trait.ANY_FORMAT)
    return NodeMatch(node, (arguments.input,)) if is_global else "it is no global mean"


MEAN = NodePattern(get_targets("mean adaptive_avg_pool2d"), _match_mean)


def _lower_mean(match: PatternMatch) -> fx.Node:
    node, x = match.output_node, match.input_node
    keepdim = get_example_value(node).dim() > 2
    call = call_python(match.context.graph, apply_mean, x, keepdim, get_op_name(node) != "mean")
    return unpack_input_alias(call, match)


def _is_large(match: PatternMatch) -> bool:
    x = get_example_value(match.input_node)
    counts = MIN_ELEMENT_COUNTS.get(x.device.type)
    return (
        counts is not None and count_elements(x.shape) >= counts[not match.context.expects_replay]
    )


def _is_enabled(context: PassContext, mode: object) -> bool:
    return not context.for_compiler  # Inductor fuses these itself


PATTERNS = [
    FusionPattern(
        *(45, GATE, _lower_gate),
        after=(SUM,),
        get_rejection_reason=_get_gate_rejection_reason,
        is_profitable=_is_large,
        is_enabled=_is_enabled,
    ),
    FusionPattern(
        *(90, MEAN, _lower_mean),
        is_profitable=lambda match: (
            _is_large(match) and (not match.grad_enabled or can_alias_for_later_user(match))
        ),
        is_enabled=_is_enabled,
    ),
]
