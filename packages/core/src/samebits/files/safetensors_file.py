"""The safetensors container.

The `safetensors` package has the last word on a header. It cannot say which tensor is at fault,
keeps a file mapped, and writes only from memory, so the bytes are moved here.
"""

import json
import struct
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from samebits import dtypes
from samebits.arrays import HostArray
from samebits.errors import ArgumentError, FileError
from samebits.files import jsons
from samebits.files.faults import blame, need
from samebits.files.stored import (
    MOST_HEADER_BYTES,
    Source,
    Stored,
    is_shape,
    raw_bytes,
    shape_fault,
)
from samebits.layout import Extent, ceil_div

_DTYPES = {
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    "BF16": "bfloat16",
    "BOOL": "bool",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
}
_TAGS = {name: tag for tag, name in _DTYPES.items()}
_NOTES = "__metadata__"
_LENGTH = struct.Struct("<Q")
_ALIGNMENT = 8
# Bounds on what one array adds to a header besides its tensor's name, and on the notes.
_RECORD_BYTES, _NOTES_BYTES = 192, 4096


def read(path: Path) -> tuple[dict[str, Stored], dict[str, str]]:
    """The arrays of a file, and the notes in its header."""
    with blame(path), path.open("rb") as file:
        source, start = Source.of(path, file), file.read(_LENGTH.size)
        if len(start) < _LENGTH.size:
            raise FileError(path, None, f"the file is truncated: it has {source.size} bytes")
        (length,) = _LENGTH.unpack(start)
        if length > MOST_HEADER_BYTES:
            raise FileError(
                path,
                None,
                f"it is not GGUF, and as safetensors its header would take {length} bytes; the "
                f"limit is {MOST_HEADER_BYTES}",
            )
        if (data := _LENGTH.size + length) > source.size:
            cause = f"the file is truncated: it has {source.size} bytes, and its header {data}"
            raise FileError(path, None, cause)
        header = jsons.parse(file.read(length), path)
    notes = header.pop(_NOTES, None) or {}
    arrays = [_record(source, name, record, data) for name, record in header.items()]
    end = data
    for array in sorted(arrays, key=lambda array: (array.offset, array.end)):
        if array.offset != end:
            raise array.fault(f"it starts at byte {array.offset}; expected {end}")
        array.check_present()
        end = array.end
    package = need("safetensors")
    try:
        with package.safe_open(path, framework="np"):
            return {array.name: array for array in arrays}, notes
    except (package.SafetensorError, OSError) as error:
        raise FileError(path, None, str(error)) from error


def _record(source: Source, name: str, record: Any, data: int) -> Stored:
    match record:
        case {"dtype": str(tag), "shape": shape, "data_offsets": [int(start), int(end)]}:
            pass
        case _:
            raise FileError(source.path, name, "its record needs a dtype, a shape and two offsets")
    if tag not in _DTYPES:
        raise FileError(source.path, name, f"its type {tag} is unknown")
    if not is_shape(shape):
        raise FileError(source.path, name, shape_fault(shape))
    array = Stored(source, name, Extent(tuple(shape), _DTYPES[tag]), data + start)
    if end - start != array.extent.nbytes:
        raise array.fault(
            f"the header gives it {end - start} bytes, but {tag} of shape {array.shape} takes "
            f"{array.extent.nbytes}"
        )
    return array


def header_room(names: Iterable[str]) -> int:
    """Enough bytes for the header: a tensor has up to four arrays, or one and a note."""
    return sum(4 * (len(json.dumps(name)) + _RECORD_BYTES) for name in names)


class Writer:
    """Streams arrays behind room left for the header, which the format lets spaces fill."""

    def __init__(self, file: BinaryIO, late: BinaryIO, room: int) -> None:
        self._file, self._late = file, late
        room = ceil_div(room + _NOTES_BYTES, _ALIGNMENT) * _ALIGNMENT
        self._room = min(room, MOST_HEADER_BYTES)
        self._records: dict[str, dict[str, Any]] = {}
        self._waiting: list[tuple[int, str, int, int]] = []
        self._end = 0
        file.seek(_LENGTH.size + self._room)

    def add(self, name: str, array: HostArray) -> None:
        if name in self._records or name == _NOTES:
            raise ArgumentError(f"the name {name} is taken")
        self._records[name] = {"dtype": _TAGS[dtypes.name_of(array.dtype)], "shape": array.shape}
        # The format allows no gaps, so arrays that would misalign the next one go last.
        if array.nbytes % _ALIGNMENT:
            self._waiting.append((-array.itemsize, name, self._late.tell(), array.nbytes))
            self._late.write(raw_bytes(array))
        else:
            self._append(name, raw_bytes(array))

    def _append(self, name: str, data: bytes | memoryview) -> None:
        self._records[name]["data_offsets"] = [self._end, self._end + len(data)]
        self._end += len(data)
        self._file.write(data)

    def finish(self, notes: Mapping[str, str]) -> None:
        for _, name, offset, size in sorted(self._waiting):
            self._late.seek(offset)
            self._append(name, self._late.read(size))
        header = json.dumps({_NOTES: notes, **self._records}, separators=(",", ":")).encode()
        if len(header) > self._room:
            raise ArgumentError(f"a header of {len(header)} bytes is too large")
        self._file.seek(0)
        self._file.write(_LENGTH.pack(self._room) + header.ljust(self._room))
