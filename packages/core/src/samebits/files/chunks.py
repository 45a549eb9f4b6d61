"""Quantizes and decodes a few rows at a time.

The reference makes many temporaries of its input's size. Working in chunks bounds that memory, and
changes no bit.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from samebits import arrays
from samebits.arrays import Extent, HostArray
from samebits.backend import Backend, registry
from samebits.errors import ArgumentError
from samebits.files.checkpoint import Tensor
from samebits.formats import stacks
from samebits.formats.encoding import Encoding
from samebits.formats.layout import Layout, ceil_div
from samebits.ops import nesting
from samebits.ops.call import Call
from samebits.ops.quantize import dequantize, quantize
from samebits.ops.tensor import QuantizedTensor

HOST_ELEMS = 2**19
DEVICE_ELEMS = 2**24
# No format's scale overflows below this magnitude.
_SAFE = float(np.finfo(np.float16).max)


def _split(w: QuantizedTensor, elems: int) -> Iterator[tuple[slice, QuantizedTensor]]:
    """Chunks of the flattened elements, each with a view of its part of the planes."""
    blocks, size = w.layout.encoding.format.blocks, math.prod(w.shape)
    if blocks.size == "tensor" or size <= elems:
        return iter([(slice(0, size), w)])
    return _split_flat(w, elems) if blocks.span == "flat" else _split_rows(w, elems)


def _split_flat(w: QuantizedTensor, elems: int) -> Iterator[tuple[slice, QuantizedTensor]]:
    encoding, size = w.layout.encoding, math.prod(w.shape)
    unit = stacks.granule(w.layout)
    step = max(elems // unit, 1) * unit
    for start in range(0, size, step):
        stop = min(start + step, size)
        before, after = (Layout.of(encoding, (end,)).planes for end in (start, stop))
        planes = {
            name: p
            if encoding.planes[name].per == "tensor"
            else p[before[name].shape[0] : after[name].shape[0]]
            for name, p in w.planes.items()
        }
        yield slice(start, stop), _view(w, (stop - start,), planes)


def _split_rows(w: QuantizedTensor, elems: int) -> Iterator[tuple[slice, QuantizedTensor]]:
    """Blocks that span rows start afresh in each matrix of a stack, so no chunk leaves one."""
    encoding, (rows, columns) = w.layout.encoding, w.layout.matrix
    block_rows = encoding.format.blocks.rows
    height = w.shape[-2] if block_rows > 1 else rows
    step = max(elems // (columns * block_rows), 1) * block_rows
    for index, start in itertools.product(range(rows // height), range(0, height, step)):
        stop, planes = min(start + step, height), dict(w.planes)
        for name, plane in encoding.planes.items():
            if plane.per != "column":
                unit = block_rows if plane.per == "block" else 1
                by_matrix = planes[name].reshape(rows // height, ceil_div(height, unit), -1)
                planes[name] = by_matrix[index, start // unit : ceil_div(stop, unit)]
        first = (index * height + start) * columns
        part = _view(w, (stop - start, columns), planes)
        yield slice(first, first + math.prod(part.shape)), part


def _view(w: QuantizedTensor, shape: tuple[int, ...], planes: dict[str, Any]) -> QuantizedTensor:
    layout = Layout.of(w.layout.encoding, shape)
    shaped = {name: planes[name].reshape(extent.shape) for name, extent in layout.planes.items()}
    return QuantizedTensor(layout, w.dtype, shaped, w._groups)


def check_backend(backend: str | Backend | None) -> None:
    """A named backend runs or raises, and should raise before any work is done."""
    if backend is not None:
        registry.devices(registry.get_backend(backend))


def _chunk_elems(backend: str | Backend | None) -> int:
    fast = backend is not None and registry.devices(registry.get_backend(backend))[0].is_accelerator
    return DEVICE_ELEMS if fast else HOST_ELEMS


def encode(x: HostArray, encoding: Encoding, backend: str | Backend | None) -> QuantizedTensor:
    """Quantizes x, and refuses what would decode to NaN, which a model never wants."""
    if encoding.nested is not None:
        return _nest(encode(x, encoding.unnested, backend), encoding, backend)
    format, flat = encoding.format.name, x.reshape(-1)
    w = QuantizedTensor.empty(format, x.shape, dtype=x.dtype, **encoding.params)
    parts = list(_split(w, _chunk_elems(backend)))
    peaks = [_peak(flat, chunk, x.shape) for chunk, _ in parts]
    for (chunk, part), peak in zip(parts, peaks, strict=True):
        if "row_scale" in encoding.fields and len(parts) > 1:
            _quantize_under(max(peaks), flat[chunk].reshape(part.shape), part, backend)
        else:
            quantize(flat[chunk].reshape(part.shape), format, backend=backend, out=part)
        if peak > _SAFE and not np.isfinite(dequantize(part, "float32", backend=backend)).all():
            raise ArgumentError(
                f"it holds a magnitude of {peak:g}, too large for {format}'s scales"
            )
    return w


def _peak(flat: HostArray, chunk: slice, shape: tuple[int, ...]) -> float:
    floats = flat[chunk].astype(np.float32, copy=False)
    peak = np.maximum(floats.max(initial=0), -floats.min(initial=0))
    if not np.isfinite(peak):
        raise bad_value(~np.isfinite(floats), floats, chunk, shape)
    return float(peak)


def _quantize_under(
    amax: float, rows: HostArray, out: QuantizedTensor, backend: str | Backend | None
) -> None:
    """For a scale that comes from the whole tensor: one more row brings its amax to the chunk."""
    made = quantize(np.vstack([rows, np.full_like(rows[:1], amax)]), out.format, backend=backend)
    for name, plane in out.planes.items():
        plane[...] = made.planes[name][:-1]


def _nest(w: QuantizedTensor, encoding: Encoding, backend: str | Backend | None) -> QuantizedTensor:
    """The rest of quantize.nested. Its offset is a mean of all scales, so it follows the chunks."""
    layout, call = Layout.of(encoding, w.shape), Call(backend, {})
    request = nesting.steps(call, Extent(w.shape, w.dtype), layout)[1]
    call.require(request)
    found = call.alloc_all({name: request.operands[name] for name in ("centered", "offset")})
    call.run(request, {"scales": call.dense(w.planes["absmax"])}, found)
    centered, offset = (call.deliver(array, None, arrays.NUMPY) for array in found.values())
    scales = encode(centered, request.layout.encoding, backend).planes
    planes = {"codes": w.planes["codes"], "absmax": scales["codes"], "nested_offset": offset}
    return QuantizedTensor(layout, w.dtype, {**planes, "nested_absmax": scales["absmax"]})


def bad_value(bad: HostArray, values: HostArray, chunk: slice, shape: tuple[int, ...]) -> Exception:
    first = int(bad.argmax())
    index = [int(i) for i in np.unravel_index(chunk.start + first, shape)]
    what = "NaN" if np.isnan(values[first]) else "an infinity"
    return ArgumentError(f"it holds {what} at {index}")


def check_no_nan(array: HostArray) -> HostArray:
    """Infinities pass, since attention masks are saved with them."""
    for chunk, part in values(array, None):
        if (bad := np.isnan(part)).any():
            raise bad_value(bad, part, chunk, array.shape)
    return array


def values(tensor: Tensor, backend: str | Backend | None) -> Iterator[tuple[slice, HostArray]]:
    """Chunks of the flattened elements, with their values: as f32, if they were quantized."""
    if isinstance(tensor, QuantizedTensor):
        for chunk, part in _split(tensor, _chunk_elems(backend)):
            yield chunk, dequantize(part, "float32", backend=backend).reshape(-1)
        return
    flat = tensor.reshape(-1)
    for start in range(0, flat.size, HOST_ELEMS):
        chunk = slice(start, start + HOST_ELEMS)
        yield chunk, flat[chunk]


def decode(tensor: Tensor, backend: str | Backend | None) -> HostArray:
    """A quantized tensor as f32, the only dtype that holds all its values. Others as they are."""
    if not isinstance(tensor, QuantizedTensor):
        return tensor
    floats = np.empty(tensor.shape, np.float32)
    for chunk, part in values(tensor, backend):
        floats.reshape(-1)[chunk] = part
    return floats
