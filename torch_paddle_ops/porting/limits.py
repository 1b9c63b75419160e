"""Bounds the time and memory that reading a checkpoint takes."""

import codecs
import os
from collections.abc import Iterator
from typing import IO

from .errors import CheckpointError

# A state dict takes about 30 opcodes per array.
MAX_BASE_OPCODES = 1_000_000
BYTES_PER_EXTRA_OPCODE = 256
MAX_NAME_LENGTH = 1024
MAX_DIMENSIONS = 64  # as in NumPy
MAX_NESTING_DEPTH = 100
MAX_NON_STRING_KEYS = 2**15  # their hashes can be chosen to collide, which takes quadratic time
MAX_STATE_DICTS = 1000  # each is compared with the whole model
_CHUNK_BYTES = 2**16


class BoundedReader:
    """Reads a file from its current position, and counts the work that its contents cause."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, start = file, file.tell()
        file.seek(0, os.SEEK_END)
        self._size = self._unread_bytes = file.tell() - start
        file.seek(start)
        self._max_opcodes = MAX_BASE_OPCODES + self._size // BYTES_PER_EXTRA_OPCODE
        self._array_bytes = self.opcode_count = 0

    def read(self, size: int) -> bytes | bytearray:
        """Exactly `size` bytes. A large result is writable, so that a tensor needs no copy."""
        if not 0 <= size <= self._unread_bytes:
            raise EOFError(f"expected {size} bytes, but {self._unread_bytes} remain")
        self._unread_bytes -= size
        data = self._file.read(size if size < _CHUNK_BYTES else _CHUNK_BYTES)
        if len(data) == size:
            return data
        buffer, offset = bytearray(size), 0
        while data:
            buffer[offset : offset + len(data)] = data
            offset += len(data)
            data = self._file.read(min(size - offset, _CHUNK_BYTES))
        if offset < size:
            raise EOFError(f"expected {size} bytes, but read {offset}")
        return buffer

    def read_text(self, size: int) -> str:
        """Decodes `size` bytes of UTF-8 in chunks, which halves the peak memory for long text."""
        sizes = (min(size - offset, _CHUNK_BYTES) for offset in range(0, size, _CHUNK_BYTES))
        chunks = map(bytes, map(self.read, sizes))
        return "".join(codecs.iterdecode(chunks, "utf-8", "surrogatepass"))

    def read_text_line(self, encoding: str) -> str:
        """Decodes a line of any length in chunks. Protocol 0 writes an array's data as one."""
        return "".join(codecs.iterdecode(self._iterate_line_chunks(), encoding))

    def readline(self) -> bytes:
        line = self._read_line_chunk(MAX_NAME_LENGTH + 1)
        if line.endswith(b"\n"):
            return line
        if self._unread_bytes:
            raise ValueError(f"expected a newline within {MAX_NAME_LENGTH} bytes")
        raise EOFError("expected a newline")

    def _iterate_line_chunks(self) -> Iterator[bytes]:
        while not (chunk := self._read_line_chunk(_CHUNK_BYTES)).endswith(b"\n"):
            if not chunk:
                raise EOFError("expected a newline")
            yield chunk
        yield chunk[:-1]

    def _read_line_chunk(self, max_size: int) -> bytes:
        chunk = self._file.readline(max_size)
        self._unread_bytes -= len(chunk)
        return chunk

    def count_opcodes(self, count: int) -> None:
        """Each element that a call copies and each token of a JSON header also counts as one."""
        self.opcode_count += count
        if self.opcode_count > self._max_opcodes:
            raise CheckpointError(
                f"exceeds the limit of {self._max_opcodes} opcodes for a file of {self._size} "
                "bytes; save the model's state_dict() on its own"
            )

    def count_array_bytes(self, count: int) -> None:
        """Through the memo, any number of arrays could each copy the same bytes."""
        self._array_bytes += count
        if self._array_bytes > self._size:
            raise CheckpointError(f"has arrays that total more than its own {self._size} bytes")
