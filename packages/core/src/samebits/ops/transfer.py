"""to_device and to_host."""

from collections.abc import Callable
from typing import Any

from samebits import arrays
from samebits.arrays import Array, dtypes
from samebits.backend import Backend, registry
from samebits.errors import DTypeError
from samebits.ops import operands
from samebits.ops.call import Call
from samebits.ops.fold import FoldedActivations
from samebits.ops.tensor import PreparedWeight, QuantizedTensor


def to_device(x: Any, *, backend: str | Backend | None = None, device: Any = None) -> Any:
    """An array or QuantizedTensor on a backend's device; the same memory if it is there already.

    With neither `backend` nor `device`, host data goes to the best accelerator, if there is one.
    """
    buffers = x.planes if isinstance(x, QuantizedTensor | FoldedActivations) else {"x": _adopt(x)}
    on_host = operands.home(buffers).device == arrays.HOST
    if backend is None and device is None and on_host:
        backend = registry.best_backend()
    call = Call(backend, buffers, device)
    # A backend on NumPy reads a host array where it is, so a torch tensor stays one.
    return _map(x, (lambda array: array) if call.place == arrays.NUMPY else call.resident)


def to_host(x: Any) -> Any:
    """An array or QuantizedTensor in NumPy arrays; the same memory if it is on the host already."""
    return _map(x, arrays.to_numpy)


def _adopt(x: Any) -> Array:
    if isinstance(x, PreparedWeight):
        raise DTypeError("x is a PreparedWeight, which cannot move; move samebits.unprepare(x)")
    array = arrays.adopt(x, "x")
    if arrays.dtype(array) not in dtypes.MOVABLE:
        raise DTypeError(f"x is {arrays.dtype(array)}; expected one of {', '.join(dtypes.MOVABLE)}")
    return array


def _map(x: Any, move: Callable[[Array], Array]) -> Any:
    if not isinstance(x, QuantizedTensor | FoldedActivations):
        return move(_adopt(x))
    planes = {name: move(plane) for name, plane in x.planes.items()}
    if isinstance(x, FoldedActivations):
        return FoldedActivations(x.shape, x.dtype, planes)
    return QuantizedTensor(x.layout, x.dtype, planes, x._groups)
