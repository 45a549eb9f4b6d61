"""Makes a problem's call through the public interface, with every buffer guarded."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

import samebits as sb
from samebits import arrays, spec
from samebits.arrays import Array, HostArray
from samebits.backend import Backend, Extent, Layout, Place, Plan, registry
from samebits.backend.request import FUSED_PRODUCTS
from samebits.ops.apply import apply
from samebits.ops.call import Call
from samebits.ops.folded import integer_sums
from samebits.ops.fused import fused_matmul
from samebits.reference import ReferenceBackend
from samebits.spec.operation import LEADING
from samebits_conformance.case import Problem, Program, Refusal, Violation
from samebits_conformance.guard import GuardedBackend


def default_place(backend: Backend) -> Place:
    return Place(backend.frameworks[0], registry.devices(backend)[0].id)


def call(problem: Problem, backend: Backend, x: Any, w: Any, bias: Any, out: Any = None) -> Any:
    """The problem's operation on these operands. `w` is already prepared, if it is to be."""
    if (operation := problem.operation).namespace:
        function = operator.attrgetter(str(operation.function))(sb)
        # A public function refuses some integers on the host that kernels must survive on a device.
        if any(each.dtype == "int32" for each in operation.operands.values()):
            function = functools.partial(apply, operation.name)
        given = {} if out is None else {"out": out}
        result = function(**problem.arguments, backend=backend, **given)
        mutated = {name: problem.arguments[name] for name in operation.mutates}
        return dict.fromkeys(operation.results, result) | mutated
    if problem.op == "quantize":
        assert problem.encoding is not None
        name, params = problem.encoding.format.name, problem.encoding.params
        return sb.quantize(x, name, backend=backend, out=out, **params)
    if problem.op == "dequantize":
        return sb.dequantize(w, problem.dtype, backend=backend, out=out)
    if problem.cut is not None:
        return sb.slice_sums(x, w, **problem.cut._asdict(), backend=backend)
    if problem.op in ("matmul", "folded_matmul"):
        return sb.matmul(x, w, bias, dtype=problem.dtype, backend=backend, out=out)
    if problem.op == "grouped_matmul":
        experts = problem.arguments["experts"]
        return sb.grouped_matmul(x, w, experts, bias, dtype=problem.dtype, backend=backend, out=out)
    if problem.op in FUSED_PRODUCTS:
        return fused_matmul(problem.op, Call(backend, {}), w, x=x, bias=bias, **problem.arguments)
    if problem.op == "folded_sums":
        return integer_sums(x, w, backend=backend)
    if problem.op == "fold_activations":
        return sb.fold_activations(x, backend=backend)
    prepared = prepare(problem, w, backend)
    limit = (spec.load().fold if problem.folded else spec.load().prepare).size_limit_percent
    if problem.size_limited and 100 * prepared.nbytes > limit * w.nbytes:
        raise Violation(f"{w.nbytes} stored bytes take {prepared.nbytes} prepared, over {limit}%")
    return sb.unprepare(prepared)


def refusal(problem: Problem, error: type[sb.Error], mentions: str) -> Refusal:
    """For an operation on plain arrays, whose call must raise."""
    return Refusal(error, mentions, lambda backend: call(problem, backend, None, None, None))


def prepare(problem: Problem, w: Any, backend: Backend) -> sb.PreparedWeight:
    return sb.prepare(w, backend=backend, fold=problem.folded, check_outliers=False)


def by_name(result: Any) -> dict[str, Array]:
    if isinstance(result, sb.QuantizedTensor | sb.FoldedActivations):
        return dict(result.planes)
    return result if isinstance(result, dict) else {"out": result}


def expected(problem: Problem | Program) -> dict[str, HostArray]:
    """The reference's result. For a repeated operand, that is one period of it."""
    reference = registry.get_backend(registry.REFERENCE)
    return problem.run(reference) if isinstance(problem, Program) else _on_host(problem, reference)


def result_extents(problem: Problem) -> dict[str, Extent]:
    return {name: arrays.extent(array) for name, array in _on_host(problem, _IDLE).items()}


def _on_host(problem: Problem, backend: Backend) -> dict[str, HostArray]:
    if problem.op == "prepare":
        return by_name(problem.w)
    mutates = problem.operation.mutates
    problem = problem.with_arrays(lambda name, values: values.copy() if name in mutates else values)
    w = prepare(problem, problem.w, backend) if problem.folded else problem.w
    return by_name(call(problem, backend, problem.x, w, problem.bias))


class _Idle(ReferenceBackend):
    """Computes nothing, so a call only shows the extents of its results."""

    def _plan(self, *_: Any) -> Plan:
        return Plan(lambda _: None)


_IDLE = _Idle()


def with_planes(
    tensor: sb.QuantizedTensor | sb.FoldedActivations, move: Callable[[str, Array], Array]
) -> Any:
    planes = {name: move(name, plane) for name, plane in tensor.planes.items()}
    if isinstance(tensor, sb.FoldedActivations):
        return sb.FoldedActivations(tensor.shape, tensor.dtype, planes)
    return sb.QuantizedTensor.from_planes(
        tensor.format, tensor.shape, planes, dtype=tensor.dtype, **tensor.params
    )


def execute(problem: Problem, guarded: GuardedBackend) -> dict[str, Any]:
    """The results on the host."""
    place = default_place(guarded)
    # Outputs cannot be expanded, and planes may be scalars, which have no rows to spread.
    spread = "dense" if problem.view == "expanded" else problem.view

    def view_of(shape: tuple[int, ...]) -> str:
        return spread if shape or spread == "offset" else "dense"

    extents = {} if problem.view == "dense" else result_extents(problem)
    outs: dict[str, tuple[Array, Array]] = {}

    def put(name: str, values: HostArray) -> Array:
        if name not in problem.operation.mutates:
            return guarded.place_input(name, values, view_of(values.shape), place)
        outs[name] = guarded.place_output(arrays.extent(values), view_of(values.shape), place)
        arrays.copy(sb.to_device(values, backend=guarded), outs[name][0])
        return outs[name][0]

    x: Any = problem.x
    if isinstance(x, sb.QuantizedTensor | sb.FoldedActivations):
        x = with_planes(x, put)
    elif x is not None:
        x = guarded.place_input("x", x, problem.view, place)
    w: Any = None if problem.w is None else with_planes(problem.w, put)
    bias = None if problem.bias is None else put("bias", problem.bias)
    problem = problem.with_arrays(put)
    if problem.prepared:
        w = prepare(problem, w, guarded)

    if problem.view == "dense" or problem.op in ("prepare", "fold_activations", *FUSED_PRODUCTS):
        results = by_name(call(problem, guarded, x, w, bias))
        return {name: guarded.download(result) for name, result in results.items()}

    outs |= {
        name: guarded.place_output(extent, view_of(extent.shape), place)
        for name, extent in extents.items()
        if name not in outs
    }
    if problem.encoding is None:
        out = outs["out"][0] if "out" in outs else None
    else:
        planes = {name: array for name, (array, _) in outs.items()}
        out = sb.QuantizedTensor(Layout.of(problem.encoding, tuple(x.shape)), "float32", planes)
    call(problem, guarded, x, w, bias, out)
    return {
        name: guarded.read_output(name, extents[name], view_of(extents[name].shape), outs[name][1])
        for name in extents
    }


def execute_repeated(problem: Problem, guarded: GuardedBackend) -> dict[str, Array]:
    """The results on the device, for an operand too large to build on the host."""
    assert problem.repeat is not None
    (repeated, times), place = problem.repeat, default_place(guarded)

    def grow(period: HostArray, extent: Extent) -> Array:
        array = guarded.alloc(extent, place)
        guarded.fill(array, period)
        return array

    x: Any = problem.x
    w: Any = problem.w
    if problem.operation.namespace:

        def grown(name: str, period: HostArray) -> Array:
            factor = times if LEADING in problem.operation.operands[name].shape else 1
            return grow(
                period, Extent((factor * len(period), *period.shape[1:]), period.dtype.name)
            )

        problem = problem.with_arrays(grown)
        sizes = {n: times * v for n, v in problem.arguments.items() if n in ("count", "cols")}
        problem = dataclasses.replace(problem, arguments={**problem.arguments, **sizes})
    elif repeated == "w":
        layout = Layout.of(w.layout.encoding, (times * w.shape[0], w.shape[1]))
        planes = {name: grow(w.planes[name], extent) for name, extent in layout.planes.items()}
        w = sb.QuantizedTensor(layout, w.dtype, planes)
    else:
        rows, columns = x.shape
        shape, dtype = (times * rows, columns), arrays.dtype(x)
        if problem.view == "transposed":
            period = sb.to_device(np.ascontiguousarray(x.T), backend=guarded)
            memory = guarded.alloc(Extent((columns, times, rows), dtype), place)
            arrays.copy(arrays.view(period, (columns, times, rows), (rows, 0, 1)), memory)
            x = arrays.view(memory, shape, (1, shape[0]))
        else:
            x = grow(x, Extent(shape, dtype))
    if repeated == "w" and x is not None:
        x = sb.to_device(x, backend=guarded)
    w = prepare(problem, w, guarded) if problem.folded else w
    return by_name(call(problem, guarded, x, w, None))
