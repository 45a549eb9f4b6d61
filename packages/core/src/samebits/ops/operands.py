"""Checks of the arguments that several operations share."""

from typing import Any

import numpy as np

from samebits import arrays
from samebits.arrays import Array, Extent, Place, dtypes, striding
from samebits.backend import Backend, Buffers, registry
from samebits.errors import ArgumentError, DTypeError, ShapeError
from samebits.ops.tensor import PreparedWeight, QuantizedTensor


def prefixed(owner: str, buffers: Buffers) -> dict[str, Array]:
    return {f"{owner}.{name}": buffer for name, buffer in buffers.items()}


def present(**buffers: Array | None) -> dict[str, Array]:
    return {name: buffer for name, buffer in buffers.items() if buffer is not None}


def adopted(**values: Any) -> dict[str, Array]:
    return {name: arrays.adopt(value, name) for name, value in present(**values).items()}


def home(buffers: Buffers) -> Place:
    """Where a tensor lives: on the device, if any of its buffers is on one."""
    places = [arrays.place(buffer) for buffer in buffers.values()]
    return next((place for place in places if place.device != arrays.HOST), places[0])


def weight(w: Any, backend: str | Backend | None) -> tuple[str | Backend | None, Buffers]:
    """The backend and the buffers of a quantized operand. A prepared one brings its backend."""
    if isinstance(w, QuantizedTensor):
        return backend, w.planes
    if not isinstance(w, PreparedWeight):
        raise DTypeError(
            f"w is a {type(w).__name__}; expected a QuantizedTensor or a PreparedWeight"
        )
    if backend is None:
        return w._backend, w._parts[0]
    named = registry.get_backend(backend)
    if named.name == w.backend:
        return named, w._parts[0]
    # A program may prepare a tensor with no backend named, and later name that of the data's own
    # library: Triton, or the reference. That runs wherever it can read the prepared buffers.
    if w._unnamed and named.name == registry.own_backend_for(w.device, w._home.framework).name:
        return named if w.folded or w.device == arrays.HOST else w._backend, w._parts[0]
    raise ArgumentError(
        f"backend is {named.name!r}, but w was prepared for {w.backend!r}; "
        "unprepare it and prepare it again"
    )


def check_columns_stay(w: QuantizedTensor | PreparedWeight) -> None:
    """Refuses a g_idx that reorders the columns, which an x that is quantized cannot follow."""
    if w._groups is not None and w._groups.moves_columns:
        raise ArgumentError(
            "x is quantized; the g_idx of w reorders the columns first, so it needs floats"
        )


def result_dtype(dtype: Any, default: str, out: Any) -> Any:
    if dtype is None and out is not None:
        return dtypes.float_name(arrays.adopt(out, "out").dtype, "the dtype of out")
    return default if dtype is None else dtype


def checked_out(out: Any, extent: Any) -> Array | None:
    return None if out is None else check_out(out, extent, "out")


def check_out(out: Any, extent: Extent, argument: str) -> Array:
    """A caller's output array, once it is known that the result can be written there."""
    array = arrays.adopt(out, argument)
    if tuple(array.shape) != extent.shape:
        raise ShapeError(f"{argument} has shape {tuple(array.shape)}; expected {extent.shape}")
    if arrays.dtype(array) != extent.dtype:
        raise DTypeError(f"{argument} is {arrays.dtype(array)}; expected {extent.dtype}")
    if isinstance(out, np.generic) or arrays.is_exotic(out):
        raise DTypeError(f"{argument} cannot be written in place; expected a plain, native array")
    if not arrays.is_writable(array):
        raise ArgumentError(f"{argument} is read-only, requires grad or is an inference tensor")
    if striding.overlaps_itself(array):
        raise ArgumentError(
            f"{argument} has strides {arrays.strides(array)}, so its elements share memory"
        )
    return array
