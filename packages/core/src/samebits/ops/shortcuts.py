"""The fast path of matmul, for a call that is like an earlier one on the same weight."""

from collections.abc import Callable, Hashable
from typing import Any

from samebits import arrays
from samebits.arrays import Array
from samebits.backend import Request
from samebits.backend.slots import Slot
from samebits.ops import operands, recording
from samebits.ops.call import Call
from samebits.ops.tensor import PreparedWeight

# Every length of prompt makes a new shortcut, so a weight's cache of them needs a bound.
_MOST_KEPT = 64

Shortcut = Callable[[Array, Array | None], Array]


def key(x: Any, bias: Any, dtype: Any, backend: Any) -> Hashable | None:
    """Calls with equal keys pass the same checks and take the same plan. None means no shortcut."""
    of_x, of_bias = arrays.kind(x), bias is None or arrays.kind(bias)
    try:
        hash((dtype, backend))
    except TypeError:
        return None
    return (of_x, of_bias, dtype, backend) if of_x and of_bias and not recording.current() else None


def make(call: Call, request: Request, x: Array, w: PreparedWeight, bias: Array) -> Shortcut | None:
    """The shortcut for operands that have a key, if the backend has a plan that takes floats."""
    moves_columns = w._groups is not None and w._groups.moves_columns
    in_place = all(arrays.place(each) == call.place for each in (x, bias) if each is not None)
    if moves_columns or not in_place or len(w.shape) > 2 or 0 in (*x.shape, *w.shape):
        return None
    weight, out = w._parts[0], request.operands["out"]
    inputs = {**weight, **operands.present(x=x, bias=bias)}
    if (plan := call.table.plan(request, inputs, {"out": Slot.dense("out", out)})) is None:
        return None
    alloc, place, run = call.backend.alloc, call.place, plan.run
    allocated = tuple({"out": out, **plan.workspace}.items())

    def shortcut(x: Array, bias: Array | None) -> Array:
        buffers = {**weight, "x": x} if bias is None else {**weight, "x": x, "bias": bias}
        for name, extent in allocated:
            buffers[name] = alloc(extent, place)
        run(buffers)
        return buffers["out"]

    return shortcut


def keep(w: PreparedWeight, key: Hashable, shortcut: Shortcut) -> None:
    if len(w._shortcuts) >= _MOST_KEPT:
        w._shortcuts.clear()
    w._shortcuts[key] = shortcut
