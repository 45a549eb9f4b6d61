"""Quantizes and decodes a few rows at a time.

The reference makes many temporaries of its input's size. Blocks are independent, so working in
chunks bounds that memory and changes no bit.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from samebits import registry
from samebits.api.quantize import dequantize, quantize
from samebits.arrays import HostArray
from samebits.backend import Backend
from samebits.encoding import Encoding
from samebits.errors import ArgumentError
from samebits.files.checkpoint import Tensor
from samebits.layout import Layout
from samebits.tensor import QuantizedTensor

HOST_ELEMS = 2**19
DEVICE_ELEMS = 2**24
# No format's scale overflows below this magnitude.
_SAFE = float(np.finfo(np.float16).max)


def _split(w: QuantizedTensor, elems: int) -> Iterator[tuple[slice, QuantizedTensor]]:
    """Runs of the flattened elements, each with a view of its part of the planes."""
    encoding, (rows, columns) = w.layout.encoding, w.layout.matrix
    blocks = encoding.format.blocks
    if blocks.size == "tensor" or rows * columns <= elems:
        yield slice(0, rows * columns), w
    elif blocks.span == "flat":
        step = max(elems // w.layout.block_elems, 1) * w.layout.block_elems
        for start in range(0, rows * columns, step):
            stop = min(start + step, rows * columns)
            before, after = (Layout.of(encoding, (end,)).planes for end in (start, stop))
            planes = {n: p[before[n].shape[0] : after[n].shape[0]] for n, p in w.planes.items()}
            yield slice(start, stop), _view(w, (stop - start,), planes)
    else:
        step = max(elems // columns, 1)
        for start in range(0, rows, step):
            stop = min(start + step, rows)
            planes = {
                name: p
                if encoding.planes[name].per == "column"
                else p.reshape(rows, -1)[start:stop]
                for name, p in w.planes.items()
            }
            yield slice(start * columns, stop * columns), _view(w, (stop - start, columns), planes)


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
    """Refuses what would decode to NaN, which in a model is never wanted."""
    format, flat = encoding.format.name, x.reshape(-1)
    w = QuantizedTensor.empty(format, x.shape, dtype=x.dtype, **encoding.params)
    for run, part in _split(w, _chunk_elems(backend)):
        wide = flat[run].astype(np.float32, copy=False)
        peak = np.maximum(wide.max(initial=0), -wide.min(initial=0))
        if not np.isfinite(peak):
            raise bad_value(~np.isfinite(wide), wide, run, x.shape)
        quantize(flat[run].reshape(part.shape), format, backend=backend, out=part)
        if peak > _SAFE and np.isnan(dequantize(part, "float32", backend=backend)).any():
            raise ArgumentError(
                f"it holds a magnitude of {peak:g}, too large for {format}'s scales"
            )
    return w


def bad_value(bad: HostArray, values: HostArray, run: slice, shape: tuple[int, ...]) -> Exception:
    first = int(bad.argmax())
    index = [int(i) for i in np.unravel_index(run.start + first, shape)]
    what = "NaN" if np.isnan(values[first]) else "an infinity"
    return ArgumentError(f"it holds {what} at {index}")


def values(tensor: Tensor, backend: str | Backend | None) -> Iterator[tuple[slice, HostArray]]:
    """Runs of the flattened elements, with their values: as f32, if they were quantized."""
    if isinstance(tensor, QuantizedTensor):
        for run, part in _split(tensor, _chunk_elems(backend)):
            yield run, dequantize(part, "float32", backend=backend).reshape(-1)
        return
    flat = tensor.reshape(-1)
    for start in range(0, flat.size, HOST_ELEMS):
        run = slice(start, start + HOST_ELEMS)
        yield run, flat[run]


def decode(tensor: Tensor, backend: str | Backend | None) -> HostArray:
    """A quantized tensor as f32, the only dtype that holds all its values. Others as they are."""
    if not isinstance(tensor, QuantizedTensor):
        return tensor
    floats = np.empty(tensor.shape, np.float32)
    for run, part in values(tensor, backend):
        floats.reshape(-1)[run] = part
    return floats
