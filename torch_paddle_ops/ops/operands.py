"""Checks and conversions that several ops apply to their operands."""

from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from .._compat.core import guard_or_false, is_any_autocast_enabled

Shape = Sequence[int]

HALF_DTYPES = torch.float16, torch.bfloat16
FLOATS = (*HALF_DTYPES, torch.float32, torch.float64)
NUMBERS = frozenset((float, int, bool))
# The order of DType in csrc/core/types.h.
DTYPE_CODES = {dtype: code for code, dtype in enumerate(FLOATS, start=1)}
DTYPES_BY_CODE = dict(enumerate(FLOATS, start=1))
CHANNELS_LAST = dict.fromkeys(("NC", "NCL", "NCHW", "NCDHW"), False) | dict.fromkeys(
    ("NLC", "NHWC", "NDHWC"), True
)


def get_compute_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def get_kernel_dtype(dtype: torch.dtype, result: torch.dtype) -> torch.dtype:
    """The dtype in which a kernel can take an operand: its own, where the kernel converts it."""
    compute = get_compute_dtype(result)
    is_supported = dtype in (torch.float32, compute) or (
        dtype in HALF_DTYPES and compute == torch.float32
    )
    return dtype if is_supported else compute


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Like `to`, but adds no node to a graph if the dtype already matches."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def get_autocast_dtype(x: Tensor) -> torch.dtype | None:
    """Autocast's half type, if autocast is on for x's device and applies to x."""
    if not is_any_autocast_enabled() or x.dtype not in FLOATS[:3]:
        return None
    device = "cuda" if x.is_cuda else "cpu" if x.is_cpu else x.device.type  # which is slow
    has_autocast = device in ("cuda", "cpu") or torch.amp.is_autocast_available(device)
    return (
        torch.get_autocast_dtype(device)
        if has_autocast and torch.is_autocast_enabled(device)
        else None
    )


def does_autocast_promote(x: Tensor) -> bool:
    """Whether autocast has torch.pow and torch.sum give float32 for x. On the CPU it does not."""
    return not x.is_cpu and get_autocast_dtype(x) is not None


def check_float_dtypes(op: str, **dtypes: torch.dtype | None) -> None:
    for name, dtype in dtypes.items():
        if dtype is not None and dtype not in FLOATS:
            raise RuntimeError(
                f"{op}: {name} has dtype {dtype}; expected float16, bfloat16, float32 or float64"
            )


def check_same_device(op: str, x: Tensor, **others: Tensor | None) -> None:
    for name, other in others.items():
        if other is not None and other.device != x.device:
            raise RuntimeError(
                f"{op}: {name} is on device {other.device} but x is on {x.device}; "
                "expected the same device"
            )


def channels_last(op: str, data_format: str) -> bool:
    if data_format not in CHANNELS_LAST:
        raise RuntimeError(
            f"{op}: data_format is {data_format!r}; expected one of {', '.join(CHANNELS_LAST)}"
        )
    return CHANNELS_LAST[data_format]


def is_same_shape(a: Shape, b: Shape) -> bool:
    return len(a) == len(b) and all(guard_or_false(m == n) for m, n in zip(a, b, strict=True))


def broadcast_shape(op: str, **shapes: Shape) -> tuple[int, ...]:
    result = [1] * max(map(len, shapes.values()))
    for shape in shapes.values():
        for axis, size in enumerate(shape, start=len(result) - len(shape)):
            if guard_or_false(size == 1):
                continue
            if guard_or_false(result[axis] == 1):
                result[axis] = size
            elif guard_or_false(size != result[axis]):
                listed = ", ".join(f"{name} {list(shape)}" for name, shape in shapes.items())
                raise RuntimeError(
                    f"{op}: the shapes {listed} do not broadcast; "
                    f"on axis {axis} the sizes must match or be 1"
                )
    return tuple(result)


def to_python_number(value: Any) -> Any:
    """A NumPy scalar as Python's; anything else as it is."""
    if isinstance(value, int | float | Tensor) or not isinstance(value, Real):
        return value
    return int(value) if isinstance(value, Integral) else float(value)


def is_sharded(tensor: Tensor) -> bool:
    """Whether this is a DTensor, without the slow import of that class."""
    return hasattr(tensor, "placements")


def is_host_scalar(tensor: Tensor) -> bool:
    """PyTorch lets a 0-d CPU tensor join tensors on any device."""
    return tensor.dim() == 0 and tensor.is_cpu


def move_scalar_to_device(tensor: Tensor, data: Tensor) -> Tensor:
    """Moves a 0-d CPU tensor to the data's device without synchronizing."""
    if data.is_cpu or not is_host_scalar(tensor):
        return tensor
    return data.new_ones((), dtype=tensor.dtype) * tensor


def make_scalar_tensor(number: float, like: Tensor, dtype: torch.dtype) -> Tensor:
    """A product keeps a symbolic number symbolic, and rounds one that is out of range."""
    return like.new_ones((), dtype=dtype) * number


def broadcast_if_jagged(operand: Tensor, data: Tensor) -> Tensor:
    """torch.where takes jagged values only with a jagged condition, so its source must be one."""
    return torch.ones_like(data) * operand if data.is_nested else operand


def to_strided(grad: Tensor) -> Tensor:
    """A grad_output is sparse after an embedding or a gather that asks for that."""
    return grad if grad.layout is torch.strided else grad.to_dense()


def unsqueeze_trailing(tensor: Tensor, count: int) -> Tensor:
    for _ in range(count):
        tensor = tensor.unsqueeze(-1)
    return tensor


def sum_to(gradient: Tensor, operand: Tensor, trailing_axes: int = 0) -> Tensor:
    """Reduces a full-size gradient to the operand's shape and dtype."""
    summed = gradient.sum_to_size((*operand.shape, *[1] * trailing_axes))
    return cast(summed.reshape(operand.shape), operand.dtype)


def needs_grad(x: Tensor, y: Tensor | None = None, z: Tensor | None = None) -> bool:
    return is_grad_enabled() and (
        x.requires_grad
        or (y is not None and y.requires_grad)
        or (z is not None and z.requires_grad)
    )


def make_output_mask(first: bool, second: bool, third: bool = False) -> int:
    return first + 2 * second + 4 * third
