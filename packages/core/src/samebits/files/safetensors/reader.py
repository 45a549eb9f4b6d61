"""Reads safetensors files.

The `safetensors` package parses and checks the header. It cannot give NumPy a float8 array, so the
bytes are read by offset, as a GGUF's are. Nor do its refusals all say which tensor is at fault, so
a header that it has refused is searched for that.
"""

import struct
from pathlib import Path
from typing import Any, BinaryIO

from samebits.arrays import Extent
from samebits.errors import ArgumentError, FileError
from samebits.files import jsons
from samebits.files.faults import blame, need
from samebits.files.stored import MOST_HEADER_BYTES, Source, Stored, is_shape, shape_fault

DTYPES = {
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    "BF16": "bfloat16",
    "BOOL": "bool",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
}
NOTES = "__metadata__"
LENGTH = struct.Struct("<Q")


def read(path: Path) -> tuple[dict[str, Stored], dict[str, str]]:
    """The arrays of a file, and the notes in its header."""
    package = need("safetensors")
    with blame(path), path.open("rb") as file:
        source = Source.of(path, file)
        try:
            with package.safe_open(path, framework="np") as header:
                slices = {name: header.get_slice(name) for name in header.offset_keys()}
                records = {name: (s.get_dtype(), s.get_shape()) for name, s in slices.items()}
                # The package gives them in a random order, and output must not vary.
                notes = dict(sorted((header.metadata() or {}).items()))
        except package.SafetensorError as error:
            _find_fault(source, file)
            raise ArgumentError(str(error)) from error
        arrays, offset = {}, LENGTH.size + _header_length(source, file)
    for name, (tag, shape) in records.items():
        arrays[name] = _array(source, name, tag, shape, offset)
        offset = arrays[name].end  # The package has checked that there is no gap.
    return arrays, notes


def _array(source: Source, name: str, tag: str, shape: Any, offset: int) -> Stored:
    if tag not in DTYPES:
        raise FileError(source.path, name, f"its type {tag} is unknown")
    if not is_shape(shape):
        raise FileError(source.path, name, shape_fault(shape))
    return Stored(source, name, Extent(tuple(shape), DTYPES[tag]), offset)


def _header_length(source: Source, file: BinaryIO) -> int:
    if source.size < LENGTH.size:
        raise ArgumentError(f"the file is truncated: it has {source.size} bytes")
    (length,) = LENGTH.unpack(file.read(LENGTH.size))
    if length > MOST_HEADER_BYTES:
        raise ArgumentError(
            f"it is not GGUF, and as safetensors its header would take {length} bytes; the limit "
            f"is {MOST_HEADER_BYTES}"
        )
    if (end := LENGTH.size + length) > source.size:
        raise ArgumentError(
            f"the file is truncated: it has {source.size} bytes, and its header {end}"
        )
    return int(length)


def _find_fault(source: Source, file: BinaryIO) -> None:
    header = jsons.parse(file.read(_header_length(source, file)), source.path)
    header.pop(NOTES, None)
    end = file.tell()
    arrays = [_record(source, name, record, end) for name, record in header.items()]
    for array in sorted(arrays, key=lambda array: (array.offset, array.end)):
        if array.offset != end:
            raise array.fault(f"it starts at byte {array.offset}; expected {end}")
        array.check_present()
        end = array.end
    if end < source.size:
        raise ArgumentError(f"it has {source.size} bytes, but its header accounts for {end}")


def _record(source: Source, name: str, record: Any, data: int) -> Stored:
    match record:
        case {"dtype": str(tag), "shape": shape, "data_offsets": [int(start), int(end)]}:
            array = _array(source, name, tag, shape, data + start)
        case _:
            raise FileError(source.path, name, "its record needs a dtype, a shape and two offsets")
    if end - start != array.extent.nbytes:
        raise array.fault(
            f"the header gives it {end - start} bytes, but {tag} of shape {array.shape} takes "
            f"{array.extent.nbytes}"
        )
    return array
