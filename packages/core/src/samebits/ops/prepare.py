"""prepare and unprepare."""

from collections.abc import Mapping
from typing import Any

from samebits import arrays
from samebits.arrays import Extent
from samebits.backend import Backend, Buffers, Tiling
from samebits.backend.slots import dense_slots
from samebits.errors import ArgumentError, DTypeError, ShapeError
from samebits.formats import stacks
from samebits.formats.encoding import Encoding
from samebits.ops import operands
from samebits.ops.call import Call
from samebits.ops.fold import FoldedWeight, fold_on
from samebits.ops.tensor import PreparedWeight, QuantizedTensor


def prepare(
    w: QuantizedTensor,
    *,
    backend: str | Backend | None = None,
    device: Any = None,
    fold: bool = False,
    check_outliers: bool = True,
) -> PreparedWeight:
    """Repacks a weight once for a backend's matmul. The result shares no memory with `w`.

    With `fold`, it is for the folded matmul, which has other bits and is much faster for many
    tokens. A weight that folding would harm raises `OutlierError`, unless `check_outliers` is off.
    """
    if not isinstance(w, QuantizedTensor):
        raise DTypeError(f"w is a {type(w).__name__}; expected a QuantizedTensor")
    if fold not in (False, True):
        raise ArgumentError(f"fold is {fold!r}; expected True or False")
    check_weight(w, fold)
    call = Call(backend, operands.prefixed("w", w.planes), device)
    made = fold_on(call, w, check=check_outliers) if fold else prepare_on(call, w, share=False)
    made._unnamed = backend is None
    return made


def check_weight(w: QuantizedTensor | PreparedWeight, fold: bool = False) -> None:
    # Either raises for a format that has no such matmul.
    _ = Tiling.of(w.layout) if fold else w.layout.encoding.product
    if len(w.shape) < 2:
        raise ShapeError(
            f"w has shape {w.shape}; expected a matrix of N rows by K, or a stack of them"
        )
    if w._groups is not None:
        w._groups.check_equal()


def prepare_on(call: Call, w: QuantizedTensor, *, share: bool) -> PreparedWeight:
    """With `share`, a backend that multiplies the planes as they are gets them uncopied."""
    request = call.request("prepare", {"w": stacks.weight_layout(w.layout)})
    tiles: Mapping[str, Extent] = {}
    if call.table.takes(request):
        read = dict(request.layout.planes)
        read |= {} if w._groups is None else {"columns": arrays.extent(w._groups.columns)}
        tiles = call.plan(request, dense_slots(read), {}).prepared
    columns = {} if w._groups is None else {"columns": call.clone(w._groups.columns)}
    kept = _kept_planes(w.layout.encoding) if tiles else w.planes.keys()
    planes = {
        name: call.clone(plane) if name in kept and not share else call.dense(plane)
        for name, plane in w.planes.items()
    }
    parts = []
    for part in stacks.weights(w.layout, planes):
        buffers = call.alloc_all(tiles)
        if tiles:
            call.run(request, {**part, **columns}, buffers)
        parts.append({**buffers, **{name: part[name] for name in kept}, **columns})
    return PreparedWeight(w, call.backend, parts, repacked=bool(tiles))


def _kept_planes(encoding: Encoding) -> list[str]:
    """The planes that stay as they are stored when a backend repacks the others."""
    return [name for name, plane in encoding.planes.items() if plane.is_nested]


def unprepare(p: PreparedWeight, *, backend: str | Backend | None = None) -> QuantizedTensor:
    """The planes that `p` was prepared from, byte for byte, on its device."""
    if not isinstance(p, PreparedWeight):
        raise DTypeError(f"p is a {type(p).__name__}; expected a PreparedWeight")
    backend, buffers = operands.weight(p, backend)
    call = Call(backend, buffers)
    planes = p._unfold(call) if isinstance(p, FoldedWeight) else _stored_planes(call, p)
    planes = {name: call.deliver(call.dense(each), None, p._home) for name, each in planes.items()}
    return QuantizedTensor(p.layout, p.dtype, planes, p._groups)


def _stored_planes(call: Call, p: PreparedWeight) -> Buffers:
    request = call.request("unprepare", {"w": stacks.weight_layout(p.layout)})
    if p._repacked:
        call.require(request)
    kept = _kept_planes(p.layout.encoding) if p._repacked else p.layout.planes.keys()
    planes = call.alloc_all(p.layout.planes)
    for part, views in zip(p._parts, stacks.weights(p.layout, planes), strict=True):
        if p._repacked:
            call.run(
                request, part, {name: view for name, view in views.items() if name not in kept}
            )
        for name in kept:
            arrays.copy(part[name], views[name])
    if p._repacked and p._groups is not None:
        call.backend.upload(p._groups.index, planes[p.layout.encoding.fields["group"].plane])
    return planes
