"""A folded matmul together with what a model does just before it."""

from typing import Any

from samebits import arrays, spec
from samebits.arrays import Array
from samebits.ops import operands
from samebits.ops.call import Call
from samebits.ops.fold import FoldedWeight


def takes(w: Any) -> bool:
    """Whether w can be fused. With a g_idx, x's columns have to move between the two steps."""
    return isinstance(w, FoldedWeight) and "columns" not in w._buffers


def fused_matmul(op: str, call: Call, w: Any, **arguments: Any) -> dict[str, Array]:
    """The results of normed_matmul or gated_matmul, for a matrix that `takes` allows.

    `arguments` are the other operands, which are on the device, and the attributes.
    """
    operation = spec.load().operations[op]
    given = operands.present(**{name: arguments.get(name) for name in operation.operands})
    described = {name: arrays.extent(each) for name, each in given.items()}
    attributes = {name: arguments[name] for name in operation.attributes}
    request = call.request(op, {"w": w.layout, **described}, **attributes)
    call.require(request)
    inputs = {
        name: each if operation.operands[name].strided else call.dense(each)
        for name, each in given.items()
    }
    results = call.alloc_all({name: request.operands[name] for name in operation.results})
    call.run(request, {**w._buffers, **inputs}, results)
    return results
