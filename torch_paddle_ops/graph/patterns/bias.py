"""bias → sum → activation, where PyTorch adds a convolution's bias in a separate pass.

It runs on the norm kernels. Its backward saves no more tensors than PyTorch's does.
"""

from torch import fx

from ..._compat.core import guard_or_false
from ...ops.fast_path import has_kernels
from ...ops.norm.activations import ActivationKind
from .. import node_patterns
from ..layout.memory_formats import AMBIGUOUS_FORMAT, has_size_one_dim
from ..node_patterns import ACTIVATION, BIAS, NO_KERNEL, SUM
from ..nodes import get_example_value, get_op_name
from ..op_table import Trait, has_trait
from ..types import FusionPattern, PatternMatch
from . import norm

MIN_ELEMENT_COUNT = 2**21  # with fewer, the Python call may cost more than the passes that it saves


def _has_mask_in_output(match: PatternMatch) -> bool:
    """Whether the output has the activation's mask, and PyTorch saves that output too."""
    if ACTIVATION not in match:
        return True
    node, _, (kind, slope), _ = match[ACTIVATION]
    is_inplace_leaky = kind is ActivationKind.PRELU and has_trait(node, Trait.INPLACE)
    return kind is ActivationKind.RELU or (is_inplace_leaky and slope > 0)


def _saves_more_than_eager(match: PatternMatch) -> bool:
    if not match.grad_enabled or _has_mask_in_output(match):
        return False
    node, _, (kind, _), _ = match[ACTIVATION]
    may_save_output = kind in (ActivationKind.PRELU, ActivationKind.ELU)
    return SUM in match or (may_save_output and has_trait(node, Trait.INPLACE))


def _get_rejection_reason(match: PatternMatch) -> str | None:
    if not node_patterns.adds_bias_after_rounding(match.input_node, match.context):
        return "the layer adds its bias as it writes its output"
    if not has_kernels(x := get_example_value(match.input_node)):
        return NO_KERNEL
    if has_size_one_dim(x):
        return AMBIGUOUS_FORMAT
    if _saves_more_than_eager(match):
        return f"the kernel would save more for backward than {get_op_name(match.output_node)} does"
    return norm.get_rejection_reason(match)


def _is_profitable(match: PatternMatch) -> bool:
    # A replayed call has no host time, and PyTorch's sum for the bias gradient is slow.
    divisor = 16 if match.context.expects_replay and match.grad_enabled else 1
    count = get_example_value(match.input_node).numel()
    return guard_or_false(count >= MIN_ELEMENT_COUNT // divisor)


def _lower_match(match: PatternMatch) -> fx.Node:
    return norm.lower_call(match, norm.make_final_call(match, not _has_mask_in_output(match)))


PATTERNS = [
    FusionPattern(
        priority=80,
        anchor=BIAS,
        after=(SUM, ACTIVATION),
        lower=_lower_match,
        get_rejection_reason=_get_rejection_reason,
        is_profitable=_is_profitable,
        is_enabled=lambda context, mode: not context.for_compiler,
    )
]
