"""lerp_ of two lists: equivalent to a loop over the pairs that skips repeated pairs."""

from collections.abc import Hashable, Iterator, Mapping, Sequence, ValuesView
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._compat.core import get_storage_id, get_storage_owner, is_function_mode_active
from .compile_cache import add_sources_to_cache_key
from .fast_path import BASE_TENSOR_TYPES, can_use_kernel
from .kernels import define_kernel_op, register_unsupported_fallbacks
from .lerp import check_inplace_operands, lerp_
from .operands import NUMBERS, is_host_scalar, to_python_number
from .registry import define_decomposed_op

# The accepted containers. These cover parameters(), a state dict's values and ParameterList.
LISTS = (list, tuple, Iterator, ValuesView, torch.nn.ParameterList)
COLLECTIONS = (*LISTS, Mapping, torch.nn.Module)  # the last two raise a TypeError

_multi_tensor_kernel = define_kernel_op(
    "lerp_overwrite_all(Tensor(a!)[] xs, Tensor[] ys, Tensor? weight, float number) -> bool"
)
register_unsupported_fallbacks("lerp_overwrite_all")
_requires_grad = attrgetter("requires_grad")


def _run_kernel(xs: Sequence[Any], ys: Sequence[Any], weight: Any) -> bool:
    """Updates all pairs in one kernel call, without a Python loop. Returns False if it cannot."""
    if not (
        xs
        and BASE_TENSOR_TYPES.issuperset(map(type, xs))
        and BASE_TENSOR_TYPES.issuperset(map(type, ys))
    ):
        return False
    tensors = (weight,) if type(weight) in BASE_TENSOR_TYPES else ()
    if torch.is_grad_enabled() and any(map(_requires_grad, (*xs, *ys, *tensors))):
        return False
    if not torch.is_inference_mode_enabled() and any(map(Tensor.is_inference, xs)):
        return False
    if not can_use_kernel(xs[0]):
        return False
    if tensors and not xs[0].is_cpu and is_host_scalar(weight) and weight.is_floating_point():
        weight = weight.item()
    if type(weight) in NUMBERS:
        is_updated = _multi_tensor_kernel(xs, ys, None, weight)
    else:
        is_updated = type(weight) in BASE_TENSOR_TYPES and _multi_tensor_kernel(xs, ys, weight, 0.0)
    if is_updated:
        torch.autograd.graph.increment_version(xs)
    return is_updated


def _get_view_key(tensor: Tensor) -> Hashable:
    """Returns a key that is equal for views of the same elements, such as tied weights."""
    tensor = get_storage_owner(tensor)
    address = get_storage_id(tensor), tensor.storage_offset()
    return str((address, tensor.dtype, tensor.shape, tensor.stride()))  # SymInt is unhashable


def _decompose(xs: Sequence[Tensor], ys: Sequence[Tensor], weight: Any) -> None:
    add_sources_to_cache_key()
    pairs: dict[Hashable, tuple[Tensor, Tensor]] = {}
    for index, (x, y) in enumerate(zip(xs, ys, strict=True)):
        try:
            _check_strided(x=x, y=y)
            check_inplace_operands(x, y, weight)
        except RuntimeError as error:
            raise RuntimeError(f"{error} (at position {index} of the lists)") from None
        pairs.setdefault((_get_view_key(x), _get_view_key(y)), (x, y))
    for x, y in pairs.values():
        lerp_(x, y, weight)


def _check_strided(**tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if tensor.is_nested or tensor.layout is not torch.strided:
            kind = "nested" if tensor.is_nested else tensor.layout
            raise RuntimeError(f"lerp_: {name} is a {kind} tensor; expected a strided one")


_operator = define_decomposed_op(
    "lerp_lists_(Tensor(a!)[] xs, Tensor[] ys, Tensor weight) -> ()",
    "lerp_lists_.Scalar(Tensor(a!)[] xs, Tensor[] ys, Scalar weight) -> ()",
    body=_decompose,
)


def _check_tensors(**lists: Sequence[Any]) -> None:
    for name, tensors in lists.items():
        for index, tensor in enumerate(tensors):
            if not isinstance(tensor, Tensor):
                raise TypeError(
                    f"lerp_: {name}[{index}] is a {type(tensor).__name__}; expected a tensor"
                )


def lerp_lists_(xs: Any, ys: Any, weight: Any) -> Any:
    """`xs` is one of COLLECTIONS."""
    if not isinstance(xs, LISTS):
        raise TypeError(
            f"lerp_: x is a {type(xs).__name__}; expected a tensor or a list of them, "
            "such as a model's parameters() or a dict's values()"
        )
    if not isinstance(ys, LISTS):
        raise TypeError(f"lerp_: x is a list but y is a {type(ys).__name__}; expected two lists")
    xs, ys = (items if isinstance(items, list | tuple) else list(items) for items in (xs, ys))
    if len(xs) != len(ys):
        raise RuntimeError(f"lerp_: x has {len(xs)} tensors but y has {len(ys)}; expected as many")
    weight = to_python_number(weight)
    if not isinstance(weight, int | float | torch.SymFloat | Tensor):
        raise TypeError(
            f"lerp_: weight is a {type(weight).__name__}; expected one number or 0-d tensor"
        )
    if isinstance(weight, Tensor) and weight.dim():
        raise RuntimeError(
            f"lerp_: weight has shape {list(weight.shape)}; expected a 0-d tensor for lists"
        )
    is_compiling = is_dynamo_compiling()
    if is_compiling or is_function_mode_active() or not _run_kernel(xs, ys, weight):
        _check_tensors(x=xs, y=ys)
        # Dynamo cannot query a tensor's storage. AOTAutograd traces the operator's body later.
        (_operator if is_compiling else _decompose)(xs, ys, weight)
    return xs
