"""Converts the unpickler's stubs to tensors and built-in values, and applies Paddle's tables."""

from typing import Any

from torch import Tensor

from .arrays import Array, Dtype, Latin1Bytes, are_equal, convert_array, convert_dtype, join_arrays
from .errors import CheckpointError
from .limits import MAX_NAME_LENGTH, MAX_NESTING_DEPTH, MAX_NON_STRING_KEYS, BoundedReader
from .unpickler import UnhashedKey, UnhashedSet, check_type, get_type_name

_NAME_TABLE = "StructuredToParameterName@@"
_SPLIT_TABLE = "UnpackBigParamInfor@@"
# An attribute of the tensor, unlike an entry of the dict, survives renaming and filtering keys.
_NAME_ATTRIBUTE = "_paddle_name"
_IN_PROGRESS = object()


def get_parameter_name(tensor: Tensor) -> str:
    """Paddle's name of the parameter, such as "linear_0.w_0", or "" if the file has none."""
    return getattr(tensor, _NAME_ATTRIBUTE, "")


def _set_parameter_name(value: Any, name: Any) -> None:
    if isinstance(value, Tensor) and isinstance(name, str) and len(name) <= MAX_NAME_LENGTH:
        setattr(value, _NAME_ATTRIBUTE, name)


def _is_named_array(value: Any) -> bool:
    """Outside a flat state dict, Paddle saves a tensor as (name, array)."""
    is_pair = type(value) is tuple and len(value) == 2
    return is_pair and type(value[0]) is str and type(value[1]) is Array and not value[1].is_scalar


class ValueConverter:
    """Converts each object once, however many references to it the pickle has."""

    def __init__(self, reader: BoundedReader) -> None:
        self._reader = reader
        self._converted: dict[int, Any] = {}  # by id; the caller keeps the stubs alive
        self._deduplicated: dict[Tensor, Tensor] = {}
        self._non_string_key_count = 0

    def convert_value(self, value: Any, key: str = "", depth: int = 0) -> Any:
        """`key` is the innermost string key above `value`, for error messages."""
        if value is None or isinstance(value, str | bytes | int | float):
            return value
        if depth >= MAX_NESTING_DEPTH:
            raise CheckpointError(f"exceeds the limit of {MAX_NESTING_DEPTH} levels of nesting")
        if id(value) not in self._converted:
            self._converted[id(value)] = _IN_PROGRESS
            self._converted[id(value)] = self._convert_object(value, key, depth + 1)
        if self._converted[id(value)] is _IN_PROGRESS:
            raise CheckpointError(f"holds a {get_type_name(value)} that contains itself")
        return self._converted[id(value)]

    def _convert_object(self, value: Any, key: str, depth: int) -> Any:
        if isinstance(value, Array):
            return convert_array(value, key, self._reader)
        if isinstance(value, Dtype):
            return convert_dtype(value, key)
        if isinstance(value, Latin1Bytes):
            self._reader.count_array_bytes(len(value.text))
            return value.text.encode("latin-1")
        if isinstance(value, bytearray):  # the reader's type for long bytes
            return bytes(value)
        if isinstance(value, dict):
            return self._convert_dict(value, key, depth)
        if isinstance(value, UnhashedSet):
            return {self._convert_key(member, depth) for member in value}
        items = [self.convert_value(item, key, depth) for item in check_type(value, list, tuple)]
        if _is_named_array(value):
            _set_parameter_name(items[1], items[0])
            return items[1]
        return type(value)(items)

    def _convert_key(self, stub: Any, depth: int) -> Any:
        """Accepts only keys that are cheap to hash."""
        key = self.convert_value(stub.value if isinstance(stub, UnhashedKey) else stub, "", depth)
        members = key if isinstance(key, tuple) else (key,)
        if not isinstance(key, str):
            self._non_string_key_count += len(members) + isinstance(key, tuple)
        if self._non_string_key_count > MAX_NON_STRING_KEYS:
            raise CheckpointError(
                f"exceeds the limit of {MAX_NON_STRING_KEYS} keys that are not strings"
            )
        if not all(map(_is_scalar_key, members)):
            raise CheckpointError(
                f"has a key of type {get_type_name(key)}; expected None, a number of at most 64 "
                f"bits, a string of at most {MAX_NAME_LENGTH} characters, or a flat tuple of those"
            )
        return key

    def _convert_dict(self, saved: dict[Any, Any], parent_key: str, depth: int) -> dict[Any, Any]:
        stubs = dict(saved)
        names = check_type(stubs.pop(_NAME_TABLE, {}), dict)
        joined = {}
        for key, split in stubs.pop(_SPLIT_TABLE, {}).items():  # protocols 2 and 3, from 1 GiB
            slices = [stubs.pop(check_type(name, str)) for name in split["slices"]]
            shape = split["OriginShape"]
            joined[key] = join_arrays(slices, shape, check_type(key, str), self._reader)
        result = {}
        for key, stub in stubs.items():
            value = self.convert_value(stub, key if isinstance(key, str) else parent_key, depth)
            result[self._convert_key(key, depth)] = value
        if joined:  # Paddle moves the slices to the end, but the name table has the original order
            self._reader.count_opcodes(len(names))
            result |= joined
            result = {key: result[key] for key in names if key in result} | result
        for key, value in result.items():
            _set_parameter_name(value, names.get(key))
        self._share_parameters(result)
        return result

    def _share_parameters(self, state: dict[Any, Any]) -> None:
        """Makes the keys of one parameter share one tensor, as in PyTorch's state dicts."""
        first_by_name: dict[str, Tensor] = {}
        for key, value in state.items():
            if isinstance(value, Tensor) and (name := get_parameter_name(value)):
                first = first_by_name.setdefault(name, value)
                if first is not value:
                    if value not in self._deduplicated:  # distinct parameters can have one name
                        self._deduplicated[value] = first if are_equal(first, value) else value
                    state[key] = self._deduplicated[value]


def _is_scalar_key(key: Any) -> bool:
    if isinstance(key, str | bytes):
        return len(key) <= MAX_NAME_LENGTH
    return (
        key is None or isinstance(key, float) or (isinstance(key, int) and key.bit_length() <= 64)
    )
