"""The fast path of matmul, for a call that is like an earlier one on the same weight."""

from collections.abc import Callable, Hashable
from typing import Any

from samebits import arrays
from samebits.arrays import Array
from samebits.backend import Buffers, Request
from samebits.backend.slots import Slot
from samebits.ops import operands, recording
from samebits.ops.call import Call
from samebits.ops.tensor import PreparedWeight

# Every length of prompt makes a new shortcut, so a weight's cache of them needs a bound.
_MOST_KEPT = 64

Shortcut = Callable[[Buffers], Array]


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
    if moves_columns or len(w.shape) > 2 or 0 in w.shape:
        return None
    return planned(call, request, operands.present(x=x, bias=bias), w._parts[0])


def planned(
    call: Call, request: Request, inputs: Buffers, fixed: Buffers | None = None
) -> Shortcut | None:
    """Runs a request on arrays of the same kinds as `inputs`, if those need no moving."""
    if any(arrays.place(each) != call.place or 0 in each.shape for each in inputs.values()):
        return None
    fixed, out = fixed or {}, request.operands["out"]
    plan = call.table.plan(request, {**fixed, **inputs}, {"out": Slot.dense("out", out)})
    if plan is None:
        return None
    alloc, place, run = call.backend.alloc, call.place, plan.run
    allocated = tuple({"out": out, **plan.workspace}.items())

    def shortcut(inputs: Buffers) -> Array:
        buffers = {**fixed, **inputs}
        for name, extent in allocated:
            buffers[name] = alloc(extent, place)
        run(buffers)
        return buffers["out"]

    return shortcut


def keep(w: PreparedWeight, key: Hashable, shortcut: Shortcut) -> None:
    if len(w._shortcuts) >= _MOST_KEPT:
        w._shortcuts.clear()
    w._shortcuts[key] = shortcut
