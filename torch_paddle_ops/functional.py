"""The ops with Paddle's positional order and keyword names. Paddle's `name` is ignored.

The norms follow torch.nn.functional instead.
TorchScript compiles only the first branch of each function, and needs a call for each overload.
"""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor
from torch.jit import is_scripting

from .ops.lerp import lerp as _lerp
from .ops.lerp import lerp_ as _lerp_
from .ops.lerp_lists import COLLECTIONS, lerp_lists_
from .ops.norm import batch_norm_prelu as _batch_norm_prelu
from .ops.norm import group_norm_prelu as _group_norm_prelu
from .ops.pow import elementwise_pow as _pow
from .ops.prelu import prelu as _prelu
from .ops.reduce import REDUCE, reduce_as

__all__ = [
    "batch_norm_prelu",
    "group_norm_prelu",
    "lerp",
    "lerp_",
    "max",
    "mean",
    "min",
    "pow",
    "prelu",
    "sum",
]

if TYPE_CHECKING:
    Axis = int | Sequence[int] | Tensor | None
    DType = Any  # torch's or NumPy's, a name, or a Python number type
    _ScriptAxis = Any
    Destination = TypeVar("Destination", bound=Tensor | Iterable[Tensor])
    Source = Tensor | Iterable[Tensor]
else:  # the subset of these types that TorchScript supports
    Axis = _ScriptAxis = int | list[int] | None
    DType = torch.dtype | None
    Destination = Source = Tensor

_PYTHON_TYPES: dict[Any, Any] = {
    bool: torch.bool,
    int: torch.int64,
    float: torch.float64,
    complex: torch.complex128,
}


def prelu(
    x: Tensor,
    weight: Tensor,
    data_format: str = "NCHW",
    name: str | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """x > 0 ? x : weight * x, with one slope, one per channel or one per element of a sample."""
    if is_scripting():
        return torch.ops.paddle_ops.prelu(x, weight, None, data_format, bias)
    else:
        return _prelu(x, weight, None, data_format, bias)


def batch_norm_prelu(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    alpha: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """prelu(batch_norm(x) + residual, alpha), rounded once. Without alpha, no activation."""
    if is_scripting():
        return torch.ops.paddle_ops.batch_norm_prelu(
            x, running_mean, running_var, weight, bias, training, momentum, eps, alpha, residual
        )
    else:
        return _batch_norm_prelu(
            x, running_mean, running_var, weight, bias, training, momentum, eps, alpha, residual
        )


def group_norm_prelu(
    x: Tensor,
    groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    alpha: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """prelu(group_norm(x) + residual, alpha), rounded once. Instance norm is groups = C."""
    if is_scripting():
        return torch.ops.paddle_ops.group_norm_prelu(x, groups, weight, bias, eps, alpha, residual)
    else:
        return _group_norm_prelu(x, groups, weight, bias, eps, alpha, residual)


def lerp(x: Tensor, y: Tensor, weight: Tensor | float, name: str | None = None) -> Tensor:
    """x + weight * (y - x), exact at weights 0 and 1. All three broadcast."""
    if is_scripting():
        if isinstance(weight, Tensor):
            return torch.ops.paddle_ops.lerp(x, y, weight)
        else:
            return torch.ops.paddle_ops.lerp(x, y, weight)
    else:
        return _lerp(x, y, weight)


def lerp_(
    x: Destination, y: Source, weight: Tensor | float, name: str | None = None
) -> Destination:
    """lerp, written into x, which keeps its shape and dtype. Returns x.

    x and y may be two lists, with a number or a 0-d tensor for the weight.
    """
    if is_scripting():
        if isinstance(weight, Tensor):
            torch.ops.paddle_ops.lerp_(x, y, weight)
        else:
            torch.ops.paddle_ops.lerp_(x, y, weight)
    elif isinstance(x, Tensor) or not isinstance(x, COLLECTIONS):
        _lerp_(x, y, weight)
    else:
        return lerp_lists_(x, y, weight)
    return x


def pow(x: Tensor, y: Tensor | int | float, name: str | None = None, axis: int = -1) -> Tensor:
    """x ** y. The lower-rank operand is aligned at `axis`; -1 aligns the trailing axes."""
    if is_scripting():
        if isinstance(y, Tensor):  # noqa: SIM114
            return torch.ops.paddle_ops.elementwise_pow(x, y, axis)
        elif isinstance(y, int):
            return torch.ops.paddle_ops.elementwise_pow(x, y, axis)
        else:
            return torch.ops.paddle_ops.elementwise_pow(x, y, axis)
    else:
        return _pow(x, y, axis)


def _to_axes(axis: Any) -> Any:
    """Converts Paddle's forms of `axis`: None, an int, a tensor, or a list of ints and tensors."""
    if type(axis) is int:
        return (axis,)
    if axis is None:
        return ()
    if not isinstance(axis, (list, tuple)):
        return torch.as_tensor(axis).flatten().tolist()
    if Tensor in map(type, axis):
        return [d.item() if isinstance(d, Tensor) else d for d in axis]
    return axis


def _to_axis_list(axis: _ScriptAxis) -> list[int] | None:
    if isinstance(axis, int):
        return [axis]
    else:
        return axis


def _resolve_dim_alias(op: str, axis: _ScriptAxis, dim: _ScriptAxis) -> _ScriptAxis:
    if axis is not None:
        raise TypeError(f"{op}: both axis and its alias dim are given; expected one")
    return dim


def _to_torch_dtype(dtype: Any) -> Any:
    """Accepts torch dtypes and their names, Python number types, and NumPy dtypes."""
    if isinstance(dtype, torch.dtype):
        return dtype
    if isinstance(dtype, type) and dtype in _PYTHON_TYPES:
        return _PYTHON_TYPES[dtype]
    name = dtype
    if not isinstance(dtype, str):
        import numpy  # optional dependency, installed if the caller has a NumPy dtype

        name = numpy.dtype(dtype).name
    # "int" and "float" are 32 bits in torch and 64 in NumPy. Paddle rejects them too.
    torch_dtype = None if name in ("int", "float") else getattr(torch, name, None)
    if not isinstance(torch_dtype, torch.dtype):
        raise TypeError(
            f"dtype is {dtype!r}; expected a torch.dtype or a name with a size, such as 'float32'"
        )
    return torch_dtype


def sum(
    x: Tensor,
    axis: Axis = None,
    dtype: DType = None,
    keepdim: bool = False,
    name: str | None = None,
    dim: Axis = None,
) -> Tensor:
    """The sum over `axis` (or `dim`), or over everything. With `dtype`, x is cast first."""
    if dim is not None:
        axis = _resolve_dim_alias("sum", axis, dim)
    if is_scripting():
        if dtype is None:
            return torch.ops.paddle_ops.reduce_sum(x, _to_axis_list(axis), keepdim)
        return torch.ops.paddle_ops.reduce_sum(x.to(dtype), _to_axis_list(axis), keepdim).to(dtype)
    elif dtype is None:
        return REDUCE["sum"](x, _to_axes(axis), keepdim)
    else:
        return reduce_as(_to_torch_dtype(dtype), "sum", x, _to_axes(axis), keepdim)


def mean(
    x: Tensor,
    axis: Axis = None,
    keepdim: bool = False,
    name: str | None = None,
    dtype: DType = None,
    dim: Axis = None,
) -> Tensor:
    """The mean over `axis` (or `dim`), or over everything. With `dtype`, x is cast first."""
    if dim is not None:
        axis = _resolve_dim_alias("mean", axis, dim)
    if is_scripting():
        return torch.ops.paddle_ops.reduce_mean(
            x if dtype is None else x.to(dtype), _to_axis_list(axis), keepdim
        )
    elif dtype is None:
        return REDUCE["mean"](x, _to_axes(axis), keepdim)
    else:
        return reduce_as(_to_torch_dtype(dtype), "mean", x, _to_axes(axis), keepdim)


def max(x: Tensor, axis: Axis = None, keepdim: bool = False, name: str | None = None) -> Tensor:
    """The largest values, without indices. Ties share the gradient evenly."""
    if is_scripting():
        return torch.ops.paddle_ops.reduce_max(x, _to_axis_list(axis), keepdim)
    else:
        return REDUCE["max"](x, _to_axes(axis), keepdim)


def min(x: Tensor, axis: Axis = None, keepdim: bool = False, name: str | None = None) -> Tensor:
    """The smallest values, without indices. Ties share the gradient evenly."""
    if is_scripting():
        return torch.ops.paddle_ops.reduce_min(x, _to_axis_list(axis), keepdim)
    else:
        return REDUCE["min"](x, _to_axes(axis), keepdim)
