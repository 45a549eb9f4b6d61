"""A folded weight and a folded x, and how each is made."""

import math
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np

from samebits import arrays
from samebits.arrays import Array, Extent, HostArray, dtypes, striding
from samebits.backend import Backend
from samebits.folding import narrowing, tiling, weight
from samebits.formats import stacks
from samebits.formats.layout import Layout
from samebits.ops.call import Call
from samebits.ops.tensor import PreparedWeight, QuantizedTensor

PLANES = ("codes", "multipliers", "steps")
_Weight = QuantizedTensor | PreparedWeight


class FoldedActivations:
    """x as folded weights take it. Made by `fold_activations`, to serve several of them."""

    def __init__(self, shape: tuple[int, ...], dtype: str, planes: Mapping[str, Array]) -> None:
        self.shape, self.dtype = shape, dtype
        """The shape and dtype of the floats that were folded."""
        self._planes = {name: planes[name] for name in PLANES}

    @property
    def planes(self) -> Mapping[str, Array]:
        """`codes`, `multipliers` and `steps`."""
        return MappingProxyType(self._planes)

    def __repr__(self) -> str:
        return f"FoldedActivations(shape={self.shape}, dtype={self.dtype})"


def fold_activations(x: Any, *, backend: str | Backend | None = None) -> FoldedActivations:
    """Quantizes x once for several folded weights. It gives the bits that the floats would."""
    x = arrays.adopt(x, "x")
    call = Call(backend, {"x": x})
    request = call.request("fold_activations", {"x": arrays.extent(x)})
    call.require(request)
    planes = call.alloc_all({n: request.operands[n] for n in PLANES})
    call.run(request, {"x": call.dense(x)}, planes)
    planes = {name: call.deliver(plane, None, arrays.place(x)) for name, plane in planes.items()}
    return FoldedActivations(tuple(x.shape), dtypes.name_of(x.dtype), planes)


class FoldedWeight(PreparedWeight):
    """A weight in tiles that every backend shares. What only `unprepare` needs is on the host."""

    folded = True

    def __init__(self, w: QuantizedTensor, call: Call, made: weight.Folded) -> None:
        columns = {} if w._groups is None else {"columns": call.clone(w._groups.columns)}
        # On the host the arrays are new already, and are adopted as they are.
        placed = call.resident if call.backend._strided_tiles else call.dense
        self._set({name: placed(each) for name, each in made.buffers.items()} | columns, w.shape)
        super().__init__(w, call.backend, self._parts, repacked=True)
        self._kept, self._padding = made.kept, made.padding

    def _set(self, buffers: Mapping[str, Array], shape: tuple[int, ...]) -> None:
        self._buffers = buffers
        """The buffers of the whole stack."""
        count = math.prod(shape[:-2])
        self._parts = [self._cut(len(shape) - 2, i) for i in range(count)] or [buffers]

    def _cut(self, dimensions: int, index: int) -> dict[str, Array]:
        """The buffers of one entry of the leading `dimensions`."""
        cut = {
            name: striding.entry(self._buffers[name], dimensions, index)
            for name in ("tiles", "rows")
        }
        return {**self._buffers, **cut}

    def _take_entry(self, stack: Any, index: int) -> None:
        self._set(self._cut(1, index), self.shape)
        _, self._kept = stacks.entry(stack.layout, stack._kept, index)
        self._padding = stack._padding[index * self.layout.lines :][: self.layout.lines]

    @property
    def nbytes(self) -> int:
        held = (*self._buffers.values(), *self._kept.values(), self._padding)
        return sum(arrays.extent(each).nbytes for each in held)

    def _unfold(self, call: Call) -> dict[str, HostArray]:
        tiles = {"tiles": call.backend.download(self._buffers["tiles"])}
        folded = weight.Folded(tiles, self._kept, self._padding)
        return weight.unfold(self.layout, folded, _columns(self))


def fold_on(
    call: Call, w: QuantizedTensor, *, check: bool, amax: HostArray | None = None
) -> FoldedWeight:
    """`amax` is the `row_amax` of a wider weight, of which w is some columns."""
    return FoldedWeight(w, call, fold_on_host(call, w, check=check, amax=amax))


def fold_on_host(
    call: Call, w: QuantizedTensor, *, check: bool, amax: HostArray | None = None
) -> weight.Folded:
    matrix, x = Layout.of(w.layout.encoding, w.shape[-2:]), Extent((1, w.shape[-1]), "float32")
    call.require(call.request("folded_matmul", {"w": matrix, "x": x}, dtype=x.dtype))
    return weight.fold(w.layout, _on_host(w), _columns(w), check=check, amax=amax)


def can_join(upper: _Weight, lower: _Weight) -> bool:
    """Whether `join` can put the tiles of `lower` below those of `upper`, which is as wide."""
    same_order = _columns(upper) is None and _columns(lower) is None
    whole_tiles = upper.shape[0] % tiling.ROWS == 0
    return upper.layout.encoding == lower.layout.encoding and same_order and whole_tiles


def join(
    call: Call, first: QuantizedTensor, rows: int, made: Sequence[weight.Folded]
) -> FoldedWeight:
    """Concatenates folded matrices by rows. The result multiplies, but cannot be unprepared."""
    layout = Layout.of(first.layout.encoding, (rows, first.shape[1]))
    buffers = made[0].buffers  # A copy of a model's output head would set the peak of memory.
    if len(made) > 1:
        tiles = narrowing.alike(layout, [each.buffers["tiles"] for each in made])
        factors = [each.buffers["rows"] for each in made]
        buffers = {"tiles": np.concatenate(tiles, 1), "rows": np.concatenate(factors)}
    whole = QuantizedTensor(layout, first.dtype, first.planes, first._groups)
    return FoldedWeight(whole, call, weight.Folded(buffers, {}, np.empty(0, np.uint8)))


def row_amax(w: QuantizedTensor, *, check: bool = False) -> HostArray:
    """The A of fold.amax, for each row."""
    return weight.row_amax(w.layout, _on_host(w), _columns(w), check=check)


def _on_host(w: QuantizedTensor) -> dict[str, HostArray]:
    return {name: arrays.to_numpy(plane) for name, plane in w.planes.items()}


def _columns(w: _Weight) -> HostArray | None:
    return w._groups.columns if w._groups is not None and w._groups.moves_columns else None
