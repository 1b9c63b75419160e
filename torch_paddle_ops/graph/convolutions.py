"""Chooses each convolution's channels-last implementation, and lowers those that a region uses."""

from typing import Any

from torch import fx

from .._compat import dynamo
from ..ops.convolution import depthwise, direct, folding
from ..ops.fast_path import has_kernels
from ..ops.operands import HALF_DTYPES, get_autocast_dtype
from .layer_kinds import RUNS_ON_CUDNN
from .layout import convolution_costs, cost_model
from .layout.implementations import Kernel
from .layout.layers import describe_convolution
from .layout.memory_formats import is_spatial_convolution
from .lowering import call_python
from .nodes import get_example_value, get_tensors
from .op_table import get_arguments
from .types import PassContext


def _has_valid_dtypes(node: fx.Node, enters_autocast: bool) -> bool:
    """PyTorch's call must raise for a mix without autocast, which older fake kernels accept."""
    out = get_example_value(node)
    is_cast = out.dtype in HALF_DTYPES and (enters_autocast or get_autocast_dtype(out) is not None)
    operands = (x for operand in node.all_input_nodes for x in get_tensors(operand))
    return is_cast or all(x.dtype == out.dtype for x in operands)


def choose_convolutions(context: PassContext) -> None:
    enters_autocast = any(node.target is dynamo.enter_autocast for node in context.graph.nodes)
    for node in filter(is_spatial_convolution, context.graph.nodes):
        if not _has_valid_dtypes(node, enters_autocast):
            continue
        out, grad_enabled = get_example_value(node), context.modes[node].grad_enabled
        layer = describe_convolution(node.target, node.args, node.kwargs, out, grad_enabled)
        # The kernels that serve only inference have no operator for a compiler.
        layer = layer._replace(grad_enabled=grad_enabled or context.for_compiler)
        choice = convolution_costs.choose_implementation(layer, not context.expects_replay)
        if has_kernels(out) and cost_model.supports_channels_last(out.device, choice):
            context.convolutions[node] = choice


def _insert_call(context: PassContext, node: fx.Node) -> fx.Node:
    graph, arguments, choice = context.graph, get_arguments(node), context.convolutions[node]
    layer, implementation = choice.layer, choice.implementation
    options: Any = layer.options
    # Inside a region, only autocast may have left the input in another dtype.
    x = graph.call_method("to", (arguments.input, layer.dtype))
    operands = x, arguments.weight, arguments.bias, *options
    module: Any = depthwise if implementation is Kernel.DEPTHWISE else direct
    if isinstance(implementation, folding.Folding):
        module, operands = folding, (*operands, layer.groups, *implementation)
    if context.for_compiler:
        return graph.call_function(module.compiled_convolve, operands)
    return call_python(graph, module.convolve, *operands)


def lower_convolutions(context: PassContext) -> None:
    """Runs after the matches are lowered, since those may take a layer's bias."""
    for node, choice in context.convolutions.items():
        if choice.implementation is not None:
            with context.graph.inserting_before(node):
                call = _insert_call(context, node)
            call.meta.update(node.meta)
            node.meta[RUNS_ON_CUDNN] = not isinstance(choice.implementation, Kernel)
            node.replace_all_uses_with(call)
            context.graph.erase_node(node)
