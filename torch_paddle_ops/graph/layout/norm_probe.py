"""Measures what PyTorch's own norm does with an input's strides, by running it on a small tensor.

That depends on the kernel, and so on the device and the torch version. Fake tensors can be wrong.
"""

import math
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ..._compat.core import get_storage_id, guard_or_false, prefers_channels_last
from ..._compat.dynamo import get_hint
from ..._compat.module_calls import is_cudnn_enabled
from ..nodes import get_example_value, get_op_name
from ..op_table import Trait, get_arguments, has_trait, replace_arguments

NORM_PROBE = "norm_probe"  # key in a node's `meta`
_PROBE_CHANNEL_COUNT = 4  # so that 2 groups differ from an instance norm
_PROBE_SIZE = 3  # of other dimensions; it leaves room for an irregular stride between regular ones


class NormProbe(NamedTuple):
    output_strides: tuple[Any, ...]  # for the node's own sizes
    saves_input: bool  # backward reads the input itself, not a copy
    is_always_contiguous: bool  # the result is, even for a channels-last input


class _TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class _Measurement(NamedTuple):
    output_strides: tuple[int, ...]
    saves_input: bool
    is_contiguous: bool


def get_norm_probe(node: fx.Node) -> NormProbe | None:
    """None unless the node is a norm whose fake result has been given the measured strides."""
    return node.meta.get(NORM_PROBE)


def _run_norm(
    function: Any, device: torch.device, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> _Measurement:
    def materialize(argument: Any) -> Any:
        if not isinstance(argument, _TensorSpec):
            return argument
        shape, strides, dtype = argument
        size = 1 + sum((count - 1) * stride for count, stride in zip(shape, strides, strict=True))
        return torch.ones(size, dtype=dtype, device=device).as_strided(shape, strides)

    args = tuple(map(materialize, args))
    kwargs = {name: materialize(argument) for name, argument in kwargs.items()}
    x = (args[0] if args else kwargs["input"]).requires_grad_()
    saved: list[int] = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(get_storage_id(t)), _unpack
    ):
        out = function(*args, **kwargs)
    is_contiguous = out.is_contiguous() and not prefers_channels_last(out)
    return _Measurement(out.stride(), get_storage_id(x) in saved, is_contiguous)


def _unpack(packed: Any) -> Tensor:
    raise AssertionError("a probe runs no backward pass")


@lru_cache(256)
def _measure_norm(
    function: Any,
    device: torch.device,
    args: tuple[Any, ...],
    kwargs: tuple[tuple[str, Any], ...],
    uses_cudnn: bool,  # only a part of the cache key
) -> _Measurement:
    # Fake mode, autocast, grad mode, saved-tensor hooks and the profiler are all thread-local.
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(_run_norm, function, device, args, dict(kwargs)).result()


def _shrink_strides(x: Tensor, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Strides for `shape` with x's dimension order, gaps, repeats and size-1 dimensions."""
    sizes, strides = (list(map(get_hint, values)) for values in (x.shape, x.stride()))
    probe_strides = {0: 0, 1: 1}  # keyed by a stride or extent of x
    for dim in sorted(range(x.dim()), key=lambda dim: (strides[dim], shape[dim])):
        stride = strides[dim]
        below = max(key for key in probe_strides if key <= stride)
        probe_stride = probe_strides.setdefault(stride, probe_strides[below] + 1)
        if shape[dim] > 1 and stride > 0:
            probe_strides.setdefault(stride * sizes[dim], probe_stride * shape[dim])
    return tuple(probe_strides[stride] for stride in strides)


def _expand_strides(
    strides: tuple[int, ...], shape: tuple[int, ...], out: Tensor
) -> tuple[Any, ...]:
    """The strides of a dense tensor of `shape`, for the sizes of `out`."""
    full_strides: dict[int, Any] = {1: 1}
    for dim in sorted(range(len(shape)), key=strides.__getitem__):
        if shape[dim] > 1:
            full_strides[strides[dim] * shape[dim]] = full_strides[strides[dim]] * out.shape[dim]
    # Only a size-1 dimension can have another stride, which its input passed on.
    return tuple(full_strides.get(stride, out.stride(dim)) for dim, stride in enumerate(strides))


def _get_channels_last_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    spatial = [shape[1] * math.prod(shape[dim + 1 :]) for dim in range(2, len(shape))]
    return math.prod(shape[1:]), 1, *spatial


def probe_norm(node: fx.Node, x: Tensor) -> NormProbe | None:
    """Returns None if PyTorch's kernel rejects the node's arguments. `x` is its fake input."""
    out = get_example_value(node)
    shape = tuple(
        1 if guard_or_false(size == 1) else _PROBE_CHANNEL_COUNT if dim == 1 else _PROBE_SIZE
        for dim, size in enumerate(x.shape)
    )
    overrides: dict[str, Any] = {"group_key": None} if has_trait(node, Trait.COLLECTIVE) else {}
    if get_op_name(node) == "group_norm":
        groups = get_hint(get_example_value(get_arguments(node).num_groups))
        is_instance_norm = groups == get_hint(x.shape[1])
        overrides["num_groups"] = shape[1] if is_instance_norm else min(groups, 2)

    def shrink_argument(argument: Any) -> Any:
        value = get_example_value(argument)
        if isinstance(value, Tensor):  # autocast may have cast all tensors to the result's dtype
            return _TensorSpec(shape[1:2], (1,), value.dtype if x.dtype == out.dtype else out.dtype)
        return 0.5 if isinstance(value, float | torch.SymFloat) else value  # momentum or eps

    def measure(strides: tuple[int, ...]) -> _Measurement:
        spec = _TensorSpec(shape, strides, out.dtype)
        args, kwargs = replace_arguments(node, input=spec, **overrides)
        keywords = tuple((name, shrink_argument(value)) for name, value in kwargs.items())
        positional = tuple(map(shrink_argument, args))
        return _measure_norm(node.target, x.device, positional, keywords, is_cudnn_enabled())

    try:
        actual = measure(_shrink_strides(x, shape))
        channels_last = measure(_get_channels_last_strides(shape))
    except (RuntimeError, TypeError, ValueError):
        return None
    strides = _expand_strides(actual.output_strides, shape, out)
    return NormProbe(strides, actual.saves_input, channels_last.is_contiguous)
