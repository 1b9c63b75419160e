"""A norm's named arguments, their validation, and the launch plan that follows from them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

import torch

from ..._compat.core import get_shape, guard_or_false
from ..kernels import KernelPair
from ..operands import DTYPE_CODES, Shape, check_float_dtypes, get_kernel_dtype, is_same_shape
from .activations import ACTIVATIONS, LINEAR_KINDS, Activation, ActivationKind
from .kernels import NATIVE_KERNELS


class NormInputs(NamedTuple):
    """The operands. Also holds their fx nodes, gradients or needs_input_grad."""

    x: Any  # [N, C, ...]
    residual: Any = None  # [N, C, ...]
    input_bias: Any = None  # [C]
    weight: Any = None  # [C]
    bias: Any = None  # [C]
    alpha: Any = None  # [C], or one element
    sample_scale: Any = None  # [N, 1, ...]; a constant factor of the norm's result, as in drop-path


GRADIENT_COUNT = NormInputs._fields.index("sample_scale")


class RunningStats(NamedTuple):
    running_mean: Any = None  # [C]
    running_var: Any = None  # [C]
    num_batches_tracked: Any = None  # one int64
    momentum: Any = 0.0  # None stands for 1 / num_batches_tracked


class NormConfig(NamedTuple):
    kind: str  # a key of OP_NAMES
    groups: int = 0  # of a group norm
    training: bool = True  # the statistics are computed from x
    is_cumulative: bool = False  # the momentum is None
    eps: float = 1e-5
    activation: int = ActivationKind.PRELU
    negative_slope: float = 1.0
    activates_first: bool = False
    dtype: torch.dtype | None = None  # of the output, if it differs from x's
    contiguous: bool = False  # the output is contiguous, whatever the strides of x
    saves_output: bool = False  # instead of the residual, as PyTorch's ReLU does
    saves_input: bool = True  # False only if no gradient depends on x, or only through a mask
    returns_output_alias: bool = False  # backward then adds the gradients of the two outputs


OP_NAMES = {
    "batch": "batch_norm_prelu",
    "group": "group_norm_prelu",
    "instance": "instance norm",
    "none": "norm_chain",
}
TENSOR_NAMES = (*NormInputs._fields, "running_mean", "running_var", "num_batches_tracked")
_PARAMETERS = "input_bias", "weight", "bias", "alpha"
_STATISTICS = "running_mean", "running_var"

TensorMetadata = tuple[Shape, torch.dtype]


@dataclass(slots=True)
class NormPlan:
    op: str
    config: NormConfig  # in which `groups` is 0 if each normalization group is a whole channel
    activation: Activation | None
    cancels_input_bias: bool  # a finite one then changes only running_mean
    is_empty: bool
    needs_conversion: bool  # the kernels cannot take the tensors as they are
    updates_stats_in_python: bool
    # The kernels' arguments, so that a call need not compute them.
    forward_arguments: tuple[Any, ...]  # from `dtype` to `activates_first`
    backward_arguments: tuple[Any, ...]  # from `input_bias_dtype` to `activates_first`
    kernels: KernelPair = NATIVE_KERNELS


def get_kernel_arguments(config: NormConfig) -> tuple[Any, ...]:
    """The values for CONFIG_SCHEMA."""
    activation = float(config.negative_slope), int(config.activation), config.activates_first
    return config.groups, config.training, config.eps, *activation


def _check_tensors(op: str, tensors: dict[str, TensorMetadata]) -> None:
    dtypes = {name: dtype for name, (_, dtype) in tensors.items() if name != "num_batches_tracked"}
    check_float_dtypes(op, **dtypes)
    x = list(tensors["x"][0])
    if len(x) < 2:
        raise RuntimeError(f"{op}: x has shape {x}; expected at least 2 axes, [N, C, ...]")
    for name, (shape, dtype) in tensors.items():
        is_single = guard_or_false(math.prod(shape) == 1)
        if name in ("x", "residual"):
            is_valid, expected = is_same_shape(shape, x), "the same shape"
        elif name == "sample_scale":
            is_valid, expected = is_same_shape(shape, [x[0]] + [1] * (len(x) - 1)), "[N, 1, ...]"
        elif name == "num_batches_tracked":
            is_valid, expected = is_single and dtype == torch.int64, "one int64"
        else:
            is_valid = is_same_shape(shape, x[1:2])
            expected = "one value for each channel, on one axis"
        if name == "alpha":
            is_valid = is_valid or is_single or is_same_shape(shape, [1, x[1]] + [1] * (len(x) - 2))
            expected += ", or one in all"
        if not is_valid:
            raise RuntimeError(
                f"{op}: {name} has shape {list(shape)} and x {x}; expected {expected}"
            )


def _check_running_stats(op: str, tensors: dict[str, TensorMetadata], config: NormConfig) -> None:
    present = [name for name in _STATISTICS if name in tensors]
    has_count = "num_batches_tracked" in tensors
    if config.kind in ("group", "none"):
        if present:
            raise RuntimeError(f"{op}: {present[0]} is given; expected no running statistics")
    elif not config.training and len(present) < 2:
        missing = " and ".join(name for name in _STATISTICS if name not in tensors)
        raise RuntimeError(f"{op}: {missing} must be defined in evaluation mode; got None")
    elif len(present) == 1:
        raise ValueError(
            f"{op}: only {present[0]} is given; expected running_mean and running_var, or neither"
        )
    elif config.training and config.is_cumulative and present and not has_count:
        raise TypeError(f"{op}: momentum is None; expected a number")


def _get_kernel_groups(op: str, x: Shape, config: NormConfig) -> int:
    """Raises ValueError where PyTorch's three norm functions do."""
    kind, groups, training = config.kind, config.groups, config.training
    spatial_size = math.prod(x[2:])
    if kind == "batch" and (config.eps <= 0 if training else config.eps < 0):
        expected = "a positive number in training" if training else "0 or more"
        raise ValueError(f"{op}: eps is {config.eps}; expected {expected}")
    if kind == "group":
        if not isinstance(groups, Integral) or groups < 1 or guard_or_false(x[1] % groups != 0):
            raise RuntimeError(
                f"{op}: groups is {groups!r} and x has shape {list(x)}; "
                f"expected a positive integer that divides the {x[1]} channels"
            )
        count, unit = x[0] * (x[1] // groups) * spatial_size, "value per group"
    elif kind == "instance":
        groups, count, unit = x[1], spatial_size, "spatial element"
    else:
        groups, count, unit = 0, x[0] * spatial_size, "value per channel"
    if training and guard_or_false(count == 1):
        raise ValueError(f"{op}: x has shape {list(x)}; expected more than 1 {unit} when training")
    return int(groups) if training else 0


def make_plan_from_metadata(metadata: Sequence[TensorMetadata | None], *fields: Any) -> NormPlan:
    """Validates a call, from the shape and dtype of each of TENSOR_NAMES and a config's fields."""
    config = NormConfig(*fields)
    kind, is_first = config.kind, config.activates_first
    if kind not in OP_NAMES:
        raise RuntimeError(f"norm_chain: kind is {kind!r}; expected one of {list(OP_NAMES)}")
    op, training = OP_NAMES[kind], kind == "group" or (kind != "none" and bool(config.training))
    config = config._replace(training=training)
    tensors = {name: each for name, each in zip(TENSOR_NAMES, metadata, strict=True) if each}
    _check_tensors(op, tensors)
    _check_running_stats(op, tensors, config)
    x, x_dtype = tensors["x"]
    groups, dtype = _get_kernel_groups(op, x, config), config.dtype or x_dtype
    activation_kind, has_residual = ActivationKind(config.activation), "residual" in tensors
    has_slope = activation_kind is ActivationKind.PRELU
    alpha_shape = tensors["alpha"][0] if "alpha" in tensors else None
    if is_first and (has_residual or "sample_scale" in tensors):
        raise RuntimeError(f"{op}: an activation comes first only with no residual or sample_scale")
    if is_first and activation_kind not in LINEAR_KINDS:
        raise RuntimeError(f"{op}: {activation_kind.name} comes first; expected PRELU or RELU")
    if alpha_shape is not None and not has_slope:
        raise RuntimeError(f"{op}: alpha is given for {activation_kind.name}; expected None")
    if get_kernel_dtype(dtype, x_dtype) != dtype:
        raise RuntimeError(f"{op}: an x of dtype {x_dtype} cannot give a result of {dtype}")

    has_stats = bool(tensors.pop("num_batches_tracked", None)) or "running_mean" in tensors
    kernel_dtypes = {name: get_kernel_dtype(each, x_dtype) for name, (_, each) in tensors.items()}
    to_cast = {name for name, (_, each) in tensors.items() if kernel_dtypes[name] != each}
    kernel_can_update = not (groups or config.is_cumulative or to_cast & {*_STATISTICS})
    to_cast -= {*_STATISTICS} if training else set()
    is_empty = guard_or_false(math.prod(x) == 0)
    is_identity = has_slope and alpha_shape is None and config.negative_slope == 1
    replaces_residual = has_residual and activation_kind is ActivationKind.RELU
    saves_output = replaces_residual or not (config.saves_input or is_identity)
    config = config._replace(
        groups=groups,
        eps=0.0 if kind == "none" else float(config.eps),
        dtype=dtype,
        saves_output=config.saves_output and saves_output,
    )
    codes = (DTYPE_CODES[kernel_dtypes[name]] if name in tensors else 0 for name in _PARAMETERS)
    has_single_alpha = alpha_shape is not None and guard_or_false(math.prod(alpha_shape) == 1)
    is_per_channel = groups == 0 or guard_or_false(groups == x[1])
    return NormPlan(
        op,
        config,
        activation=None if is_identity else ACTIVATIONS[activation_kind],
        cancels_input_bias=training and not is_first and is_per_channel,
        is_empty=is_empty,
        needs_conversion=is_empty or bool(to_cast) or len(alpha_shape or ()) > 1,
        updates_stats_in_python=training and has_stats and not kernel_can_update,
        forward_arguments=(DTYPE_CODES[dtype], config.contiguous, *get_kernel_arguments(config)),
        backward_arguments=(*codes, has_single_alpha, *get_kernel_arguments(config)),
    )


def make_launch_plan(inputs: NormInputs, stats: RunningStats, config: NormConfig) -> NormPlan:
    tensors = *inputs, stats.running_mean, stats.running_var, stats.num_batches_tracked
    metadata = [each if each is None else (get_shape(each), each.dtype) for each in tensors]
    return make_plan_from_metadata(metadata, *config)
