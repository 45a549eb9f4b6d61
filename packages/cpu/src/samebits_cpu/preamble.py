"""The spec as C constants, put in front of a kernel's source."""

import math
import re
from collections.abc import Iterable
from typing import NamedTuple

from samebits import spec
from samebits.arrays import dtypes
from samebits.backend import Encoding, Field, Tiling
from samebits.folding.tiling import FIELDS, TileField
from samebits.formats import constants
from samebits.formats.constants import Constant
from samebits_cpu.targets import ISAS, Target

DTYPES = {name: number for number, name in enumerate(dtypes.MOVABLE)}
SIZES = {
    "SPAN_ELEMS": 1024,
    "LINEAR_ROWS": 4,
    "MATMUL_ROWS": 16,
    "MATMUL_TOKENS": 256,
    "FOLDED_BLOCK_TOKENS": 288,
}
"""The sizes of work items, which kernels and planners must agree on."""


class Source(NamedTuple):
    """What one library is made of."""

    file: str
    format: Encoding | Tiling | None = None
    constants: tuple[tuple[str, int], ...] = ()


def preamble(source: Source, target: Target, text: str) -> str:
    """Defines only what `text` names, so formats that differ in nothing else share a library."""
    values: dict[str, Constant | str] = {**constants.shared(), **SIZES, **dict(source.constants)}
    values |= {name.upper(): number for name, number in DTYPES.items()}
    values |= {name.upper(): name in (target.isa, ISAS[target.isa].extends) for name in ISAS}
    values["LANES"] = ISAS[target.isa].lanes
    if isinstance(source.format, Tiling):
        values |= _of_tiling(source.format)
    elif source.format is not None:
        values |= _of_encoding(source.format)
    words = set(re.findall(r"\w+", text))
    # A macro puts together the names of a tile's fields.
    words |= {name for name in values if name.rpartition("_")[0] in words and "##" in text}
    return "".join(_declare(name, value) for name, value in values.items() if name in words)


def _declare(name: str, value: Constant | str) -> str:
    if not isinstance(value, tuple):
        return f"#define {name} {value if isinstance(value, str) else f'({_literal(value)})'}\n"
    kind = "float" if isinstance(value[0], float) else "signed char" if name == "LEVELS" else "int"
    return f"static const {kind} {name}[] = {_braced(f'({kind}){_literal(v)}' for v in value)};\n"


def _literal(value: bool | int | float) -> str:
    if not isinstance(value, float):
        return str(int(value))
    if math.isnan(value):
        return '__builtin_nanf("")'
    return f"{value.hex()}f".replace("inff", "__builtin_inff()")


def _braced(members: Iterable[object]) -> str:
    return f"{{{', '.join(map(str, members))}}}"


def _of_tiling(tiling: Tiling) -> dict[str, Constant | str]:
    values: dict[str, Constant | str] = {**constants.of_tiling(tiling)}
    values["LEVELS"] = tiling.table or (0,) * 16
    for name in FIELDS:
        dtype = tiling.fields.get(name, TileField("uint8", 0, 0)).dtype
        bits = 8 * dtypes.numpy_dtype(dtype).itemsize
        values[f"{name.upper()}_DTYPE"] = DTYPES[dtype]
        values[f"{name.upper()}_TYPE"] = f"{'i' if dtype.startswith('int') else 'u'}{bits}"
        values[f"{name.upper()}_PAIR"] = f"u{2 * bits}"
    return values


def _of_encoding(encoding: Encoding) -> dict[str, Constant | str]:
    values: dict[str, Constant | str] = {**constants.of(encoding)}
    for name, chosen in constants.choices_of(encoding).items():
        numbers = {choice: number for number, choice in enumerate(constants.CHOICES[name])}
        values |= {name: numbers[chosen]} | {choice.upper(): n for choice, n in numbers.items()}
    encoder, product = encoding.format.encoder, encoding.format.matmul
    thresholds = getattr(encoder, "thresholds", ())
    definitions = (
        f"static const Field {name.upper()} = {_field(plane, encoding.fields.get(name))};"
        for plane, name in enumerate(spec.FIELD_NAMES)
    )
    return values | {
        "FIELD_COUNT": len(spec.FIELD_NAMES),
        "FIELD_DEFINITIONS": " ".join(definitions),
        "THRESHOLD_COUNT": len(thresholds),
        "THRESHOLDS": thresholds or (0.0,),
        "ORDER": getattr(encoder, "order", ()) or tuple(range(len(thresholds) + 1)),
        "LEVELS": (product and encoding.integer_table) or (0,) * 16,
        "WHOLE_ROW": product is not None and product.sum == "whole_row",
    }


def _field(plane: int, field: Field | None) -> str:
    """As the Field of fields.h."""
    if field is None:
        return _braced((plane, 0, 0, 1))
    pieces = field.pieces or (spec.Piece(0, 1, field.bits),)
    members = (
        (p.byte, p.count, p.bits, len(p.lanes), p.lanes[0], p.lane_step, p.run, p.first, p.shift)
        for p in pieces
    )
    record = field.record_values, field.record_bytes or field.bits // 8
    listed = len(pieces), _braced(map(_braced, members))
    return _braced((plane, DTYPES[field.dtype], field.bits, *record, *listed))
