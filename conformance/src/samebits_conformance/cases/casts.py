"""Cases of the casts. They are named cast:<the cast>:family:parameters."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from samebits.arrays import Shape, dtypes
from samebits.formats.layout import ceil_div
from samebits_conformance import views
from samebits_conformance.case import Case, Problem, parameters_text
from samebits_conformance.cases import building as b
from samebits_conformance.source import Source, cast

# The ways to call each cast. These cases replace those that `signatures` would derive.
FORMS: dict[str, list[dict[str, Any]]] = {
    "extend_to_u8": [{}],
    "extend_to_u16": [{"bits": 4}, {"bits": 8}],
    "compact_to_u4": [{}],
    "transpose_u4": [{}],
    "fuse_scales_and_zeros": [{"zeros": dtype} for dtype in ("float16", "uint8", None)],
    "interleave_output_dims": [{"dtype": dtype} for dtype in ("uint8", "bfloat16", "float32")],
    "adjust_ue8m0_scale_for_half": [{}],
    "blockscale_to_groupscale": [
        {"source": source, "dtype": dtype, "block_size": size}
        for source, size in zip(dtypes.FLOATS, (3, 8, 13), strict=True)
        for dtype in ("float16", "bfloat16")
    ],
}
_TAILS = ((1, 1), (1, 7), (3, 3), (2, 17), (8, 24), (5, 819), (7, 4683))


def cases() -> Iterator[Case]:
    for name, forms in FORMS.items():

        def case(
            family: str, shape: Shape, form: dict[str, Any], name: str = name, **how: Any
        ) -> Case:
            text = parameters_text({**form, "shape": shape, **how})
            build = functools.partial(_problem, name=name, shape=shape, form=form, **how)
            return Case(f"cast:{name}:{family}:{text}", build)

        for form in forms:
            yield case("values", (264, 520) if form is forms[0] else (8, 520), form)
            yield from (case("tail", shape, form) for shape in _TAILS)
            yield case("strides", (8, 24), form, view="offset")
        yield from (case("strides", (3, 46), forms[0], view=view) for view in views.STRIDED[1:-1])
        yield from (case("empty", shape, forms[0]) for shape in ((0, 8), (3, 0)))
        yield from (case("stream", (48, 64), forms[0], graph=each) for each in ("torch", "cupy"))
        yield Case(f"cast:{name}:huge:dense", functools.partial(_huge, name=name))
        for index, problem in enumerate(_known(name)):
            yield Case(f"cast:{name}:known:{index}", functools.partial(_given, problem=problem))
    yield Case("cast:interleave_output_dims:tail:many_rows", _many_rows)


def _given(source: Source, problem: Problem) -> Problem:
    return problem


def _many_rows(source: Source) -> Problem:
    return _problem(source, "interleave_output_dims", (65537, 1), {"dtype": "uint8"})


def _any_floats(source: Source, shape: Shape, dtype: str) -> Any:
    """Arbitrary bits, after the special values and some ordinary ones."""
    values = source.bits(shape, dtype)
    head = np.concatenate([b.special_floats(dtype), source.floats((100,), dtype)])
    head = head[source.permutation(head.size)][: values.size]
    values.ravel()[: head.size] = head
    return values


def _problem(source: Source, name: str, shape: Shape, form: dict[str, Any], **how: Any) -> Problem:
    count = shape[0] * shape[1]
    arguments: dict[str, Any]
    if name in ("extend_to_u8", "extend_to_u16", "transpose_u4"):
        data = source.bits((ceil_div(count * form.get("bits", 4), 8),), "uint8")
        sizes = {"rows": shape[0], "cols": shape[1]} if name == "transpose_u4" else {"count": count}
        arguments = {"src" if form else "packed": data, **sizes, **form}
    elif name == "fuse_scales_and_zeros":
        arguments = {"scales": _any_floats(source, shape, "float16")}
        if form["zeros"] == "float16":
            arguments["zeros"] = _any_floats(source, shape, "float16")
        elif form["zeros"]:
            arguments["zeros"] = source.bits(shape, form["zeros"])
    elif name == "interleave_output_dims":
        arguments = {side: source.bits(shape, form["dtype"]) for side in "ab"}
    elif name == "blockscale_to_groupscale":
        scales = _any_floats(source, shape, form["source"])
        arguments = {"scales": scales, "dtype": form["dtype"], "block_size": form["block_size"]}
    else:
        arguments = {"codes" if name == "compact_to_u4" else "scales": source.bits(shape, "uint8")}
    return Problem.of(name, arguments, **how)


def _huge(source: Source, name: str) -> Problem:
    """Inputs repeat with a period that no power of two divides, so the result does too."""
    if name == "transpose_u4":
        # Every row is the same, so the result repeats only if a row is itself periodic.
        rows, period = 8, 14
        times = 2 * b.HUGE_ELEMS // (rows * period) // 4 * 4
        row = source.bits((period // 2,), "uint8")
        arguments = {"packed": np.tile(row, rows), "rows": rows, "cols": period}
        return Problem.of(name, arguments, repeat=("x", times))
    problem = _problem(source, name, (7, 64), FORMS[name][0])
    times = b.HUGE_ELEMS // (7 * 64 * problem.arguments.get("block_size", 1))
    return dataclasses.replace(problem, repeat=("x", times))


def _known(name: str) -> Iterator[Problem]:
    """Worked by hand from LMDeploy's definitions, and from ours where it has none."""

    def known(out: Any, **arguments: Any) -> Problem:
        return Problem.of(name, arguments, known={"out": out})

    def u8(*values: Any) -> Any:
        return np.array(values, np.uint8)

    word = u8(0x10, 0x32, 0x54, 0xF6)  # The little-endian word 0xF6543210.
    if name == "extend_to_u8":
        yield known(u8(0, 1, 2, 3, 4, 5, 6, 15), packed=word, count=8)
        yield known(u8(0, 1, 2), packed=word, count=3)
    elif name == "extend_to_u16":
        yield known(np.array([0, 1, 2, 3, 4, 5, 6, 15], np.uint16), src=word, count=8)
        yield known(word.astype(np.uint16), src=word, count=4, bits=8)
    elif name == "compact_to_u4":
        yield known(word, codes=u8(0, 1, 2, 3, 4, 5, 6, 15))
        yield known(u8(0x2F, 0x03), codes=u8(0xFF, 2, 0x13))
    elif name == "transpose_u4":
        columns = np.repeat(np.arange(8, dtype=np.uint8) * np.uint8(0x11), 4)
        yield known(columns, packed=np.tile(u8(0x10, 0x32, 0x54, 0x76), 8), rows=8, cols=8)
        odd = u8(0x21, 0x43, 0x65, 0x87, 0xF9)
        yield known(u8(0x41, 0x27, 0x85, 0x63, 0x09), packed=odd, rows=3, cols=3)
    elif name == "fuse_scales_and_zeros":
        scales = cast([0.5, -2, 60000], "float16")
        fused = cast([0.5, -4, -2, 6, 60000, -np.inf], "float16")
        yield known(fused, scales=scales, zeros=cast([8, 3, 2], "float16"))
        yield known(cast([0.5, -0.0, -2, 0.0, 60000, -0.0], "float16"), scales=scales)
    elif name == "interleave_output_dims":
        yield known(u8([1, 5, 2, 6], [3, 7, 4, 8]), a=u8([1, 2], [3, 4]), b=u8([5, 6], [7, 8]))
    elif name == "adjust_ue8m0_scale_for_half":
        yield known(u8(*[0] * 113, *range(1, 31), *[30] * 113), scales=u8(*range(256)))
    else:
        scales, out = cast([[1, 2049], [0.5, 1e5]], "float32"), [[1, 2048], [0.5, np.inf]]
        repeated = np.repeat(cast(out, "float16"), 128, axis=1)
        yield known(repeated, scales=scales, dtype="float16", block_size=128)
