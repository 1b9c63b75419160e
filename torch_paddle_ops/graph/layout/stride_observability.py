"""Finds the values whose strides have no effect that other code could observe."""

from torch import fx

from ..._compat.core import prefers_channels_last
from ...ops.operands import HALF_DTYPES
from ..nodes import get_data_users, get_example_value, get_op_name
from ..op_table import Trait, accepts_any_format, get_arguments, has_trait, is_input_of
from ..types import PassContext
from .memory_formats import ignores_format

FLEXIBLE_LAYOUT, LAYOUT_DEPENDENT = "flexible_layout", "layout_dependent"  # keys in a node's `meta`


def has_flexible_layout(value: fx.Node) -> bool:
    return value.meta.get(FLEXIBLE_LAYOUT, False)


def _is_max_pool2d(node: fx.Node) -> bool:
    return has_trait(node, Trait.ANY_FORMAT) and get_op_name(node).startswith("max_pool2d")


def mark_layout_dependent_pools(context: PassContext) -> None:
    """Marks the 2-D max pools whose gradient may depend on the memory format.

    For a window of only -inf, CUDA's contiguous kernel records the window's first index, and its
    channels-last kernel index 0. The 3-D kernel records the first index in both formats.
    """

    def may_hold_negative_infinity(value: fx.Node) -> bool:
        if context.aliases.is_mutated_after(value, value):
            return True
        if _is_max_pool2d(value):
            return may_hold_negative_infinity(get_arguments(value).input)
        return not has_trait(value, Trait.BOUNDED_BELOW)

    for node in filter(_is_max_pool2d, context.graph.nodes):
        if context.modes[node].grad_enabled:
            node.meta[LAYOUT_DEPENDENT] = may_hold_negative_infinity(get_arguments(node).input)


def _reads_without_copy(user: fx.Node, value: fx.Node) -> bool:
    if is_input_of(value, user, Trait.CONVOLUTION):
        return prefers_channels_last(get_example_value(get_arguments(user).weight))
    return has_trait(user, Trait.REDUCTION) and ignores_format(user, value)


def _reads_contiguous_copy(user: fx.Node, value: fx.Node) -> bool:
    x = get_example_value(value)
    if is_input_of(value, user, Trait.LINEAR):
        # For a non-contiguous input it rounds before it adds its bias.
        return get_example_value(user).dtype not in HALF_DTYPES or not x.is_contiguous()
    if is_input_of(value, user, Trait.CONVOLUTION):
        return x.dim() == 3 == get_example_value(get_arguments(user).weight).dim()
    return is_input_of(value, user, Trait.CONTIGUOUS_OUTPUT)


def mark_flexible_layouts(context: PassContext, is_matched: bool = False) -> None:
    """Marks each value that only reaches users whose output strides do not depend on it.

    Once `is_matched`, a user that would copy the value no longer counts, and the kernels do.
    """
    kernel_nodes = {node for match in context.matches for node in match.nodes}

    def hides_strides(user: fx.Node, value: fx.Node) -> bool:
        if _reads_without_copy(user, value):
            return True
        if not is_matched and _reads_contiguous_copy(user, value):
            return True
        is_sensitive = has_trait(user, Trait.CONVOLUTION) or user.meta.get(LAYOUT_DEPENDENT)
        if is_sensitive or not has_flexible_layout(user):
            return False
        return (
            user in kernel_nodes or has_trait(user, Trait.PERMUTATION) or accepts_any_format(user)
        )

    for node in reversed(context.graph.nodes):
        if hasattr(get_example_value(node), "stride"):
            users = get_data_users(node)
            node.meta[FLEXIBLE_LAYOUT] = all(hides_strides(user, node) for user in users)
