"""Cases that follow from an operation's signature: <namespace>:<operation>:family:parameters."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

import samebits as sb
from samebits import spec
from samebits.arrays import Extent, HostArray, dtypes
from samebits.backend import signatures
from samebits.spec import expressions
from samebits.spec.operation import LEADING, Example
from samebits_conformance import execute, views
from samebits_conformance.case import Case, Problem, Refusal, parameters_text
from samebits_conformance.cases import building
from samebits_conformance.source import Source, cast

# Around the vectors, warps and workgroups of most kernels.
_EDGES = (1, 2, 7, 8, 9, 31, 32, 33, 255, 256, 257, 1023, 1025)
_USUAL_SIZE = 40
_MANY_ROWS = 65537


def cases(operation: spec.Operation) -> Iterator[Case]:
    """A case is the usual call, which has the first of each of the trials, with a few changes."""
    return filter(None, _cases(operation))


def _cases(operation: spec.Operation) -> Iterator[Case | None]:
    """None stands for sizes that the signature refuses."""
    trials, operands = operation.trials, operation.operands.values()
    names = dict.fromkeys(size for each in operands for size in each.shape if isinstance(size, str))
    sizes = {name: trials.sizes.get(name, (_USUAL_SIZE,)) for name in names if name != LEADING}
    choices = _dtype_choices(operation)
    usual = {"leading": (3,), **{n: v[0] for n, v in (*sizes.items(), *trials.attributes.items())}}
    usual |= choices[0]

    def case(family: str, builder: Any = _problem, **changes: Any) -> Case | None:
        values = vars(spec.load().constants(operation.name)) | usual | changes
        if not all(expressions.evaluate(each.test, values) for each in operation.requires):
            return None
        name = f"{operation.namespace}:{operation.name}:{family}:{parameters_text(changes)}"
        return Case(name, functools.partial(builder, operation=operation, call=usual | changes))

    in_turn = itertools.cycle(choices)
    for name, values in sizes.items():
        yield from (case("tail", **{name: n}, **next(in_turn)) for n in sorted({*_EDGES, *values}))
        yield case("empty", **{name: 0})
    yield from (case("dtypes", **choice) for choice in choices)
    yield from (case("extremes", _extremes, **choice) for choice in choices)
    for name, tried in trials.attributes.items():
        yield from (case("attributes", _extremes, **{name: value}) for value in tried)
    for mix in trials.mixes:
        yield from (
            case("mixes", leading=(19,), **mix, **choice)
            for choice in choices[:: len(choices) - 1 or 1]
        )
    yield from (case("strides", view=view, **next(in_turn)) for view in views.STRIDED[:-1])
    yield from (case("stream", graph=library) for library in ("torch", "cupy"))
    if LEADING in names:
        yield from (case("batch", leading=leading) for leading in ((), (2, 3), (67,)))
        yield case("batch", leading=(_MANY_ROWS,), **dict.fromkeys(sizes, 2))
        yield case("empty", leading=(0,))
        yield case("huge", _huge, leading=(7,), **choices[-1])
    for limit in (each for each in spec.load().limits(operation.name) if not each.backends):
        most = expressions.evaluate(limit.most, vars(spec.load().constants(operation.name)))
        yield case("limit", leading=(1,), **{limit.size: most})
        refused = functools.partial(_refusal, error=sb.ShapeError, mentions=str(most))
        yield case("refused", refused, leading=(1,), **{limit.size: most + 1})
    for name in operation.operands:
        refused = functools.partial(_refusal, error=sb.DTypeError, mentions=name)
        yield case("refused", refused, **{name: "float64"})
    for index, example in enumerate(trials.examples):
        yield case("known", functools.partial(_known, example=example), example=index)


def _dtype_choices(operation: spec.Operation) -> list[dict[str, str]]:
    """Each mix of the dtypes that a caller can choose, by operand."""
    free = {
        name: signatures.allowed_dtypes(operand, {})
        for name, operand in operation.operands.items()
        if operand.dtype not in (*operation.operands, *operation.attributes)
    }
    return [dict(zip(free, mix, strict=True)) for mix in itertools.product(*free.values())]


def _extents(operation: spec.Operation, call: Mapping[str, Any]) -> dict[str, Extent]:
    found: dict[str, Extent] = {}
    for name, operand in operation.operands.items():
        shape = [call.get(str(size), size) for size in operand.shape if size != LEADING]
        leading = call["leading"] if LEADING in operand.shape else ()
        dtype = call.get(name) or signatures.allowed_dtypes(operand, {**call, **found})[0]
        found[name] = Extent((*leading, *shape), dtype)
    return found


def _problem(source: Source, operation: spec.Operation, call: Mapping[str, Any]) -> Problem:
    arguments: dict[str, Any] = {
        name: (source.floats if extent.dtype in dtypes.FLOATS else source.bits)(*extent)
        for name, extent in _extents(operation, call).items()
    }
    for name, size in operation.trials.indices.items():
        drawn = source.integers(arguments[name].shape, call[size] + 2) - 1
        arguments[name] = np.asarray(drawn, arguments[name].dtype)
    arguments |= {name: call[name] for name in operation.attributes}
    how = {name: call[name] for name in ("view", "graph") if name in call}
    return Problem.of(operation.name, arguments, **how)


def _extremes(source: Source, operation: spec.Operation, call: Mapping[str, Any]) -> Problem:
    """Each special value fills a row, scales a row, and stands alone in a row."""
    rows = 3 * len(building.special_floats("float32"))
    problem = _problem(source, operation, {**call, "leading": (rows,)})

    def with_specials(name: str, values: HostArray) -> HostArray:
        if values.dtype.name not in dtypes.FLOATS:
            return values
        special, flat = building.special_floats(values.dtype.name), values.reshape(-1)
        if LEADING not in operation.operands[name].shape:
            flat[::2] = special[source.integers(flat[::2].shape, special.size)]
            return values
        filled, scaled, alone = values.reshape(3, special.size, -1)
        filled[...] = special[:, None]
        with np.errstate(all="ignore"):
            product = scaled.astype(np.float32) * special[:, None].astype(np.float32)
        scaled[...] = cast(product, values.dtype.name)
        alone[np.arange(special.size), source.integers(special.shape, alone.shape[1])] = special
        return values

    return problem.with_arrays(with_specials)


def _huge(source: Source, operation: spec.Operation, call: Mapping[str, Any]) -> Problem:
    problem = _problem(source, operation, call)
    period = max(math.prod(extent.shape) for extent in _extents(operation, call).values())
    return Problem.of(
        operation.name, problem.arguments, repeat=("x", building.HUGE_ELEMS // period)
    )


def _refusal(
    source: Source,
    operation: spec.Operation,
    call: Mapping[str, Any],
    error: type[sb.Error],
    mentions: str,
) -> Refusal:
    return execute.refusal(_problem(source, operation, call), error, mentions)


def _known(
    source: Source, operation: spec.Operation, call: Mapping[str, Any], example: Example
) -> Problem:
    extents = _extents(operation, {**call, "leading": (), **example.sizes})
    attributes = {name: example.arguments[name] for name in operation.attributes}
    extents |= signatures.bind(operation, extents, attributes).results

    def array(name: str, values: Any) -> HostArray:
        return np.array(values, dtypes.numpy_dtype(extents[name].dtype)).reshape(
            extents[name].shape
        )

    arguments = {name: array(name, example.arguments[name]) for name in operation.operands}
    known = {name: array(name, values) for name, values in example.results.items()}
    return Problem.of(operation.name, arguments | attributes, known=known)
