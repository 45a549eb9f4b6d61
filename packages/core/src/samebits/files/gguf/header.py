"""Reads the values of a GGUF header.

The `gguf` package supplies the type codes. Its reader is not used, since it trusts every count: a
file of 49 bytes can make it allocate without bound. It also takes 160 MiB and seconds for a
vocabulary of 49,152 tokens, and cannot say which tensor is at fault.
"""

import functools
from typing import Any, BinaryIO

import numpy as np

from samebits.errors import ArgumentError
from samebits.files.faults import need
from samebits.files.stored import MOST_HEADER_BYTES

MOST_RECORDS = 2**20
MOST_STRINGS = 2**22


@functools.cache
def value_types() -> dict[int, str]:
    """By code: "string", "array", or the name of a NumPy dtype."""
    return {int(kind): kind.name.lower() for kind in need("gguf").GGUFValueType}


class Cursor:
    """Reads a header, and checks every length before anything of that size is allocated."""

    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file, self._size = file, size
        self.position = 0

    def take(self, count: int) -> bytes:
        self.position += count
        if self.position > MOST_HEADER_BYTES:
            raise ArgumentError(
                f"its header claims a value of {count} bytes; the limit for the whole header is "
                f"{MOST_HEADER_BYTES}"
            )
        if self.position > self._size:
            raise ArgumentError(f"the file is truncated: its {self._size} bytes end in the header")
        return self._file.read(count)

    def integer(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def count(self, what: str, limit: int = MOST_RECORDS, size: int = 8) -> int:
        if (count := self.integer(size)) > limit:
            raise ArgumentError(f"its header claims {count} {what}; the limit is {limit}")
        return count

    def string(self) -> str:
        # Vocabularies hold broken UTF-8, which must come back as it was.
        return self.take(self.integer(8)).decode(errors="surrogateescape")

    def value(self, key: str) -> Any:
        """Numbers come as NumPy's, which keep the width that llama.cpp insists on."""
        kind = self._kind(key)
        if kind == "string":
            return self.string()
        if kind != "array":
            return self._numbers(kind, 1)[0]
        kind = self._kind(key)
        if kind == "array":
            raise ArgumentError(f"the key {key} holds nested arrays, which llama.cpp refuses too")
        if kind == "string":
            return [self.string() for _ in range(self.count("strings", MOST_STRINGS))]
        return self._numbers(kind, self.integer(8))

    def _kind(self, key: str) -> str:
        if (code := self.integer(4)) not in value_types():
            raise ArgumentError(f"the key {key} has the unknown type {code}")
        return value_types()[code]

    def _numbers(self, dtype: str, count: int) -> Any:
        return np.frombuffer(self.take(count * np.dtype(dtype).itemsize), dtype)
