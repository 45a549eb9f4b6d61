"""Runs an operation on plain arrays, by its signature alone."""

from typing import Any

from samebits import arrays, spec
from samebits.arrays import Array, striding
from samebits.backend import Backend
from samebits.ops import operands
from samebits.ops.call import Call


def apply(op: str, backend: str | Backend | None, out: Any = None, **arguments: Any) -> Array:
    """`arguments` are the operands and the attributes. It gives the result, if there is one."""
    operation = spec.load().operations[op]
    given = {
        name: arrays.adopt(arguments[name], name)
        for name, operand in operation.operands.items()
        if arguments[name] is not None or not operand.optional
    }
    call = Call(backend, {**given, **operands.adopted(out=out)})
    attributes = {name: arguments[name] for name in operation.attributes}
    request = call.request(op, {name: arrays.extent(a) for name, a in given.items()}, **attributes)
    target = operands.checked_out(out, request.operands.get("out"))
    for name in given.keys() & operation.mutates:
        operands.check_out(arguments[name], request.operands[name], name)
    call.require(request)

    inputs = {
        name: call.resident(array) if operation.operands[name].strided else call.dense(array)
        for name, array in given.items()
    }
    for name, array in inputs.items():
        if operation.operands[name].aligned and arrays.address(array) % arrays.ALIGNMENT:
            inputs[name] = call.clone(array)
    mutated = {name: inputs.pop(name) for name in operation.mutates if name in inputs}
    for name, array in inputs.items():
        if any(striding.may_overlap(array, each) for each in mutated.values()):
            inputs[name] = call.clone(array)
    results = {
        name: call.target(request.operands[name], target, [*inputs.values(), *mutated.values()])
        for name in operation.results
    }
    # With no result, empty inputs leave nothing to change.
    if results or not all(0 in each.shape for each in inputs.values()):
        call.run(request, inputs, mutated | results)
    home = arrays.place(next(iter(given.values())))
    for name, array in mutated.items():
        call.deliver(array, given[name], home)
    if not results:
        return None
    result = call.deliver(results["out"], target, home)
    return result if out is None else out
