"""Which tensors the eager model saves for backward, and so which ones other code may mutate."""

from typing import Any

from torch import Tensor, fx, nn

from .._compat.dynamo import MODE_SWITCHES
from .layout.norm_probe import get_norm_probe
from .lowering import call_python, clone_if_mutated
from .nodes import get_data_users, get_example_value, get_nodes_between, get_op_name
from .op_table import Trait, get_arguments, has_trait, is_input_of
from .types import PatternMatch


def _requires_grad(value: object) -> bool:
    return isinstance(tensor := get_example_value(value), Tensor) and tensor.requires_grad


def _saves_input(user: fx.Node, value: fx.Node) -> bool:
    """Whether PyTorch is known to save this input itself, and not a copy or nothing."""
    if not is_input_of(value, user, Trait.CONVOLUTION | Trait.LINEAR | Trait.PRELU | Trait.NORM):
        return False
    x = get_example_value(value)
    # The output alone does not tell, since a later mutation may be what requires its gradient.
    is_recorded = _requires_grad(user) and any(map(_requires_grad, user.all_input_nodes))
    if not is_recorded or get_example_value(user).dtype != x.dtype:
        return False
    if has_trait(user, Trait.LINEAR):
        return _requires_grad(get_arguments(user).weight) and (x.dim() == 2 or x.is_contiguous())
    if has_trait(user, Trait.CONVOLUTION):
        return get_arguments(user).padding != "same"
    return probe.saves_input if (probe := get_norm_probe(user)) else has_trait(user, Trait.PRELU)


def is_saved_by_eager_backward(value: fx.Node) -> bool:
    is_relu = has_trait(value, Trait.POINTWISE) and get_op_name(value) in ("relu", "relu_")
    saves_output = is_relu and _requires_grad(value)
    return saves_output or any(_saves_input(user, value) for user in value.users)


def _clone_unless_leaf(x: Tensor) -> Tensor:
    """Autograd protects a leaf, though not from an optimizer. No guard checks is_leaf."""
    is_protected = x.is_leaf and x.requires_grad and not isinstance(x, nn.Parameter)
    return x if is_protected else x.clone()


def clone_if_exposed(match: PatternMatch, value: Any) -> Any:
    """Like clone_if_mutated, but also for mutations by the caller between forward and backward."""
    context, copy = match.context, clone_if_mutated(match, value)
    if value is None or copy is not value or not match.grad_enabled or context.for_compiler:
        return copy
    is_exposed = context.aliases.escapes_graph(value) and not is_saved_by_eager_backward(value)
    if is_exposed and _requires_grad(match.output_node):
        return call_python(context.graph, _clone_unless_leaf, value)
    return value


def can_reuse_buffer(value: fx.Node) -> bool:
    """Whether its only user may mutate it, or omit a mutation of it."""
    users = get_data_users(value)
    if not has_trait(value, Trait.UNSAVED_OUTPUT) or len(users) != 1:
        return False
    # A mutation under no_grad leaves the value its history, which a new output does not have.
    return not any(node.target in MODE_SWITCHES for node in get_nodes_between(value, users[0]))
