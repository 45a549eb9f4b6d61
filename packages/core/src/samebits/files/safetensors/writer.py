"""Streams arrays into a safetensors file.

The `safetensors` package writes only once it has all of a file's arrays in memory.
"""

import contextlib
import json
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from samebits.arrays import HostArray, dtypes
from samebits.errors import ArgumentError
from samebits.files.output.staging import writing
from samebits.files.safetensors.reader import DTYPES, LENGTH, NOTES
from samebits.files.stored import MOST_HEADER_BYTES, raw_bytes
from samebits.formats.layout import ceil_div

_TAGS = {name: tag for tag, name in DTYPES.items()}
_ALIGNMENT = 8
# A bound on what one array adds to a header besides its tensor's name.
_RECORD_BYTES = 256
# The Hub's client refuses a header of 25 MB, spaces included. More than this is worth moving the
# data for.
_MOST_PADDING = 1 << 20
_MOVE_BYTES = 16 << 20


class Writer:
    """Writes behind room left for the header, which the format lets spaces fill."""

    def __init__(self, file: BinaryIO, late: BinaryIO, room: int) -> None:
        self._file, self._late = file, late
        self._room = min(ceil_div(room, _ALIGNMENT) * _ALIGNMENT, MOST_HEADER_BYTES)
        self._records: dict[str, dict[str, Any]] = {}
        self._waiting: list[tuple[int, str, int, int]] = []
        self._end = 0
        file.seek(LENGTH.size + self._room)

    def add(self, name: str, array: HostArray) -> None:
        if name == NOTES:
            raise ArgumentError("safetensors reserves this name")
        try:
            name.encode()
        except UnicodeError as error:
            raise ArgumentError("its name is not UTF-8, which safetensors needs") from error
        self._records[name] = {"dtype": _TAGS[dtypes.name_of(array.dtype)], "shape": array.shape}
        # The format allows no gaps, so arrays that would misalign the next one go last.
        if array.nbytes % _ALIGNMENT:
            self._waiting.append((-array.itemsize, name, self._late.tell(), array.nbytes))
            _write(self._late, raw_bytes(array))
        else:
            self._append(name, raw_bytes(array))

    def _append(self, name: str, data: bytes | memoryview) -> None:
        self._records[name]["data_offsets"] = [self._end, self._end + len(data)]
        self._end += len(data)
        _write(self._file, data)

    def finish(self, notes: Mapping[str, str]) -> None:
        for _, name, offset, size in sorted(self._waiting):
            self._late.seek(offset)
            self._append(name, self._late.read(size))
        header = json.dumps({NOTES: notes, **self._records}, separators=(",", ":")).encode()
        if len(header) > self._room:
            raise ArgumentError(f"a header of {len(header)} bytes is too large")
        if self._room - len(header) > _MOST_PADDING:
            self._shrink(ceil_div(len(header), _ALIGNMENT) * _ALIGNMENT)
        self._file.seek(0)
        self._file.write(LENGTH.pack(self._room) + header.ljust(self._room))

    def _shrink(self, room: int) -> None:
        for offset in range(LENGTH.size, LENGTH.size + self._end, _MOVE_BYTES):
            self._file.seek(self._room + offset)
            data = self._file.read(_MOVE_BYTES)
            self._file.seek(room + offset)
            self._file.write(data)
        self._file.truncate(LENGTH.size + room + self._end)
        self._room = room


def _write(file: BinaryIO, data: bytes | memoryview) -> None:
    """Unbuffered, so that a full disk shows at the tensor that met it."""
    file.write(data)
    file.flush()


def record_room(name: str) -> int:
    """Enough of a header for one array that is named after this tensor."""
    return len(json.dumps(name)) + _RECORD_BYTES


@contextlib.contextmanager
def create(path: Path, room: int) -> Iterator[Writer]:
    with (
        writing(path.open("wb+")) as file,
        writing(tempfile.TemporaryFile(dir=path.parent)) as late,
    ):
        yield Writer(file, late, room)
