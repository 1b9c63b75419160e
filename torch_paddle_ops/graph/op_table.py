"""What the passes know about PyTorch's operations: their parameters and their traits."""

import operator
from collections.abc import Callable
from enum import Flag, auto
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.nn import functional

from .._compat.core import NATIVE_LAYERS
from ..ops.norm.operators import BINDERS, name_arguments
from . import sync_batch_norm
from .nodes import get_example_value, get_op_name, get_sizes


class Trait(Flag):
    CONVOLUTION = auto()
    TRANSPOSED = auto()
    LINEAR = auto()
    NORM = auto()
    CUSTOM_NORM = auto()
    COLLECTIVE = auto()  # every rank must run these in the same order, in backward too
    PRELU = auto()
    POINTWISE = auto()
    REDUCTION = auto()
    FLATTEN = auto()
    PERMUTATION = auto()
    SPLIT = auto()
    PIECE = auto()  # of a split; see layout/channel_splits.py
    IDENTITY = auto()  # returns its input, draws no random number, and neither warns nor raises
    INPLACE = auto()  # mutates and returns its input; only listed for the ops that patterns match
    UNSAVED_OUTPUT = auto()  # its output is new and dense, and its backward does not read it
    BOUNDED_BELOW = auto()  # its output has no -inf
    ANY_FORMAT = auto()  # its operands' strides affect only its output's strides
    KEEPS_FORMAT = auto()  # its output has its input's format, but its values depend on that
    FIRST_OPERAND_FORMAT = auto()  # the first operand of the output's shape decides the format
    CONTIGUOUS_OUTPUT = auto()
    RESETS_FORMAT = auto()  # only on some devices; see layout/channels_last_forms.py
    EXACT_FAKE_STRIDES = auto()  # the fake call runs the code that chooses a view or a copy


class Op(NamedTuple):
    traits: dict[Trait, Callable[[Any], Any]]  # each with its condition on the arguments
    parameters: dict[str, Any]  # in positional order, with their defaults


OP_TABLE: dict[Any, Op] = {}  # by the target of a node
_NO_OP = Op({}, {"input": None})
_CUSTOM_PRELUS = torch.ops.paddle_ops.prelu, torch.ops.paddle_ops.prelu.default
_KEYWORD_ALIASES = {target: {"x": "input", "alpha": "weight"} for target in _CUSTOM_PRELUS}


def get_targets(names: str) -> list[Any]:
    """Each name as a method and as a function, in place or not."""
    forms = [form for name in names.split() for form in (name, f"{name}_")]
    modules = torch, functional, NATIVE_LAYERS, operator, None
    return [*{getattr(module, form, form): None for form in forms for module in modules}]


def _add(ops: Any, traits: Any = (), condition: Any = bool, /, **parameters: Any) -> None:
    """`ops` is names or targets. `parameters` follow `input`. Rows for one op accumulate."""
    for target in get_targets(ops) if isinstance(ops, str) else ops:
        op = OP_TABLE.setdefault(target, Op({}, {"input": None}))
        op.traits.update({trait: condition for trait in Trait if traits and trait in traits})
        op.parameters.update(parameters)


def select_piece(input: Tensor, sizes: list[int], index: int) -> Tensor:
    return input.split(sizes, 1)[index]


def _has_inplace_suffix(target: Any) -> bool:
    return str(getattr(target, "__name__", target)).endswith("_")


def _is_identity_dropout(rank: int | None) -> Callable[[Any], bool]:
    return lambda a: (
        (a.p == 0 or a.training is False) and rank in (None, get_example_value(a.input).dim())
    )


_POINTWISE = Trait.POINTWISE | Trait.ANY_FORMAT
_CONVOLUTION = Trait.CONVOLUTION | Trait.UNSAVED_OUTPUT
_AFFINE = {"weight": None, "bias": None}
_RUNNING = {"running_mean": None, "running_var": None}
_RATES = {"momentum": 0.1, "eps": 1e-5}
_TRANSPOSED = {"stride": 1, "padding": 0, "output_padding": 0, "groups": 1, "dilation": 1}

_add("conv1d conv2d conv3d", _CONVOLUTION, **_AFFINE, stride=1, padding=0, dilation=1, groups=1)
for _name in "conv_transpose1d", "conv_transpose2d", "conv_transpose3d":
    _add(_name, _CONVOLUTION | Trait.TRANSPOSED, **_AFFINE, **_TRANSPOSED)
_add("linear", Trait.LINEAR | Trait.UNSAVED_OUTPUT | Trait.CONTIGUOUS_OUTPUT, **_AFFINE)
_add("layer_norm", Trait.CONTIGUOUS_OUTPUT)
_add([functional.batch_norm], Trait.NORM, **_RUNNING, **_AFFINE, training=False, **_RATES)
_add([torch.batch_norm], Trait.NORM, **_AFFINE, **_RUNNING, training=False, **_RATES)
_add([sync_batch_norm.batch_norm], Trait.NORM, **_RUNNING, **_AFFINE, training=True, **_RATES)
_add([sync_batch_norm.batch_norm], Trait.COLLECTIVE, group_key=None)
_add([functional.instance_norm], Trait.NORM, **_RUNNING, **_AFFINE, use_input_stats=True, **_RATES)
_add([torch.instance_norm], Trait.NORM, **_AFFINE, **_RUNNING, use_input_stats=True, **_RATES)
_add("group_norm", Trait.NORM, num_groups=None, **_AFFINE, eps=1e-5)
_add(BINDERS, Trait.CUSTOM_NORM | Trait.ANY_FORMAT)
_add(["prelu", torch.prelu, *_CUSTOM_PRELUS], Trait.PRELU | Trait.ANY_FORMAT, weight=None)
_add(_CUSTOM_PRELUS, mode=None, data_format="NCHW", bias=None)

_add("add iadd sub isub mul imul", _POINTWISE | Trait.FIRST_OPERAND_FORMAT, other=None, alpha=1)
_add([operator.add, operator.sub, operator.mul], Trait.UNSAVED_OUTPUT)
_add([torch.add, torch.sub, torch.mul, torch.cat], Trait.UNSAVED_OUTPUT)
_add("div truediv itruediv neg sqrt sin cos pow clamp clip minimum maximum", _POINTWISE)
_add("leaky_relu elu celu softplus hardtanh float half bfloat16 clone", _POINTWISE)
_add("relu relu6 selu gelu silu mish hardswish", _POINTWISE | Trait.BOUNDED_BELOW)
_add("sigmoid hardsigmoid tanh abs square exp", _POINTWISE | Trait.BOUNDED_BELOW)
_add("hardtanh", Trait.BOUNDED_BELOW, lambda a: a.min_val in (0, -1), min_val=-1.0, max_val=1.0)
_add("leaky_relu", negative_slope=0.01)
_add("gelu", approximate="none")
_add("elu", alpha=1.0)
_add([NATIVE_LAYERS.elu, NATIVE_LAYERS.elu_], scale=1, input_scale=1)
for _name in "relu", "leaky_relu", "relu6", "hardtanh", "hardswish", "silu", "elu", "gelu":
    _add([each for each in get_targets(_name) if _has_inplace_suffix(each)], Trait.INPLACE)
    if _name != "gelu":
        _add([getattr(functional, _name)], Trait.INPLACE, lambda a: a.inplace, inplace=False)
_add([operator.iadd, "add_"], Trait.INPLACE)

_add("cat concat concatenate max_pool2d max_pool3d dropout2d dropout3d", Trait.ANY_FORMAT)
_add("sum mean amax amin", Trait.REDUCTION, dim=None)
_add("var", dim=None, unbiased=True)
_add("flatten view reshape squeeze", Trait.FLATTEN)
_add("permute transpose", Trait.PERMUTATION)
_add([torch.split, torch.chunk, "split", "chunk"], Trait.SPLIT, sections=None, dim=0)
_add([select_piece], Trait.PIECE | Trait.ANY_FORMAT)
_add("pixel_shuffle", Trait.RESETS_FORMAT, upscale_factor=None)
_add("contiguous reshape flatten", Trait.EXACT_FAKE_STRIDES)
_add("pad", Trait.ANY_FORMAT, lambda a: a.mode == "constant", pad=None, mode="constant")
_add("pad", Trait.RESETS_FORMAT, lambda a: a.mode in ("reflect", "replicate"))
_WINDOW = {"kernel_size": None, "stride": None, "padding": 0}
_add("max_pool2d max_pool3d", **_WINDOW, dilation=1, ceil_mode=False)
_add("avg_pool2d avg_pool3d", **_WINDOW, ceil_mode=False, count_include_pad=True)
_add("avg_pool2d avg_pool3d", divisor_override=None)
# With padding, CUDA's channels-last average pool gives wrong gradients.
_add("avg_pool2d avg_pool3d", Trait.ANY_FORMAT, lambda a: not any(get_sizes(a.padding)))
_add(
    "adaptive_avg_pool2d adaptive_avg_pool3d",
    Trait.ANY_FORMAT,
    lambda a: all(isinstance(size, int) and size == 1 for size in get_sizes(a.output_size)),
    output_size=None,
)
_add(
    [functional.interpolate],
    Trait.ANY_FORMAT,
    lambda a: a.mode in ("nearest", "nearest-exact", "bilinear", "trilinear") and not a.antialias,
    **{"size": None, "scale_factor": None, "mode": "nearest", "align_corners": None},
    **{"recompute_scale_factor": None, "antialias": False},
)
_add("dropout", Trait.KEEPS_FORMAT)
_add([functional.alpha_dropout], Trait.IDENTITY, _is_identity_dropout(None), p=0.5, training=False)
for _name, _rank in ("dropout", None), ("dropout1d", 3), ("dropout2d", 4), ("dropout3d", 5):
    _target = getattr(functional, _name)
    _add([_target], Trait.IDENTITY, _is_identity_dropout(_rank), p=0.5, training=True)

# These go by a part of the name, so that they also cover variants and ATen's overloads.
MAY_RETURN_INPUT = "contiguous", "reshape", "flatten", "ravel", "einsum", "dropout"
MAY_ASSERT = "entropy", "assert"  # on the values of float tensors
_MAY_UPDATE_STATISTICS = "batch_norm", "instance_norm", "norm_chain", "checkpoint"
# They use host memory, synchronize, keep library state, or address a storage directly.
NOT_REPLAYABLE = (
    *("tensor", "asarray", "pin_memory", "record_stream", "as_strided", "sparse"),
    *("fft", "stft", "linalg", "lstm", "gru", "rnn", "ctc"),
)
# The passes read a tensor's metadata only as the trace left it.
_METADATA_MUTATIONS = {
    *("as_strided_", "detach_", "resize_", "resize_as_", "set_", "squeeze_", "swapaxes_"),
    *("swapdims_", "t_", "transpose_", "unsqueeze_", "requires_grad_"),
}


def may_update_statistics(node: fx.Node) -> bool:
    """Neither versions nor schemas show that a norm mutates its running statistics."""
    if has_trait(node, Trait.NORM):
        get = vars(get_arguments(node)).get
        return get("running_mean") is not None and bool(get("training", get("use_input_stats")))
    if has_trait(node, Trait.CUSTOM_NORM):
        _, stats, config = BINDERS[node.target](name_arguments)(*node.args, **node.kwargs)
        return stats.running_mean is not None and bool(config.training)
    return any(part in get_op_name(node) for part in _MAY_UPDATE_STATISTICS)


def mutates_metadata(node: fx.Node) -> bool:
    return get_op_name(node) in _METADATA_MUTATIONS


def get_targets_with_trait(traits: Trait) -> list[Any]:
    return [target for target, op in OP_TABLE.items() if any(each in traits for each in op.traits)]


def bind_arguments(target: Any, args: Any, kwargs: Any) -> SimpleNamespace:
    """A call's arguments by name, however they were passed."""
    parameters, aliases = OP_TABLE.get(target, _NO_OP).parameters, _KEYWORD_ALIASES.get(target, {})
    keywords = {aliases.get(name, name): value for name, value in kwargs.items()}
    return SimpleNamespace(**parameters | dict(zip(parameters, args, strict=False)) | keywords)


def get_arguments(node: fx.Node) -> SimpleNamespace:
    return bind_arguments(node.target, node.args, node.kwargs)


def replace_arguments(node: fx.Node, **values: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Returns the node's args and kwargs with these values, and does not change the node."""
    names = [*OP_TABLE[node.target].parameters, *[""] * len(node.args)]
    args = tuple(values.pop(name, value) for value, name in zip(node.args, names, strict=False))
    return args, node.kwargs | values


def has_trait(node: fx.Node, traits: Trait) -> bool:
    """Whether the call has any of these traits. One with `out` has none."""
    if not node.op.startswith("call") or node.kwargs.get("out") is not None:
        return False
    conditions = OP_TABLE.get(node.target, _NO_OP).traits.items()
    return any(trait in traits and check(get_arguments(node)) for trait, check in conditions)


def is_input_of(value: fx.Node, user: fx.Node, traits: Trait) -> bool:
    """Whether `user` has one of the traits, and takes `value` as its `input` and nowhere else."""
    arguments = vars(get_arguments(user)).items() if has_trait(user, traits) else ()
    return [name for name, argument in arguments if argument is value] == ["input"]


def accepts_any_format(node: fx.Node) -> bool:
    is_tensor = isinstance(get_example_value(node), Tensor)
    return is_tensor and "memory_format" not in node.kwargs and has_trait(node, Trait.ANY_FORMAT)


def is_depthwise(convolution: fx.Node) -> bool:
    if has_trait(convolution, Trait.TRANSPOSED):  # for which PyTorch has no depthwise kernel
        return False
    arguments = get_arguments(convolution)
    x, weight = get_example_value(arguments.input), get_example_value(arguments.weight)
    return weight.shape[1] == 1 and x.shape[1] != 1
