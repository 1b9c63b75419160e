"""The node patterns that several fusion patterns share."""

import operator
from typing import NamedTuple

import torch
from torch import Tensor, fx

from ..ops import prelu
from ..ops.fast_path import has_kernels
from ..ops.norm.activations import ACTIVATIONS, ActivationKind, identify_activation
from ..ops.operands import HALF_DTYPES, is_same_shape
from .layout.memory_formats import AMBIGUOUS_FORMAT, has_ambiguous_format
from .layout.stride_observability import has_flexible_layout
from .nodes import get_example_value, get_sizes, has_same_strides
from .op_table import (
    Trait,
    get_arguments,
    get_targets,
    get_targets_with_trait,
    has_trait,
    is_depthwise,
    replace_arguments,
)
from .types import NodeMatch, NodePattern, PassContext, PatternMatch

NO_KERNEL = "there is no kernel for its device and dtype"
NO_BIAS = "the layer before it has no bias"


class BiasAttributes(NamedTuple):
    bias: fx.Node
    axis: int


def adds_bias_after_rounding(node: fx.Node, context: PassContext) -> bool:
    """cuDNN's path does, and Inductor on a GPU. Other kernels add it to their float32 sums."""
    cudnn, out, arguments = torch.backends.cudnn, get_example_value(node), get_arguments(node)
    if not has_trait(node, Trait.CONVOLUTION) or out.is_cpu:
        return False
    if context.for_compiler:
        return True
    if torch.version.hip or not (out.is_cuda and cudnn.is_available() and cudnn.enabled):
        return False
    if out.dtype == torch.bfloat16 and torch.cuda.get_device_capability(out.device) < (8, 0):
        return False
    if has_trait(node, Trait.TRANSPOSED):
        return max(get_sizes(arguments.output_padding)) < min(get_sizes(arguments.stride))
    return not is_depthwise(node)


def _match_bias(node: fx.Node, context: PassContext) -> NodeMatch | str:
    arguments, out = get_arguments(node), get_example_value(node)
    bias, weight = get_example_value(arguments.bias), get_example_value(arguments.weight)
    if bias is None:
        return NO_BIAS
    is_convolution = has_trait(node, Trait.CONVOLUTION)
    is_batched = out.dim() == weight.dim() if is_convolution else out.dim() >= 2 == weight.dim()
    axis = 1 if is_convolution else out.dim() - 1
    if not is_batched or bias.dim() != 1 or bias.shape[0] != out.shape[axis]:
        return "the layer before it has no batch axis, or no bias for each channel"
    if out.dtype in HALF_DTYPES and not adds_bias_after_rounding(node, context):
        return "the layer before it adds its bias before it rounds to half precision"
    return NodeMatch(node, (), BiasAttributes(arguments.bias, axis))


BIAS = NodePattern(
    get_targets_with_trait(Trait.CONVOLUTION | Trait.LINEAR), _match_bias, is_retained=True
)


def extract_bias(match: PatternMatch) -> fx.Node | None:
    """Removes the bias from its layer, and returns the values that the layer would have read."""
    if BIAS not in match:
        return None
    layer, bias = match[BIAS].node, match[BIAS].attributes.bias
    layer.args, layer.kwargs = replace_arguments(layer, bias=None)
    if match.context.aliases.is_mutated_after(bias, layer):
        with layer.graph.inserting_before(layer):
            return layer.graph.call_method("clone", (bias,))
    return bias


class PreluAttributes(NamedTuple):
    alpha: fx.Node
    plan: prelu.PreluPlan


def _match_prelu(node: fx.Node, context: PassContext) -> NodeMatch | str:
    arguments, out = get_arguments(node), get_example_value(node)
    x, alpha, layout = arguments.input, get_example_value(arguments.weight), (None, "NCHW")
    if hasattr(arguments, "data_format"):  # paddle_ops.prelu
        if arguments.bias is not None:
            return "it has a bias argument"
        layout = arguments.mode, arguments.data_format
    elif not has_same_strides(x, node):
        return "its input is not dense, so PyTorch chooses other strides"
    elif not has_flexible_layout(node) and has_ambiguous_format(x):
        return AMBIGUOUS_FORMAT
    if not has_kernels(out) or alpha.device != out.device:
        return NO_KERNEL
    plan = prelu.make_launch_plan(out.shape, out.dtype, alpha.shape, alpha.dtype, *layout)
    if plan.needs_conversion:
        return "its slopes need converting on each call"
    return NodeMatch(node, (x,), PreluAttributes(arguments.weight, plan))


PRELU = NodePattern(get_targets_with_trait(Trait.PRELU), _match_prelu, is_reported=True)


class ActivationAttributes(NamedTuple):
    kind: ActivationKind
    negative_slope: float


_ACTIVATION_NAMES = {
    target: name
    for row in ACTIVATIONS.values()
    for name in row.layers
    for target in get_targets(name)
}


def _match_activation(node: fx.Node, context: PassContext) -> NodeMatch | str:
    arguments = get_arguments(node)
    if node.all_input_nodes != [arguments.input]:
        return "its settings are not constants"
    if (identified := identify_activation(_ACTIVATION_NAMES[node.target], arguments)) is None:
        return "the kernel has no activation with its settings"
    kind, slope = identified
    return NodeMatch(node, (arguments.input,), ActivationAttributes(ActivationKind(kind), slope))


ACTIVATION = NodePattern(_ACTIVATION_NAMES, _match_activation)
LEADING_ACTIVATION = NodePattern(get_targets("relu leaky_relu"), _match_activation)  # of a norm


def _match_sample_scale(node: fx.Node, context: PassContext) -> NodeMatch | str:
    """Drop-path's product. The attribute is its factor."""
    arguments, out = get_arguments(node), get_example_value(node)
    for operands in (arguments.input, arguments.other), (arguments.other, arguments.input):
        x, scale = map(get_example_value, operands)
        are_tensors = isinstance(x, Tensor) and isinstance(scale, Tensor) and x.dim() > 1
        if are_tensors and is_same_shape(scale.shape, (x.shape[0], *[1] * (x.dim() - 1))):
            is_uniform = x.dtype == out.dtype and scale.device == x.device
            if is_uniform and not scale.requires_grad:
                return NodeMatch(node, operands[:1], operands[1])
    return "it is no product with a constant for each sample"


SAMPLE_SCALE = NodePattern([operator.mul, torch.mul, "mul"], _match_sample_scale)


def _match_sum(node: fx.Node, context: PassContext) -> NodeMatch | str:
    """The attributes are its two terms."""
    arguments, out = get_arguments(node), get_example_value(node)
    x, other = map(get_example_value, terms := (arguments.input, arguments.other))
    if not all(isinstance(term, Tensor) and term.device == out.device for term in (x, other)):
        return "the sum is not of two tensors"
    if not has_kernels(out):
        return NO_KERNEL
    if not is_same_shape(x.shape, other.shape) or arguments.input is arguments.other:
        return "the sum broadcasts, or adds a tensor to itself"
    if arguments.alpha != 1:
        return "the sum scales a term"
    return NodeMatch(node, terms[:1] if has_trait(node, Trait.INPLACE) else terms, terms)


SUM = NodePattern(get_targets("add iadd"), _match_sum)
