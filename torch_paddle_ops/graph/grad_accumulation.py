"""Moves autograd's gradient sum into a kernel, where a value has two users.

A residual block's call returns two aliases of its output, and each user takes one. Backward then
gets both gradients, and adds them in the pass that writes the residual's gradient. A global mean
likewise returns an alias of its input.
"""

import operator

from torch import fx

from ..ops.norm.config import NormConfig
from .nodes import get_aliased_operand, get_data_users, get_example_value
from .op_table import Trait, accepts_any_format, has_trait
from .types import PassContext, PatternMatch

_OUTPUT_ALIAS = "output_alias"  # key in the `meta` of the first output
_INPUT_ALIAS = "input_alias"  # likewise


def _only_reads(user: fx.Node, value: fx.Node) -> bool:
    is_layer = has_trait(user, Trait.CONVOLUTION | Trait.LINEAR | Trait.NORM)
    return (is_layer or accepts_any_format(user)) and get_aliased_operand(user) is not value


def should_return_alias(match: PatternMatch, residual: fx.Node | None, config: NormConfig) -> bool:
    """Each alias has its own history, so no code may mutate the output or request its gradient."""
    last, aliases = match.output_node, match.context.aliases
    dtype = get_example_value(last).dtype
    return (
        match.grad_enabled
        and (config.saves_input or config.kind != "none")
        and not config.contiguous
        and config.dtype in (None, dtype)
        and residual is not None
        and get_example_value(residual).requires_grad
        and get_example_value(residual).dtype == dtype
        and len(match.users) > 1
        and all(_only_reads(user, last) for user in match.users)
        and not aliases.is_mutated_after(last, last)
        and not aliases.escapes_graph(last)
    )


def unpack_output_aliases(call: fx.Node) -> fx.Node:
    first, second = (call.graph.call_function(operator.getitem, (call, i)) for i in range(2))
    first.meta[_OUTPUT_ALIAS] = second
    return first


def can_alias_for_later_user(match: PatternMatch) -> bool:
    """Whether the input's last user may take an alias of it, which has its own history."""
    x, context = match.input_node, match.context
    user = max(get_data_users(x))
    return (
        user > match.output_node
        and context.modes[user] == context.modes[match.output_node]
        and _only_reads(user, x)
        and not context.aliases.is_mutated_after(x, match.output_node)
    )


def unpack_input_alias(call: fx.Node, match: PatternMatch) -> fx.Node:
    out, alias = (call.graph.call_function(operator.getitem, (call, i)) for i in range(2))
    if match.grad_enabled:
        out.meta[_INPUT_ALIAS] = call, alias
    return out


def assign_output_aliases(context: PassContext) -> None:
    """Gives each second alias to the last user, once all users are lowered."""
    for node in context.graph.nodes:
        if pair := node.meta.pop(_INPUT_ALIAS, None):
            call, input_alias = pair
            input_alias.meta["example_value"] = get_example_value(x := call.args[0])
            # A layout copy or an output alias may have given the later user another node.
            if (user := max(get_data_users(x))) > input_alias:
                user.replace_input_with(x, input_alias)
        if alias := node.meta.pop(_OUTPUT_ALIAS, None):
            alias.meta.update(node.meta)
            max(get_data_users(node)).replace_input_with(node, alias)
