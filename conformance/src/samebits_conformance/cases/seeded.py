"""Cases whose parameters, shapes, strides and values are all drawn from the name."""

import functools
from collections.abc import Iterator

from samebits import spec
from samebits.arrays import HostArray, Shape, dtypes
from samebits_conformance import views
from samebits_conformance.case import Case, Problem
from samebits_conformance.cases import building as b
from samebits_conformance.source import Source

SEEDS = 4


def operations(format: spec.Format) -> list[str]:
    encodes, multiplies = format.encoder is not None, format.matmul is not None
    return ["quantize"] * encodes + ["dequantize"] + ["prepare", "matmul"] * multiplies


def cases(format: spec.Format) -> Iterator[Case]:
    for op in operations(format):
        for seed in range(SEEDS):
            name = f"{op}:{format.name}:random:seed={seed}"
            yield Case(name, functools.partial(draw, format=format, op=op))


def draw(source: Source, format: spec.Format, op: str) -> Problem:
    encoding = source.choice(b.encodings(format))
    dtype, view = source.choice(dtypes.FLOATS), source.choice(list(views.VIEWS))
    shape = (1 + source.below(70), b.width(encoding, 1 + source.below(400)))
    if op == "quantize":
        return Problem(
            "quantize", x=_values(source, shape, dtype, view), encoding=encoding, view=view
        )
    w = b.random_tensor(source, encoding, shape)
    if op == "dequantize":
        return Problem("dequantize", w=w, dtype=dtype, view=view)
    if op == "prepare":
        return Problem("prepare", w=w, view=view)
    return Problem(
        "matmul",
        x=_values(source, (1 + source.below(40), shape[1]), source.choice(dtypes.FLOATS), view),
        w=w,
        bias=source.floats(shape[:1], source.choice(dtypes.FLOATS)) if source.below(2) else None,
        dtype=dtype,
        view=view,
        prepared=bool(source.below(2)),
    )


def _values(source: Source, shape: Shape, dtype: str, view: str) -> HostArray:
    """Ordinary floats, with a few arbitrary bit patterns among them."""
    values = source.floats(shape, dtype)
    count = source.below(6)
    values.ravel()[source.permutation(values.size)[:count]] = source.bits(
        (min(count, values.size),), dtype
    )
    return b.for_view(values, view)
