"""Checks of the planes that a caller brings."""

import itertools
import operator
from collections.abc import Mapping
from typing import Any

import numpy as np

from samebits import arrays
from samebits.arrays import Array, HostArray, dtypes, striding
from samebits.errors import ArgumentError, DTypeError, ShapeError
from samebits.formats.encoding import Encoding
from samebits.formats.layout import Layout


def check_plane(layout: Layout, name: str, plane: Any) -> Array:
    shape, dtype = extent = layout.planes[name]
    argument, tensor = f"plane {name}", f"{layout.encoding} of shape {layout.shape}"
    if isinstance(plane, bytes | bytearray | memoryview):
        raw = memoryview(plane)
        if raw.nbytes != extent.nbytes:
            raise ShapeError(f"{argument} has {raw.nbytes} bytes; {tensor} needs {extent.nbytes}")
        plane = np.frombuffer(raw if raw.c_contiguous else bytes(raw), dtypes.numpy_dtype(dtype))
    array = arrays.adopt(plane, argument)
    if arrays.dtype(array) == _byte_float(layout.encoding, name):
        array = arrays.as_bytes(array)
    if arrays.dtype(array) != dtype:
        raise DTypeError(f"{argument} is {arrays.dtype(array)}; {tensor} needs {dtype}")
    given = tuple(array.shape)
    if given == shape:
        return array
    record, finest = layout.encoding.planes[name].record, shape
    if record is not None:
        size = max(layout.block_elems // record.elements, 1) * record.bytes
        size = record.bytes if shape[-1] % size else size
        finest = (*shape[:-1], shape[-1] // size, size // record.bytes, record.bytes)
    if not _merges(finest, given):
        raise ShapeError(f"{argument} has shape {given}; {tensor} needs {shape}")
    if not striding.is_dense(array):
        return array.reshape(shape)
    return striding.reshape(array, shape)


def _byte_float(encoding: Encoding, plane: str) -> str | None:
    """The dtype that other libraries give a plane whose bytes are floats."""
    decoder = encoding.format.decoder
    if plane == encoding.fields["scale"].plane:
        return {"ue8m0": "float8_e8m0fnu", "e4m3": "float8_e4m3fn"}.get(decoder.scale)
    if (minifloat := decoder.minifloat) is None or plane != encoding.fields["code"].plane:
        return None
    return f"float8_e{minifloat.exponent_bits}m{minifloat.mantissa_bits}fn"


def _merges(fine: tuple[int, ...], coarse: tuple[int, ...]) -> bool:
    """Whether `coarse` only joins neighbouring dimensions of `fine`. A transpose does not."""
    fine_cuts, coarse_cuts = (
        list(itertools.accumulate(shape, operator.mul, initial=1)) for shape in (fine, coarse)
    )
    return fine_cuts[-1] == coarse_cuts[-1] and set(coarse_cuts) <= set(fine_cuts)


def check_range(planes: Mapping[str, Array], name: str, largest: int) -> HostArray:
    values = arrays.to_numpy(planes[name])
    outside = (values < 0) | (values > largest)
    if outside.any():
        raise ArgumentError(f"plane {name} holds {values[outside][0]}; expected 0 to {largest}")
    return values
