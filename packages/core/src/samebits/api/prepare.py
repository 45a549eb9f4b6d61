"""prepare and unprepare."""

from typing import Any

from samebits import spec
from samebits.api import operands
from samebits.api.call import Call
from samebits.arrays import Array
from samebits.backend import Backend, Task
from samebits.errors import DTypeError, ShapeError
from samebits.tensor import PreparedWeight, QuantizedTensor


def prepare(
    w: QuantizedTensor, *, backend: str | Backend | None = None, device: Any = None
) -> PreparedWeight:
    """Repacks a weight once for a backend's matmul. The result shares no memory with `w`."""
    if not isinstance(w, QuantizedTensor):
        raise DTypeError(f"w is a {type(w).__name__}; expected a QuantizedTensor")
    check_weight(w)
    call = Call(backend, operands.prefixed("w", w.planes), device)
    return prepare_on(call, w, share=False)


def check_weight(w: QuantizedTensor | PreparedWeight) -> None:
    whole_row = w.layout.encoding.product.sum == "whole_row"
    if len(w.shape) != 2:
        raise ShapeError(f"w has shape {w.shape}; expected a matrix of N rows by K")
    if whole_row and w.shape[1] > (limit := spec.load().matmul.whole_row_max_k):
        raise ShapeError(
            f"w has K = {w.shape[1]}; {w.format} allows at most {limit}, since its int32 sum "
            "could overflow beyond that"
        )
    if w._groups is not None:
        w._groups.check_equal()


def prepare_on(call: Call, w: QuantizedTensor, *, share: bool) -> PreparedWeight:
    """With `share`, a backend that multiplies the planes as they are gets them uncopied."""
    task = Task("prepare", w.layout, call.place)
    tiles = call.backend.private_buffers(task)
    if tiles:
        call.require(task)
    columns = {} if w._groups is None else {"columns": call.clone(w._groups.columns)}
    if tiles:
        buffers = call.alloc_all(tiles)
        call.run(task, {**call.dense_all(w.planes), **columns}, buffers)
    else:
        move = call.dense if share else call.clone
        buffers = {name: move(plane) for name, plane in w.planes.items()}
    return PreparedWeight(w, call.backend, {**buffers, **columns}, repacked=bool(tiles))


def unprepare(p: PreparedWeight, *, backend: str | Backend | None = None) -> QuantizedTensor:
    """The planes that `p` was prepared from, byte for byte, on its device."""
    if not isinstance(p, PreparedWeight):
        raise DTypeError(f"p is a {type(p).__name__}; expected a PreparedWeight")
    backend, buffers = operands.weight(p, backend)
    call = Call(backend, buffers)
    planes: dict[str, Array]
    if p._repacked:
        task = Task("unprepare", p.layout, call.place)
        call.require(task)
        planes = call.alloc_all(p.layout.planes)
        call.run(task, buffers, planes)
        if p._groups is not None:
            index = planes[p.layout.encoding.fields["group"].plane]
            call.backend.upload(p._groups.index, index)
    else:
        planes = {name: call.clone(buffers[name]) for name in p.layout.planes}
    planes = {name: call.deliver(plane, None, p._home) for name, plane in planes.items()}
    return QuantizedTensor(p.layout, p.dtype, planes, p._groups)
