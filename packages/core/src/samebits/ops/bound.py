"""The short way through matmul, for a call that is like an earlier one on the same weight."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from samebits import arrays
from samebits.arrays import Array, Extent, Place, striding
from samebits.backend import Backend, BoundMatmul, Task
from samebits.ops import operands
from samebits.ops.call import Call
from samebits.ops.tensor import PreparedWeight

# Prompts come in any length, and a weight should not keep something for each.
_MOST_KEPT = 64


@dataclass(frozen=True, slots=True)
class Bound:
    backend: Backend
    place: Place
    out: Extent
    workspace: Extent | None
    matmul: BoundMatmul

    def __call__(self, x: Array, bias: Array | None) -> Array:
        alloc = self.backend.alloc
        out = alloc(self.out, self.place)
        self.matmul.run(x, bias, out, self.workspace and alloc(self.workspace, self.place))
        return out


def signature(x: Any, bias: Any, dtype: Any, backend: Any) -> Hashable | None:
    """Equal for calls that pass the same checks and take the same kernels. None if unusual."""
    of_x, of_bias = arrays.kind(x), bias is None or arrays.kind(bias)
    try:
        hash((dtype, backend))
    except TypeError:
        return None
    return (of_x, of_bias, dtype, backend) if of_x and of_bias else None


def bind(
    call: Call, tasks: tuple[Task, Task], x: Array, w: PreparedWeight, bias: Array, out: Extent
) -> Bound | None:
    """For operands that have a signature, and have passed every check."""
    moves_columns = w._groups is not None and w._groups.moves_columns
    in_place = all(arrays.place(each) == call.place for each in (x, bias) if each is not None)
    if moves_columns or not in_place or len(w.shape) > 2 or 0 in (*x.shape, *w.shape):
        return None
    inputs = {**w._parts[0], **operands.present(x=striding.matrix_view(x), bias=bias)}
    matmul = call.backend.bind_matmul(*tasks, inputs)
    if matmul is None:
        return None
    workspace = Extent((matmul.workspace_bytes,), "uint8") if matmul.workspace_bytes else None
    return Bound(call.backend, call.place, out, workspace, matmul)


def keep(w: PreparedWeight, key: Hashable, bound: Bound) -> None:
    if len(w._bound) >= _MOST_KEPT:
        w._bound.clear()
    w._bound[key] = bound
