"""Worked examples. The code that a page shows is run, and the figures are what it leaves."""

import contextlib
import io
import itertools
import re
import textwrap
from typing import Any

import numpy as np

import samebits as sb
from samebits import spec
from samebits.arrays import HostArray
from samebits.formats.encoding import Encoding
from samebits.formats.slicing import Cut
from samebits.reference import fields, product
from samebits_conformance import select
from samebits_conformance.case import Problem
from samebits_conformance.cases import attention, building
from samebits_conformance.source import Source
from tools.site import markup

_IMPORTS = "import numpy as np\nimport samebits as sb\n\n"
_SHOWN = 8
_LONGEST_ARRAY = 256
_LONGEST_LINE = 80
_FLOATS = "x = np.array([[0.5, -1.25, 2.0, 0.1]], np.float32)\n"
_FOLDED = """\
w = sb.quantize(np.array([[0.5, -1.25, 2.0, 0.1, 0.3, -0.2]], np.float32), "int4_group")
x = np.array([[4, -1, 0.7, 2, 0, -3]], np.float32)

packed, dw = w.planes["codes"][0], np.float32(w.planes["scales"][0, 0])
qw = np.stack([packed & 15, packed >> 4], axis=1).ravel().astype(int) - w.planes["zeros"][0, 0]
A = np.abs(qw.astype(np.float32) * dw).max()
F, Dw = np.float32(127 * 256) / A, A / np.float32(127)
r = int(np.rint(dw * F))
w8 = (qw * r + 128) >> 8
print("qw", qw, "dw", dw, "A", A)
print("F", F, "r", r, "w8", w8, "Dw", Dw)

planes = sb.fold_activations(x).planes
qx, m, Dx = planes["codes"][0, :6], planes["multipliers"][0, 0], planes["steps"][0]
S = m * (w8 @ qx)
y = np.float32(S) * (Dx * Dw)
print("qx", qx, "m", m, "Dx", Dx)
print("S", S, "y", y, "matmul", sb.matmul(x, sb.prepare(w, fold=True))[0, 0])"""
_NESTED = """\
x = np.repeat(np.array([1.0, 2.5, 0.75], np.float32), 64)
w = sb.quantize(x, "{}", nested=True)
for name in ("absmax", "nested_absmax", "nested_offset"):
    print(name, w.planes[name])
print("decoded", sb.dequantize(w, "float32")[::64])"""
_PRINTING = {
    "quantize": _FLOATS
    + 'w = sb.quantize(x, "int8_rowwise")\n'
    + "for name, plane in w.planes.items():\n"
    + "    print(name, plane.dtype, plane)",
    "dequantize": _FLOATS
    + 'w = sb.quantize(x, "int8_rowwise")\n'
    + 'print(sb.dequantize(w, "float32"))\n'
    + 'print(sb.dequantize(w, "bfloat16"))',
    "fold_activations": "x = np.zeros(130, np.float32)\n"
    + "x[[0, 1, 129]] = 4, -1, 1\n"
    + "planes = sb.fold_activations(x).planes\n"
    + 'print(planes["codes"][[0, 1, 129]], planes["multipliers"], planes["steps"])',
    "folded_matmul": _FOLDED,
    "prepare": _FLOATS
    + 'w = sb.quantize(x, "nf4")\n'
    + 'print(w.planes["codes"], sb.unprepare(sb.prepare(w)).planes["codes"])',
}
_MATMUL = """\
i = np.arange(576, dtype=np.float32)[None]
w = sb.quantize((i * 37 % 29 - 13) / (i + 16), "int4_group")
x = (i * 11 % 17 - 8) / 4
y = sb.matmul(x, w)"""


def _run(code: str) -> tuple[dict[str, Any], str]:
    """The code's variables, and the code with what it printed."""
    variables: dict[str, Any] = {}
    with contextlib.redirect_stdout(io.StringIO()) as output:
        exec(_IMPORTS + code, variables)
    printed = output.getvalue()
    return variables, markup.join(
        markup.fenced(_IMPORTS + code, "python"), printed and markup.fenced(printed)
    )


def section(example: str) -> str:
    """Its figures would only crowd the results of a search."""
    return markup.section("Worked example { data-search-exclude }", example)


def of_format(encoding: Encoding) -> str:
    format = encoding.format
    count = encoding.block_elems if format.blocks.tail == "refused" else _SHOWN
    assert count is not None
    columns: dict[str, HostArray] = {}
    if format.encoder is None:
        w = building.random_tensor(Source(format.name), encoding, (1, count))
        intro = "samebits only reads this format, so the example starts from arbitrary bytes."
    else:
        spread = f" * (1 + i // {format.blocks.sub_size})" if format.blocks.sub_size else ""
        variables, intro = _run(
            f"i = np.arange({count}, dtype=np.float32)[None]\n"
            f"x = (i * 37 % 29 - 13){spread} / 8\n"
            f'w = sb.quantize(x, "{format.name}")'
        )
        w, columns["x"] = variables["w"], variables["x"]
    values = fields.unpack(w.layout, w.planes)
    columns |= {"code": values.pop("code"), "decoded": sb.dequantize(w, "float32")}
    scalars = ([f"`{n}`", ", ".join(map(markup.number, v.ravel()))] for n, v in values.items())
    elements = (
        [i, *(markup.number(column.ravel()[i]) for column in columns.values())]
        for i in range(min(count, _SHOWN))
    )
    dumps = "\n".join(f"# {name}\n{markup.hex_dump(plane)}" for name, plane in w.planes.items())
    return markup.join(
        intro,
        markup.table(["Field", "Value"], scalars),
        f"The first {_SHOWN} elements:" if count > _SHOWN else "",
        markup.table(["i", *columns], elements),
        "The bytes of `w.planes`:",
        markup.fenced(dumps),
        *(["With nested scales:", _run(_NESTED.format(format.name))[1]] if format.nesting else []),
    )


def special_blocks(encoding: Encoding) -> str:
    """What each field holds for a block of zeros, and for one of NaNs."""
    if encoding.format.encoder is None:
        return ""

    def stored(value: float) -> dict[str, str]:
        x = np.full((1, encoding.block_elems or 1), value, np.float32)
        w = sb.quantize(x, encoding.format.name, backend="reference")
        return {
            name: _field(each.flat[0]) for name, each in fields.unpack(w.layout, w.planes).items()
        }

    zeros, nans = stored(0), stored(np.nan)
    rows = ([f"`{name}`", zeros[name], nans[name]] for name in zeros)
    return markup.join(
        "### Special blocks { data-search-exclude }",
        "The rules above give these fields to a tensor of one block, if that is all +0 or holds a "
        "NaN. The bits of a float are in parentheses.",
        markup.table(["Field", "A block of +0", "A block that is not finite"], rows),
    )


def _field(value: Any) -> str:
    if isinstance(value, np.integer):
        return str(value)
    return f"{markup.number(value)} (`0x{value.tobytes()[::-1].hex()}`)"


def of_operation(name: str) -> str:
    if spec.load().operations[name].namespace and name not in attention.OPERATIONS:
        return _from_known_case(spec.load().operations[name])
    if name == "matmul":
        return _matmul()
    return _run(_PRINTING[name])[1] if name in _PRINTING else ""


def _matmul() -> str:
    variables, code = _run(_MATMUL)
    w, y = variables["w"], variables["y"].ravel()[0]
    activation = w.layout.encoding.activation
    x = sb.quantize(variables["x"], activation.format.name, **activation.params)
    terms = product.Terms(w.layout, *(fields.unpack(t.layout, t.planes) for t in (w, x)))
    rows, total = [], np.float32(0)
    for index, (start, stop) in enumerate(itertools.pairwise(Cut.whole(w.shape[1]).edges)):
        partial = np.float32(0)
        for dot, factor, _ in terms.between(start, stop):
            term = (dot * factor).ravel()[0]
            partial += term
            floats = map(markup.number, (factor.ravel()[0], term, partial))
            rows.append([index, int(dot.item()), *floats])
        total += partial
    if total != y:
        raise AssertionError(f"the example's terms add up to {total}, but the matmul gives {y}")
    return markup.join(
        code,
        f"x becomes `{activation!r}`. Each of its blocks makes one term, and the other slices are "
        "empty.",
        markup.table(["Slice", "Σ qw·qx", "dw·dx", "Term", "The slice so far"], rows),
        f"The slices, added in order, give `y` = {markup.number(y)}.",
    )


def _from_known_case(operation: spec.Operation) -> str:
    """From the first of the suite's cases with a known answer."""
    problem = select([f"{operation.namespace}:{operation.name}:known:*"])[0].build()
    assert isinstance(problem, Problem)
    lines = [f"{argument} = {_literal(value)}" for argument, value in problem.arguments.items()]
    call = f"sb.{operation.function}({', '.join(f'{each}={each}' for each in problem.arguments)})"
    with np.printoptions(threshold=_LONGEST_ARRAY):
        return _run("\n".join([*lines, f"print({call})"]))[1]


def _literal(value: object) -> str:
    if not isinstance(value, np.ndarray):
        return repr(value)
    if value.ndim == 1 and np.array_equal(value, np.arange(len(value))):
        return f"np.arange({len(value)}, dtype=np.{value.dtype})"
    values = re.sub(r"\b(inf|nan)\b", r"np.\1", str(value.tolist()))
    call = f"np.array({values}, np.{value.dtype})"
    return textwrap.fill(call, _LONGEST_LINE, subsequent_indent="    ")
