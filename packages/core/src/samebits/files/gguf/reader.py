"""Reads GGUF files. Their quantized types are the spec's ggml formats, matched by name."""

import bisect
import functools
import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from samebits import spec
from samebits.arrays import Extent
from samebits.errors import ArgumentError, FileError
from samebits.files.checkpoint import Checkpoint, Entry
from samebits.files.faults import blame, need
from samebits.files.folders import locate
from samebits.files.gguf import blocks, foreign
from samebits.files.gguf.header import Cursor
from samebits.files.stored import (
    MOST_DIMENSIONS,
    Source,
    Stored,
    check_unchanged,
    is_shape,
    shape_fault,
)
from samebits.formats.encoding import Encoding
from samebits.formats.layout import Layout
from samebits.ops.tensor import QuantizedTensor

LAYOUT = "gguf"
MAGIC = b"GGUF"
_VERSIONS = (2, 3)
_MOST_ALIGNMENT = 2**20
_PLAIN = {
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    "BF16": "bfloat16",
}


def formats() -> tuple[str, ...]:
    own = (name for name, format in spec.load().formats.items() if format.home == "ggml")
    return (*own, blocks.MXFP4)


@functools.cache
def types() -> dict[int, str]:
    """By ggml's code: the name of a dtype or of a format, which the spec may lack."""
    kinds = need("gguf").GGMLQuantizationType
    names = {int(kind): _PLAIN.get(kind.name, kind.name.lower()) for kind in kinds}
    # ggml's NVFP4 has other blocks than the spec's.
    taken = spec.load().formats.keys() - formats()
    return {code: f"ggml_{name}" if name in taken else name for code, name in names.items()}


def alignment_of(metadata: Mapping[str, Any]) -> int:
    value = metadata.get("general.alignment", need("gguf").GGUF_DEFAULT_ALIGNMENT)
    if not isinstance(value, int | np.integer) or not 0 < value <= _MOST_ALIGNMENT:
        value = f"{value!s:.40}"
    elif int(value).bit_count() == 1:
        return int(value)
    raise ArgumentError(
        f"general.alignment is {value}; expected a power of two, at most {_MOST_ALIGNMENT}"
    )


def load(path: Path, named: Path) -> Checkpoint:
    """`named` is the file or its folder, as the user gave it."""
    entries, metadata, source = _read(path)
    count, sources = metadata.get("split.count", 1), [source]
    if isinstance(count, np.integer) and count > 1:
        files, entries = locate.shards(path), {}
        if len(files) != count:
            cause = f"it is one of {count} shards, but is not named NAME-00001-of-{count:05}.gguf"
            raise FileError(path, None, cause)
        for file in files:
            if not file.exists():
                raise FileError(file, None, "this shard is missing")
            more, keys, source = _read(file)
            sources.append(source)
            for name in more.keys() & entries.keys():
                raise FileError(file, name, "another shard holds it too")
            entries |= more
            metadata = keys if file == files[0] else metadata
        if not np.array_equal(total := metadata.get("split.tensors.count", 0), len(entries)):
            raise FileError(path, None, f"its shards hold {len(entries)} tensors; expected {total}")
    kept = {key: value for key, value in metadata.items() if not key.startswith("split.")}
    check_unchanged(sources)
    return Checkpoint(entries, LAYOUT, kept, named, files=[each.path for each in sources])


def _read(path: Path) -> tuple[dict[str, Entry], dict[str, Any], Source]:
    with blame(path), path.open("rb") as file:
        source = Source.of(path, file)
        cursor = Cursor(file, source.size)
        if (magic := cursor.take(len(MAGIC))) != MAGIC:
            raise ArgumentError(f"it starts with {magic!r}; expected {MAGIC!r}")
        if (version := cursor.integer(4)) not in _VERSIONS:
            raise ArgumentError(f"its version is {version}; expected 2 or 3, little-endian")
        tensors, keys = cursor.count("tensors"), cursor.count("keys")
        metadata = {}
        for _ in range(keys):
            if (key := cursor.string()) in metadata:
                raise ArgumentError(f"the key {key} occurs twice")
            metadata[key] = cursor.value(key)
        records = {}
        for _ in range(tensors):
            with blame(path, name := cursor.string()):
                if name in records:
                    raise ArgumentError("it occurs twice")
                rank = cursor.count("dimensions", MOST_DIMENSIONS, 4)
                shape = tuple(cursor.integer(8) for _ in range(rank))[::-1]
                records[name] = shape, cursor.integer(4), cursor.integer(8)
        alignment = alignment_of(metadata)
    data = cursor.position + -cursor.position % alignment
    entries, arrays = {}, []
    starts = sorted(offset for *_, offset in records.values())
    for name, (shape, code, offset) in records.items():
        with blame(path, name):
            if offset % alignment:
                raise ArgumentError(f"its offset {offset} is not a multiple of {alignment}")
            later = starts[(index := bisect.bisect(starts, offset)) : index + 1]
            room = max(min([*later, source.size - data]) - offset, 0)
            entries[name], array = _entry(source, name, shape, code, data + offset, room)
        arrays.append(array)
    arrays.sort(key=lambda array: (array.offset, array.end))
    # Like llama.cpp, take no gap beyond the padding: it means that a shape or a type is wrong.
    for array, after in itertools.pairwise(arrays):
        if not 0 <= after.offset - array.end < alignment:
            raise array.fault(
                f"its shape and type take {array.extent.nbytes} bytes, but the header gives it "
                f"{after.offset - array.offset}"
            )
    for array in arrays:
        array.check_present()
    return entries, metadata, source


def _entry(
    source: Source, name: str, shape: tuple[int, ...], code: int, offset: int, room: int
) -> tuple[Entry, Stored]:
    if not is_shape(shape):
        raise ArgumentError(shape_fault(shape))
    if (kind := types().get(code, f"type_{code}")) in _PLAIN.values():
        array = Stored(source, name, Extent(shape, kind), offset)
        return array.entry(), array
    if kind not in formats():
        array = Stored(source, name, foreign.extent(code, shape, room), offset)
        return foreign.entry(kind, code, shape, array), array
    layout = Layout.of(Encoding.of(kind, {}), shape)
    array = Stored(source, name, blocks.extent(layout), offset)

    def read() -> QuantizedTensor:
        return blocks.unpack(layout, array.read())

    return Entry(shape, "float32", read, source.path, layout.encoding), array
