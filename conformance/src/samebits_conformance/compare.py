"""Compares raw bytes, and says where they differ."""

import math
from collections.abc import Mapping

import numpy as np

from samebits import arrays
from samebits.arrays import Array, HostArray
from samebits.backend import Backend
from samebits_conformance.source import as_bits

_CHUNK_ELEMS = 1 << 25


def difference(actual: Mapping[str, HostArray], expected: Mapping[str, HostArray]) -> str | None:
    """The first of the `expected` arrays that `actual` does not equal, described."""
    for name, wanted in expected.items():
        got = actual[name]
        if arrays.extent(got) != arrays.extent(wanted):
            return f"{name} is {arrays.extent(got)}, expected {arrays.extent(wanted)}"
        wrong = np.flatnonzero(as_bits(got) != as_bits(wanted))
        if wrong.size:
            where = tuple(int(i) for i in np.unravel_index(wrong[0], got.shape or (1,)))
            return (
                f"{name} differs in {wrong.size} of {got.size} elements, first at {where}: "
                f"{_show(got, wrong[0])}, expected {_show(wanted, wrong[0])}"
            )
    return None


def periodic_difference(
    backend: Backend, actual: Mapping[str, Array], periods: Mapping[str, HostArray]
) -> str | None:
    """The same for device arrays that should repeat `periods`, fetched a chunk at a time."""
    for name, period in periods.items():
        count = math.prod(actual[name].shape)
        chunk = np.tile(period.ravel(), max(min(count, _CHUNK_ELEMS) // period.size, 1))
        for start in range(0, count, chunk.size):
            size = min(chunk.size, count - start)
            got = backend.download(arrays.view(actual[name], (size,), (1,), start))
            label = f"{name}[{start}:{start + size}]"
            if found := difference({label: got}, {label: chunk[:size]}):
                return found
    return None


def _show(array: HostArray, index: int) -> str:
    return f"{int(as_bits(array).flat[index]):#0{2 + 2 * array.itemsize}x} ({array.flat[index]})"
