"""Runs each region in the format that the cost model chooses, by copying at its boundary."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, fx, is_grad_enabled

from ..._compat.core import get_direct_apply, is_legacy_batched, prefers_channels_last
from ...ops.convolution.folding import Folding
from ...ops.fast_path import can_use_kernel
from ...ops.reformat import convert_to_format, copy_to_format
from ...ops.registry import define_composite_op
from ..lowering import call_python
from ..nodes import get_data_users, get_example_value
from ..op_table import get_arguments
from ..types import NodeMatch, PassContext, PatternMatch
from . import cost_model
from .channels_last_forms import has_channels_last_form, use_channels_last_form
from .memory_formats import (
    get_exact_format,
    get_memory_format,
    has_size_one_dim,
    is_spatial_convolution,
)
from .regions import Regions, get_format_operands
from .stride_inference import get_eager_format
from .stride_observability import FLEXIBLE_LAYOUT

Format = torch.memory_format
CHOSEN_FORMAT = "chosen_format"  # key of its name, in the `meta` of a region's first node


class Reformat(torch.autograd.Function):
    """`Tensor.to`, whose own backward would leave the gradient in the format that it arrives in."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dtype: torch.dtype, forward: Format, backward: Format) -> Any:
        ctx.inverse = x.dtype, backward, forward
        ctx.set_materialize_grads(False)
        return copy_to_format(x, dtype, forward)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        dtype, backward_format, _ = ctx.inverse
        if grad is None or not can_use_kernel(grad) or is_legacy_batched(grad):
            return grad, None, None, None  # which autograd casts
        if is_grad_enabled():
            return _reformat(grad, *ctx.inverse), None, None, None
        return convert_to_format(grad, dtype, backward_format), None, None, None


class CompiledReformat(Reformat):
    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        dtype, backward_format, _ = ctx.inverse
        grad = grad if grad is None else convert_to_format(grad, dtype, backward_format)
        return grad, None, None, None


_reformat = get_direct_apply(Reformat)
compiled_reformat = define_composite_op(
    "compiled_reformat(Tensor x, ScalarType dtype, MemoryFormat forward_format, "
    "MemoryFormat backward_format) -> Tensor"
)(CompiledReformat.apply)


def _get_gradient_format(user: fx.Node) -> Format:
    """PyTorch gives the gradients of an operation's operands the format of its output."""
    out = get_example_value(user)
    tensors = map(get_example_value, get_format_operands(user)) if has_size_one_dim(out) else [out]
    name = "channels_last" if any(map(prefers_channels_last, tensors)) else "contiguous"
    return get_memory_format(name, out.dim())


class LayoutConverter:
    def __init__(self, context: PassContext) -> None:
        self.context, self.graph, self.regions = context, context.graph, Regions(context)
        self.region_outputs: list[tuple[fx.Node, Format, list[fx.Node]]] = []
        self.region_inputs: dict[tuple[Any, ...], list[fx.Node]] = defaultdict(list)
        # For each user, the copy that replaced each operand.
        self.replacements: dict[fx.Node, dict[fx.Node, fx.Node]] = defaultdict(dict)

    def has_eager_format(self, nodes: list[fx.Node], expected: Format) -> bool:
        """Whether the eager model runs the region in this format, as far as that matters."""
        unambiguous = (node for node in nodes if not has_size_one_dim(get_example_value(node)))
        return all(get_eager_format(node) is expected for node in unambiguous) and all(
            _get_gradient_format(user) is expected for _, user in self.regions.get_inputs(nodes)
        )

    def get_implementation(self, node: fx.Node) -> Any:
        choice = self.context.convolutions.get(node)
        return choice and choice.implementation

    def plan_copies(self, nodes: list[fx.Node], chosen: Format) -> None:
        regions, inputs = self.regions, [*self.regions.get_inputs(nodes)]
        keeps_strides = self.has_eager_format(nodes, chosen) and all(
            get_eager_format(node) is chosen for node in filter(self.get_implementation, nodes)
        )
        if keeps_strides:
            inputs = [(value, user) for value, user in inputs if self._is_banded(user, value)]
        for node in () if keeps_strides else nodes:
            node.meta[FLEXIBLE_LAYOUT] = True
            if users := regions.get_external_users(node):
                users = users if regions.is_internal(node) else get_data_users(node)
                self.region_outputs.append((node, chosen, users))
        for value, user in inputs:
            backward_format, mode = _get_gradient_format(user), self.context.modes[user]
            is_banded = self._is_banded(user, value)
            if get_eager_format(value) is chosen is backward_format and not is_banded:
                continue
            is_cast = is_spatial_convolution(user) and not is_banded
            dtype = get_example_value(user if is_cast else value).dtype
            key = self._get_sharing_key(value, user, dtype) if mode.grad_enabled else None
            self.region_inputs[value, dtype, chosen, backward_format, mode, key].append(user)

    def _is_banded(self, user: fx.Node, value: fx.Node) -> bool:
        """Whether it is a weight that a folding rearranges, and with it the gradient."""
        folding = self.get_implementation(user)
        is_weight = isinstance(folding, Folding) and value is get_arguments(user).weight
        return is_weight and folding != Folding()

    def _get_sharing_key(self, value: fx.Node, user: fx.Node, dtype: torch.dtype) -> object:
        """Is equal for the users whose gradients may be summed before they are copied back."""
        is_parameter = value.op == "placeholder" and user.args[1:2] == (value,)
        is_cached = is_parameter and torch.is_autocast_cache_enabled()
        if dtype != get_example_value(value).dtype and not is_cached:
            return user  # the sum would be in half precision
        # The gradient that arrives first sets the format of the sum.
        return sum(other < user and other not in self.regions.nodes for other in value.users)

    def _insert_copy(self, x: fx.Node, dtype: Any, forward: Any, backward: Any) -> fx.Node:
        if self.context.for_compiler:
            arguments = x, dtype, forward, backward or forward
            return self.graph.call_function(compiled_reformat, arguments)
        if backward is None:
            return call_python(self.graph, copy_to_format, x, dtype, forward)
        return call_python(self.graph, _reformat, x, dtype, forward, backward)

    def _replace_operand(self, users: list[fx.Node], value: fx.Node, copy: fx.Node) -> None:
        """The copy keeps the eager value's metadata, on which the matches are based."""
        copy.meta["example_value"] = get_example_value(value)
        self.context.aliases.add_copy(copy, value)
        for user in users:
            user.replace_input_with(self.replacements[user].get(value, value), copy)
            self.replacements[user][value] = copy

    def insert_copies(self) -> None:
        for value, chosen, users in self.region_outputs:
            eager: Any = get_exact_format(x := get_example_value(value))
            with self.graph.inserting_after(value):
                if eager is chosen and x.dim() > 3:
                    # This copies only after an operation that kept no format.
                    copy = self.graph.call_method("to", (value,), {"memory_format": eager})
                else:
                    backward = chosen if self.context.modes[value].grad_enabled else None
                    copy = self._insert_copy(value, x.dtype, eager, backward)
            self._replace_operand(users, value, copy)
        for (value, dtype, chosen, backward, mode, _), users in self.region_inputs.items():
            x = self.replacements[first := min(users)].get(value, value)
            with self.graph.inserting_before(first):
                copy = self._insert_copy(x, dtype, chosen, backward if mode.grad_enabled else None)
            self._replace_operand(users, value, copy)

    def update_match(self, match: PatternMatch) -> None:
        def update_entry(entry: NodeMatch) -> Any:
            return fx.map_arg(entry, lambda node: self.replacements[entry.node].get(node, node))

        match.entries = [(pattern, update_entry(entry)) for pattern, entry in match.entries]


def convert_layouts(context: PassContext) -> None:
    """Leaves in `context.convolutions` only those of channels-last regions."""
    converter, choices, resetting_nodes = LayoutConverter(context), {}, list[fx.Node]()
    for nodes in converter.regions:
        rank, layers = get_example_value(nodes[0]).dim(), [*filter(is_spatial_convolution, nodes)]
        is_converted = converter.has_eager_format(nodes, get_memory_format("channels_last", rank))
        name = cost_model.choose_format(converter.regions.describe_region(nodes, is_converted))
        for node in layers:
            if name == "channels_last":
                choices[node] = context.convolutions[node]
            else:
                del context.convolutions[node]
        if name == "channels_last":
            resetting_nodes += filter(has_channels_last_form, nodes)
        if name:
            nodes[0].meta[CHOSEN_FORMAT] = name
            converter.plan_copies(nodes, get_memory_format(name, rank))
    context.convolutions = choices
    converter.insert_copies()
    for node in resetting_nodes:
        use_channels_last_form(node)
    for match in context.matches:
        converter.update_match(match)
