"""ggml's types without kernels. Their bytes can be copied, and some can be decoded."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Mapping

import numpy as np

from samebits import spec
from samebits.arrays import Extent, HostArray
from samebits.backend import Backend
from samebits.errors import ArgumentError
from samebits.files import chunks
from samebits.files.checkpoint import Checkpoint, Entry, Foreign
from samebits.files.faults import need
from samebits.files.stored import Stored
from samebits.formats.encoding import Encoding
from samebits.formats.layout import Layout


def extent(code: int, shape: tuple[int, ...], room: int) -> Extent:
    """A type that the package does not know takes all the `room` up to the next tensor."""
    if (sizes := need("gguf").GGML_QUANT_SIZES.get(code)) is None:
        return Extent((room,), "uint8")
    if not shape or shape[-1] % sizes[0]:
        raise ArgumentError(f"shape is {shape}; its type needs rows in multiples of {sizes[0]}")
    return Extent((*shape[:-1], shape[-1] // sizes[0] * sizes[1]), "uint8")


def entry(format: str, code: int, shape: tuple[int, ...], array: Stored) -> Entry:
    def read() -> HostArray:
        if not math.prod(shape):
            return np.zeros(shape, np.float32)
        if format not in spec.load().read_only.formats:
            raise array.fault(f"its type is {format}, which samebits can copy but not decode")
        gguf = need("gguf")
        with np.errstate(all="ignore"):
            return gguf.dequantize(array.read(), gguf.GGMLQuantizationType(code))

    own, size = Foreign(format, code, array.read), array.extent.nbytes
    return Entry(shape, "float32", read, array.source.path, stored_bytes=size, foreign=own)


def converted(source: Checkpoint, backend: str | Backend | None) -> Checkpoint:
    """For a loader: each such matrix becomes a format that multiplies, when it is read."""
    entries, changes = dict(source._entries), set[str]()
    for name, old in source._entries.items():
        if old.foreign is not None:
            encoding = _target(old) if len(old.shape) > 1 else None
            read = functools.partial(_encoded, old, encoding, backend) if encoding else old.read
            entries[name] = dataclasses.replace(
                old, read=read, encoding=encoding, stored_bytes=None, foreign=None
            )
            changes.add(f"{old.format} to {entries[name].format}")
    if changes:
        growth = _nbytes(entries) / max(_nbytes(source._entries), 1)
        warnings.warn(
            "samebits has no kernels for some of this file's types, and converts "
            f"{', '.join(sorted(changes))}; the weights then take {growth:.2f} times its size",
            stacklevel=3,
        )
    return source._derive(entries, source.layout, source.metadata)


def _nbytes(entries: Mapping[str, Entry]) -> int:
    return sum(each.nbytes for each in entries.values())


def _target(old: Entry) -> Encoding | None:
    rule = spec.load().read_only
    every = (Encoding.of(name, {}) for name in rule.targets)
    fitting = [each for each in every if old.shape[-1] % (each.block_elems or 1) == 0]
    least = old.nbytes + old.elems * rule.more_bits / 8
    enough = (each for each in fitting if Layout.of(each, old.shape).nbytes >= least)
    return next(enough, fitting[-1] if fitting else None)


def _encoded(old: Entry, encoding: Encoding, backend: str | Backend | None) -> object:
    return chunks.encode(old.read(), encoding, backend)
