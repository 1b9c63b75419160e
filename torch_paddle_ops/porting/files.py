"""Detects the format of a file that paddle.save wrote, and reads it without Paddle or NumPy."""

import json
import operator
from typing import IO, Any

from .arrays import Array, Dtype
from .errors import CheckpointError
from .limits import MAX_NAME_LENGTH, BoundedReader
from .unpickler import Unpickler, set_items
from .values import ValueConverter

# Protocols 0 and 1 have no header, and start with the opcode of a container or a global.
_PICKLE_PREFIXES = (b"\x80", b"(", b"}", b"]", b"c")


def _read_safetensors(reader: BoundedReader) -> dict[str, Array]:
    text = reader.read(int.from_bytes(reader.read(8), "little"))
    reader.count_opcodes(sum(map(text.count, b"[{,:")))
    header = json.loads(text)
    header.pop("__metadata__", None)
    offsets = {
        key: tuple(map(operator.index, entry["data_offsets"])) for key, entry in header.items()
    }
    arrays: dict[str, Array] = {}
    position = 0
    for key in sorted(offsets, key=offsets.__getitem__):
        start, end = offsets[key]
        if start != position:
            raise ValueError(f"expected an array at offset {position}")
        entry, position = header[key], end
        array = Array(reader.read(end - start), Dtype(entry["dtype"]), entry["shape"])
        set_items(arrays, [key, array])
    return arrays


def _peek_prefix(file: IO[bytes]) -> bytes:
    start = file.tell()
    prefix = file.read(9)
    file.seek(start)
    return prefix


def is_safetensors(file: IO[bytes]) -> bool:
    return _peek_prefix(file)[4:] == b"\0\0\0\0{"


def _read_stubs(file: IO[bytes], reader: BoundedReader) -> Any:
    if is_safetensors(file):
        return _read_safetensors(reader)
    if (prefix := _peek_prefix(file)).startswith(_PICKLE_PREFIXES):
        return Unpickler(reader).load()
    if not prefix:
        start = file.tell()
        raise CheckpointError(f"has no data after position {start}" if start else "is empty")
    raise CheckpointError(
        f"starts with {prefix!r}, so paddle.save did not write it from a state dict. "
        "The .pdiparams file of an inference model has no layer names"
    )


def read_checkpoint(file: IO[bytes]) -> Any:
    """The file's contents, with a CPU tensor in Paddle's layout for each array."""
    try:
        reader = BoundedReader(file)
        return ValueConverter(reader).convert_value(_read_stubs(file, reader))
    except (CheckpointError, OSError):
        raise
    except MemoryError as error:
        raise CheckpointError("holds more than fits in memory") from error
    except EOFError as error:
        raise CheckpointError(
            f"is a truncated file ({error}): download or save it again"
        ) from error
    except Exception as error:  # a malformed structure fails in whichever operation uses it
        detail = str(error).partition("\n")[0][: 2 * MAX_NAME_LENGTH]
        raise CheckpointError(f"is corrupt ({type(error).__name__}: {detail})") from error
