"""bias → norm → drop-path → sum → activation, and bias → activation → norm."""

import math
import operator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import fx

from ..._compat.core import prefers_channels_last
from ...ops.compiled import compiled_norm
from ...ops.fast_path import has_kernels
from ...ops.norm.activations import ActivationKind
from ...ops.norm.autograd import apply_no_grad, apply_with_grad
from ...ops.norm.config import NormConfig, NormInputs, NormPlan, RunningStats, make_launch_plan
from ...ops.norm.synchronized import make_sync_plan
from ...ops.operands import HALF_DTYPES
from ..grad_accumulation import should_return_alias, unpack_output_aliases
from ..heuristics import can_beat_inductor, count_elements
from ..layout import memory_formats as formats
from ..layout.norm_probe import get_norm_probe
from ..layout.stride_inference import get_eager_format, has_known_strides
from ..layout.stride_observability import has_flexible_layout
from ..lowering import call_python, clone_if_mutated
from ..node_patterns import (
    ACTIVATION,
    BIAS,
    LEADING_ACTIVATION,
    NO_KERNEL,
    PRELU,
    SAMPLE_SCALE,
    SUM,
    extract_bias,
)
from ..nodes import get_example_value, get_op_name, has_same_strides
from ..op_table import Trait, get_arguments, get_targets_with_trait, has_trait
from ..output_dtypes import get_output_dtype
from ..saved_tensors import can_reuse_buffer, clone_if_exposed
from ..sync_lowering import find_sync_norm, lower_sync_norm
from ..types import FusionPattern, NodeMatch, NodePattern, PassContext, PatternMatch

# The spatial sizes below which PyTorch's, and Inductor's, group or instance norm can be faster.
MIN_SPATIAL_SIZE, MIN_COMPILED_SPATIAL_SIZE = 4, 256
# By device, for a norm with at most a ReLU, in training, without replay.
MIN_ELEMENT_COUNTS = {"cuda": 2**21}
NON_CONSTANT = "its settings are not constants"


class NormCall(NamedTuple):
    """Holds nodes where the kernel takes tensors."""

    inputs: NormInputs
    stats: RunningStats
    config: NormConfig

    def make_plan(self, sync_norm: fx.Node | None = None) -> NormPlan:
        make_plan = make_sync_plan if sync_norm else make_launch_plan
        return make_plan(*fx.map_arg((self.inputs, self.stats), get_example_value), self.config)


def _match_batch_counter(node: fx.Node, momentum: Any) -> tuple[fx.Node, ...]:
    """The nodes in which a layer increments num_batches_tracked, and takes its reciprocal."""
    nodes: list[fx.Node] = []
    previous = node.prev
    if isinstance(momentum, fx.Node):
        is_converted = get_op_name(previous.prev) == "sym_float"  # not in a SyncBatchNorm
        for name in "truediv", *["sym_float"] * is_converted, "item":
            if get_op_name(previous) != name or list(previous.users) != [*nodes, node][:1]:
                return ()
            nodes, previous = [previous, *nodes], previous.prev
        item, *_, reciprocal = nodes
        if reciprocal.args[0] != 1 or item.args != previous.args[:1]:
            return ()
    if previous.target != "add_" or previous.args[1:] != (1,) or previous.kwargs or previous.users:
        return ()
    count = get_example_value(previous.args[0])
    is_counter = count.dtype == torch.int64 and count.dim() == 0
    is_valid = is_counter and count.device == get_example_value(node).device
    return (previous, *nodes) if is_valid else ()


def _match_norm(node: fx.Node, context: PassContext) -> NodeMatch | str:
    kind, arguments = get_op_name(node).removesuffix("_norm"), get_arguments(node)
    get = vars(arguments).get
    inputs = NormInputs(arguments.input, weight=arguments.weight, bias=arguments.bias)
    running = get("running_mean"), get("running_var")
    x, out = get_example_value(inputs.x), get_example_value(node)
    vectors = [*map(get_example_value, filter(None, (inputs.weight, inputs.bias, *running)))]
    if not has_kernels(x) or any(vector.device != x.device for vector in vectors):
        return NO_KERNEL
    dtypes = {vector.dtype for vector in vectors}
    allows_float32 = x.dtype in HALF_DTYPES and (kind != "group" or x.is_cpu)
    if dtypes - {out.dtype} and not (allows_float32 and dtypes == {torch.float32}):
        return "its tensors differ in dtype"
    if any(get_example_value(each).requires_grad for each in filter(None, running)):
        return "its running statistics need gradients"
    if get_norm_probe(node) is None:
        return "the strides of PyTorch's result cannot be determined"
    if kind == "batch" and not (formats.is_dense_in_either_format(x) or has_flexible_layout(node)):
        return "its input is neither contiguous nor channels-last"
    if kind != "batch" and math.prod(x.shape[2:]) < MIN_SPATIAL_SIZE:
        return f"PyTorch can be faster with a spatial size below {MIN_SPATIAL_SIZE}"
    training = get("training", get("use_input_stats", True))
    momentum, groups = get("momentum", 0.0), get("num_groups", 0)
    has_counter = kind == "batch" and training is True and arguments.running_mean is not None
    counter_nodes = _match_batch_counter(node, momentum) if has_counter else ()
    momentum = None if len(counter_nodes) > 1 else momentum
    if any(isinstance(each, fx.Node) for each in (training, momentum, arguments.eps, groups)):
        return NON_CONSTANT
    stats = RunningStats(*running, counter_nodes[0].args[0] if counter_nodes else None, momentum)
    config = NormConfig(kind, groups, bool(training), momentum is None, arguments.eps)
    return NodeMatch(node, (inputs.x,), NormCall(inputs, stats, config), counter_nodes)


NORM = NodePattern(get_targets_with_trait(Trait.NORM), _match_norm, is_reported=True)
_NO_NORM = NormCall(NormInputs(None), RunningStats(), NormConfig("none"))


def _make_call(match: PatternMatch, **config_fields: Any) -> NormCall:
    inputs, stats, config = match[NORM].attributes if NORM in match else _NO_NORM
    main_term = next(
        (match[each].node for each in (SAMPLE_SCALE, NORM) if each in match), match.input_node
    )
    terms = match[SUM].attributes if SUM in match else ()
    inputs = inputs._replace(
        x=match.input_node,
        residual=next((term for term in terms if term is not main_term), None),
        input_bias=match[BIAS].attributes.bias if BIAS in match else None,
        alpha=match[PRELU].attributes.alpha if PRELU in match else None,
        sample_scale=match[SAMPLE_SCALE].attributes if SAMPLE_SCALE in match else None,
    )
    for pattern in filter(match.__contains__, (ACTIVATION, LEADING_ACTIVATION)):
        kind, negative_slope = match[pattern].attributes
        config = config._replace(activation=int(kind), negative_slope=negative_slope)
    is_first = PRELU in match and NORM in match and match[PRELU].node < match[NORM].node
    is_first = is_first or LEADING_ACTIVATION in match
    config = config._replace(activates_first=is_first, saves_output=True, **config_fields)
    return NormCall(inputs, stats, config)


def _get_stride_rejection_reason(match: PatternMatch, call: NormCall) -> str | None:
    """The kernels write in the dimension order of x, which a copy can make contiguous."""
    first, last, residual = match.input_node, match.output_node, call.inputs.residual
    x = get_example_value(first)
    if has_flexible_layout(last):
        return None
    if formats.has_size_one_dim(x):  # fake tensors then often mispredict PyTorch's choice
        differs = residual is not None and (
            get_example_value(residual).stride()[1:] != x.stride()[1:]
            or formats.has_ambiguous_format(residual)
        )
        has_one_channel = call.config.kind == "group" and x.shape[1] == 1
        differs |= has_one_channel and get_eager_format(first) is not torch.contiguous_format
        if differs or formats.has_ambiguous_format(first):
            return formats.AMBIGUOUS_FORMAT
    if has_same_strides(first, last) or get_example_value(last).is_contiguous():
        return None
    return "PyTorch would give its output another dimension order than its input"


def get_rejection_reason(match: PatternMatch) -> str | None:
    call = _make_call(match, dtype=get_example_value(match.output_node).dtype)
    if sum(each in match for each in (PRELU, ACTIVATION, LEADING_ACTIVATION)) > 1:
        return "it has an activation already"
    if BIAS in match and match[BIAS].attributes.axis != 1:
        return "the bias before it lies along another axis than the channels"
    if PRELU in match:
        plan = match[PRELU].attributes.plan
        if plan.mode != "all" and (plan.mode, plan.bias_axis) != ("channel", 1):
            return "its slopes lie along other axes than the channels"
    if call.config.activates_first:
        activated = get_example_value(get_arguments(match[NORM].node).input)
        if get_example_value(call.inputs.x).dtype != activated.dtype:
            return "autocast rounds its input"
    if (call.config.activates_first or SAMPLE_SCALE in match) and find_sync_norm(match):
        return "a synchronized norm takes no activation before it, and no drop-path"
    for first in match.nodes[BIAS in match : -1][:1]:
        if has_trait(first, Trait.INPLACE) and not can_reuse_buffer(match.input_node):
            name = "sum" if first.target in SUM.targets else "activation"
            return f"the {name} before it mutates a tensor that may be needed again"
    try:
        if call.make_plan(find_sync_norm(match)).needs_conversion:
            return "it is empty, or its operands need converting on each call"
    except (RuntimeError, ValueError, TypeError) as error:
        return str(error)
    return _get_stride_rejection_reason(match, call)


def _is_norm_always_contiguous(match: PatternMatch) -> bool:
    probe = get_norm_probe(match[NORM].node) if NORM in match else None
    return probe is not None and probe.is_always_contiguous


def _needs_contiguous_output(match: PatternMatch) -> bool:
    first, last = match.input_node, match.output_node
    if has_flexible_layout(last):
        return False
    # A fake x may be contiguous where the real one is not, as after a reflection pad.
    follows_residual = (
        SUM in match and match[SUM].attributes[0] is _make_call(match).inputs.residual
    )
    ignores_x = follows_residual or (
        _is_norm_always_contiguous(match) and not has_known_strides(first)
    )
    is_contiguous = ignores_x and get_example_value(last).is_contiguous()
    if is_contiguous and not prefers_channels_last(get_example_value(first)):
        return True
    return not has_same_strides(first, last)


def _resets_strides(match: PatternMatch) -> bool:
    """Whether x is dense in both formats, and PyTorch gives the output the contiguous strides."""
    if NORM not in match or has_flexible_layout(match.output_node):
        return False
    x, out = get_example_value(match.input_node), get_example_value(match[NORM].node)
    if not formats.is_dense_in_both_formats(x):
        return False
    if _is_norm_always_contiguous(match):
        return get_eager_format(match.input_node) is not torch.contiguous_format
    return prefers_channels_last(x) and not prefers_channels_last(out)


def _is_frozen(match: PatternMatch, dtype: torch.dtype) -> bool:
    """Whether each gradient is grad_output times constants, and at most a ReLU's mask."""
    inputs, _, config = _make_call(match)
    if NORM not in match or config.training or config.activates_first or PRELU in match:
        return False
    parameters = map(get_example_value, filter(None, (inputs.weight, inputs.bias)))
    return (
        (ACTIVATION not in match or config.activation == ActivationKind.RELU)
        and get_example_value(inputs.x).dtype == dtype
        and not any(each.requires_grad for each in parameters)
    )


def make_final_call(match: PatternMatch, saves_input: bool = True) -> NormCall:
    dtype = get_output_dtype(match.input_node, match.output_node)
    saves_input = saves_input and not _is_frozen(match, dtype)
    contiguous = _needs_contiguous_output(match)
    return _make_call(match, dtype=dtype, contiguous=contiguous, saves_input=saves_input)


def is_call_profitable(match: PatternMatch, call: NormCall) -> bool:
    """Whether the kernels beat Inductor."""
    plan, x, alpha = call.make_plan(), get_example_value(call.inputs.x), call.inputs.alpha
    # Otherwise a user, such as a Mish, could share Inductor's passes.
    is_output_stored = any(
        user.op == "output"
        or user.target in SUM.targets
        or has_trait(user, Trait.CONVOLUTION | Trait.LINEAR | Trait.NORM)
        for user in match.users
    )
    return (
        call.config.kind != "none"
        and (plan.config.training or (alpha is not None and get_example_value(alpha).requires_grad))
        and (plan.config.groups == 0 or count_elements(x.shape[2:]) >= MIN_COMPILED_SPATIAL_SIZE)
        and (plan.activation is not None or is_output_stored)
        and can_beat_inductor(match, call.inputs)
    )


def lower_call(match: PatternMatch, call: NormCall) -> fx.Node:
    graph, (x, residual, input_bias, *parameters) = match.context.graph, call.inputs
    returns_alias = should_return_alias(match, residual, call.config)
    call = call._replace(config=call.config._replace(returns_output_alias=returns_alias))
    plan = call.make_plan(sync_norm := find_sync_norm(match))
    if plan.config.saves_input:
        x = clone_if_exposed(match, x)
        if plan.activation and not plan.config.saves_output:
            residual = clone_if_exposed(match, residual)
    input_bias = extract_bias(match) or clone_if_mutated(match, input_bias)
    if _resets_strides(match):
        x = graph.call_method("view_as", (graph.call_method("flatten", (x,)), x))
    inputs = x, residual, input_bias, *(clone_if_mutated(match, each) for each in parameters)
    if match.context.for_compiler:
        out = graph.call_function(compiled_norm, (*inputs, *call.stats, *call.config))
        out = out if returns_alias else graph.call_function(operator.getitem, (out, 0))
    elif sync_norm:
        out = lower_sync_norm(sync_norm, plan, call.stats, NormInputs(*inputs))
    else:  # fx cannot print a plan as an argument
        function = partial(apply_with_grad if match.grad_enabled else apply_no_grad, plan)
        out = call_python(graph, function, tuple(call.stats), *inputs)
    return unpack_output_aliases(out) if returns_alias else out


def _is_pytorch_faster(match: PatternMatch) -> bool:
    """On a GPU the host limits a small norm, and two autograd nodes in C++ beat one in Python."""
    x, context = get_example_value(match.input_node), match.context
    is_small = count_elements(x.shape) < MIN_ELEMENT_COUNTS.get(x.device.type, 0)
    fuses_little = all(pattern in (NORM, ACTIVATION) for pattern, _ in match.entries)
    return is_small and fuses_little and match.grad_enabled and not context.expects_replay


def _is_profitable(match: PatternMatch) -> bool:
    if match.context.for_compiler:
        return is_call_profitable(match, make_final_call(match))
    # PyTorch's synchronized norm is a Python Function too, and waits for the device.
    return find_sync_norm(match) is not None or not _is_pytorch_faster(match)


_make_pattern = partial(
    FusionPattern,
    lower=lambda match: lower_call(match, make_final_call(match)),
    get_rejection_reason=get_rejection_reason,
    is_profitable=_is_profitable,
)
PATTERNS = [
    _make_pattern(
        10, NORM, before=(BIAS,), after=(SAMPLE_SCALE, SUM, PRELU, ACTIVATION), required=(PRELU,)
    ),
    _make_pattern(20, NORM, before=(BIAS, PRELU), required=(PRELU,)),
    _make_pattern(
        30, NORM, before=(BIAS, LEADING_ACTIVATION), after=(SAMPLE_SCALE, SUM, ACTIVATION)
    ),
    _make_pattern(50, PRELU, before=(BIAS, SUM), required=(SUM,)),
    # PyTorch's ReLU saves only its output for backward, where the kernel would save both terms.
    _make_pattern(
        *(60, ACTIVATION),
        before=(BIAS, SUM),
        required=(SUM,),
        is_enabled=lambda context, mode: not mode.grad_enabled,
    ),
]
