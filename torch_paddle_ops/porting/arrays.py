"""Stubs that record the arguments of NumPy's constructors, and their conversion to tensors."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .errors import CheckpointError, format_value
from .limits import MAX_DIMENSIONS, BoundedReader

# Each dtype's code in NumPy and in safetensors. NumPy has no bfloat16, so Paddle stores its bits.
_CODES = {
    torch.bool: ("b1", "BOOL"),
    torch.uint8: ("u1", "U8"),
    torch.int8: ("i1", "I8"),
    torch.int16: ("i2", "I16"),
    torch.int32: ("i4", "I32"),
    torch.int64: ("i8", "I64"),
    torch.uint32: ("u4", "U32"),  # as in the state of NumPy's random generator
    torch.uint64: ("u8", "U64"),
    torch.bfloat16: ("u2", "BF16", "U16"),
    torch.float16: ("f2", "F16"),
    torch.float32: ("f4", "F32"),
    torch.float64: ("f8", "F64"),
    torch.complex64: ("c8", "C64"),
    torch.complex128: ("c16",),
}
_DTYPES = {code: dtype for dtype, codes in _CODES.items() for code in codes}


@dataclass(slots=True, eq=False, repr=False)
class Dtype:
    code: Any
    is_big_endian: bool = False


@dataclass(slots=True, eq=False, repr=False)
class Latin1Bytes:
    """Protocols 0 to 2 write bytes as Latin-1 text."""

    text: str


@dataclass(slots=True, eq=False, repr=False)
class Array:
    """The fields come from the file unchecked."""

    data: Any = None
    dtype: Any = None
    shape: Any = ()
    is_column_major: bool = False
    is_scalar: bool = False


def convert_array(array: Array, key: str, reader: BoundedReader) -> Tensor | complex:
    """The array as a CPU tensor, or a NumPy scalar as a Python number. Consumes the data."""
    data = _take_data(array, key, reader)
    tensor = _make_tensor(data, convert_dtype(array.dtype, key), array, key, reader)
    if not array.is_scalar:
        return tensor
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).item()


def join_arrays(slices: list[Array], shape: Any, key: str, reader: BoundedReader) -> Tensor:
    """One tensor from flat `slices`, each of which is freed as soon as it is appended."""
    dtypes = {convert_dtype(array.dtype, key) for array in slices}
    if len(dtypes) != 1:
        raise ValueError(f"the slices of {key!r} have {len(dtypes)} dtypes; expected 1")
    data = _take_data(slices[0], key, reader)
    for array in slices[1:]:
        data += _take_data(array, key, reader)
    return _make_tensor(data, dtypes.pop(), Array(shape=shape), key, reader)


def are_equal(first: Tensor, second: Tensor) -> bool:
    """Compares dtypes, shapes and values. NaN equals NaN."""
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    return torch.equal(first, second) or bool(
        ((first == second) | first.isnan() & second.isnan()).all()
    )


def convert_dtype(dtype: Any, key: str) -> torch.dtype:
    if not (isinstance(dtype, Dtype) and isinstance(dtype.code, str)):
        raise ValueError(f"{key!r} has no dtype")
    code = dtype.code
    if dtype.is_big_endian or code not in _DTYPES:
        byte_order = "big-endian " if dtype.is_big_endian else ""
        raise CheckpointError(
            f"holds {key!r} as {byte_order}{format_value(code)}, which is no dtype of Paddle's"
        )
    return _DTYPES[code]


def _take_data(array: Array, key: str, reader: BoundedReader) -> bytearray:
    """Moves the data out of `array`, so that at most one array is in memory twice."""
    convert_dtype(array.dtype, key)  # an array of objects has a list as its data
    data, array.data = array.data, None
    data = data.text if isinstance(data, Latin1Bytes) else data
    if not isinstance(data, str | bytes | bytearray):
        raise ValueError(f"{key!r} has data {format_value(data)}; expected bytes")
    reader.count_array_bytes(len(data))
    if isinstance(data, str):
        data = data.encode("latin-1")
    return data if isinstance(data, bytearray) else bytearray(data)


def _make_tensor(
    data: bytearray, dtype: torch.dtype, layout: Array, key: str, reader: BoundedReader
) -> Tensor:
    shape = layout.shape
    if not (
        isinstance(shape, tuple | list)
        and len(shape) <= MAX_DIMENSIONS
        and all(type(size) is int and 0 <= size < 2**63 for size in shape)
    ):
        raise ValueError(
            f"{key!r} has an invalid shape; expected at most {MAX_DIMENSIONS} sizes in [0, 2**63)"
        )
    reader.count_opcodes(len(shape))
    if len(data) != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"{key!r} has {len(data)} bytes for shape {list(shape)} of {dtype}")
    if not data:
        return torch.empty(shape, dtype=dtype, device="cpu")
    flat = torch.frombuffer(data, dtype=dtype)
    if layout.is_column_major:
        return flat.view(shape[::-1]).permute([*reversed(range(len(shape)))])
    return flat.view(shape)
