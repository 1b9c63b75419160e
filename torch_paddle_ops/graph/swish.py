"""Replaces `x * sigmoid(x)` after a norm or a sum by `silu(x)`, which the norm kernels apply."""

from torch import fx
from torch.nn import functional

from .layout.memory_formats import has_size_one_dim
from .node_patterns import SUM
from .nodes import get_example_value, has_same_strides
from .norm_formulas import is_call, iterate_operand_orders
from .op_table import Trait, has_trait
from .types import PassContext


def _is_swish(sigmoid: fx.Node) -> bool:
    """Its only user is the next node, so no mutation or mode switch lies between the two."""
    product = sigmoid.next
    if not is_call(sigmoid, "sigmoid") or sigmoid.kwargs or [*sigmoid.users] != [product]:
        return False
    (x,) = sigmoid.all_input_nodes
    return (
        (x, sigmoid) in iterate_operand_orders(product, "mul")
        and (has_trait(x, Trait.NORM) or x.target in SUM.targets)
        and get_example_value(x).is_floating_point()
        and has_same_strides(x, product)
        and not has_size_one_dim(get_example_value(x))
    )


def replace_swishes(context: PassContext) -> None:
    for node in filter(_is_swish, context.graph.nodes):
        product = node.next
        # The report counts this node as the activation, so it is the one that stays.
        node.op, node.target = "call_function", functional.silu
        node.meta["example_value"] = get_example_value(product)
        context.aliases.add_copy(node, product)
        product.replace_all_uses_with(node)
        context.graph.erase_node(product)
