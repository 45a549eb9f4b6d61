"""The values that the rules name, and the tables that show them."""

import collections
import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from samebits import spec
from samebits.folding.tiling import level_factor
from samebits.formats.encoding import Encoding
from tools.site import markup

SHARED_PAGE = "operations/shared.md"
_MOST_ROWS_OPEN = 16
_LARGEST_DECIMAL = 1 << 24

FORMAT_MEANINGS = {
    "sub_block_elems": "The elements of a sub-block.",
    "outer_blocks": "With nested scales, how many blocks make an outer block.",
    "largest_code": "The highest code.",
    "code_offset": "What decoding subtracts from a code.",
    "sub_scale_offset": "What decoding subtracts from a stored sub-scale.",
    "lowest_sub_scale": "The lowest sub-scale, without its offset.",
    "highest_sub_scale": "The highest sub-scale, without its offset.",
    "divisor": "What decoding divides by.",
    "scale_floor": "This format's own floor for a stored scale.",
    "table": "The level of each code.",
    "largest_level": "The largest finite level.",
    "thresholds": "The boundaries between the codes, in ascending order.",
    "order": "The code for each number of thresholds below an element.",
    "sign_code": "What the code of a negative element adds.",
    "rounds_up_above": "For each scale rule, the largest significand that rounds down.",
    "element_floor": "In a search, an element of a smaller magnitude reads as +0.",
    "tenth": "The f32 nearest to 0.1.",
    "first_tenth": "How far the lowest trial moves its numerator, in tenths.",
    "last_tenth": "How far the highest trial moves its numerator, in tenths.",
    "first_trial": "The f32 nearest to first_tenth / 10.",
    "search_rounds": "How often the search goes through a sub-block.",
    "search_steps": "How far the trials move their numerator to either side.",
    "table_scale": "What the matmuls multiply the levels by, to make integers of them.",
    "integer_table": "The integer level of each code, which is rne(table[code] * table_scale).",
    "level_factor": "What the matmuls multiply a scale by, to suit their integer levels.",
    "least_level": "In folding, a row's amax is at least this many times a factor in use.",
}


class Constant(NamedTuple):
    name: str
    page: str
    """The one that defines it."""
    value: Any
    meaning: str


class _ByFormat(dict[str, Any]):
    """The value of a constant that each format gives for itself."""


@functools.cache
def shared() -> dict[str, Constant]:
    arithmetic, found = spec.load().arithmetic, {}
    for field in dataclasses.fields(arithmetic):
        name, value = field.name.removesuffix("_log2"), getattr(arithmetic, field.name)
        if name not in ("rules", "meanings", "notation"):
            value = value if name == field.name else 2.0**value
            if name == "nan_bits":
                value = {dtype: hex(bits) for dtype, bits in value.items()}
            found[name] = Constant(name, SHARED_PAGE, value, arithmetic.meanings[name])
    return found


def of_operation(operation: spec.Operation) -> dict[str, Constant]:
    """With those that it inherits."""
    parent = operation.inherits
    return (of_operation(spec.load().operations[parent]) if parent else {}) | {
        name: Constant(name, f"operations/{operation.name}.md", each.number, each.text)
        for name, each in operation.constants.items()
    }


def of_model(page: str) -> dict[str, Constant]:
    read_only = spec.load().read_only
    found = (
        Constant("read_only_formats", page, read_only.formats, "ggml's types without kernels."),
        Constant("targets", page, read_only.targets, "What they are converted to."),
        Constant("more_bits", page, read_only.more_bits, "The bits that a target should add."),
    )
    return {each.name: each for each in found}


@functools.cache
def of_format(format: spec.Format) -> dict[str, Constant]:
    values = dict(_format_values(Encoding.of(format.name, {})))
    return {
        name: Constant(name, f"formats/{format.name}.md", values[name], meaning)
        for name, meaning in FORMAT_MEANINGS.items()
        if values.get(name) not in (None, (), {})
    }


def of_all_formats(page: str) -> dict[str, Constant]:
    """For a page whose rules hold for several formats."""
    values: dict[str, _ByFormat] = collections.defaultdict(_ByFormat)
    for format in spec.load().formats.values():
        for name, each in of_format(format).items():
            values[name][format.name] = each.value
    return {name: Constant(name, page, values[name], FORMAT_MEANINGS[name]) for name in values}


def _format_values(encoding: Encoding) -> Iterator[tuple[str, Any]]:
    format = encoding.format
    decoder, encoder = format.decoder, format.encoder
    yield "sub_block_elems", format.blocks.sub_size
    yield "outer_blocks", format.nesting and format.nesting.block_size
    yield "divisor", decoder.divisor
    yield "scale_floor", decoder.scale_floor_log2 and encoding.scale_floor
    yield "table", decoder.table
    yield "largest_level", decoder.minifloat and decoder.minifloat.largest
    yield "sign_code", getattr(decoder.minifloat or encoder, "sign_code", 0) or None
    if not decoder.table and "zero_point" not in format.fields:
        yield "code_offset", decoder.offset
    if not decoder.table and encoding.fields["code"].dtype == "uint8":
        yield "largest_code", encoding.largest_code
    if "sub_scale" in format.fields:
        yield "sub_scale_offset", decoder.sub_scale_offset
        yield from zip(
            ("lowest_sub_scale", "highest_sub_scale"), encoding.sub_scale_range, strict=True
        )
    for name in ("thresholds", "order", "rounds_up_above", "first_tenth", "last_tenth"):
        yield name, getattr(encoder, name, None)
    yield "search_rounds", getattr(encoder, "rounds", None)
    yield "search_steps", getattr(encoder, "steps", None)
    if isinstance(encoder, spec.Searching):
        yield "element_floor", encoding.element_floor
    if isinstance(encoder, spec.SearchEncoder):
        yield "tenth", spec.TENTH
        yield "first_trial", encoder.first_trial if encoder.family == "range_search" else None
    if format.folds:
        yield "table_scale", format.table_scale
        yield "integer_table", encoding.integer_table
        yield "level_factor", level_factor(encoding)
        yield "least_level", (format.fold and format.fold.least_level) or decoder.divisor


def link(constant: Constant) -> str:
    """From a generated page, all of which are one folder down."""
    return f"[{markup.escape(constant.name)}](../{constant.page}#{constant.name})"


def section(constants: list[Constant], page: str) -> str:
    """A constant is an anchor on its own page, and elsewhere a link to that."""
    rows, lists = [], []
    for each in constants:
        own = each.page == page
        name = f"`{each.name}`{{ #{each.name} }}" if own else f"<code>{link(each)}</code>"
        if _is_list(each.value) and own:
            lists.append(_list(each))
        rows.append([name, _cell(each, own), markup.escape(each.meaning)])
    table = markup.table(["Constant", "Value", "Meaning"], rows)
    return markup.section("Constants", table, *lists)


def _is_list(value: Any) -> bool:
    return isinstance(value, tuple) and isinstance(value[0], float)


def _cell(constant: Constant, own: bool) -> str:
    if _is_list(constant.value):
        return "It is listed below." if own else "The link leads to its list."
    if not isinstance(constant.value, _ByFormat):
        return _value(constant.value)
    groups = collections.defaultdict(list)
    for format, value in constant.value.items():
        shown = "A list" if isinstance(value, tuple | Mapping) else _value(value)
        groups[shown].append(f"[`{format}`](../formats/{format}.md#{constant.name})")
    return ";<br>".join(f"{shown} in {', '.join(formats)}" for shown, formats in groups.items())


def _value(value: Any) -> str:
    if isinstance(value, Mapping):
        return ";<br>".join(f"{key}: {_value(each)}" for key, each in value.items())
    if isinstance(value, tuple):
        return ", ".join(map(_value, value))
    if isinstance(value, int):
        return str(value) if value < _LARGEST_DECIMAL else f"`{value:#x}`"
    if isinstance(value, str):
        return f"`{value}`"
    fraction, exponent = math.frexp(value)
    if fraction == 0.5 and not 0.25 <= value <= 4:
        return f"2^{exponent - 1}"
    decimal = markup.number(np.float32(value))
    return decimal.removesuffix(".0") if float(decimal) == value else f"{decimal} ({_bits(value)})"


def _bits(value: float) -> str:
    return "" if math.isnan(value) else f"`{int(np.float32(value).view(np.uint32)):#010x}`"


def _list(constant: Constant) -> str:
    rows = ([i, markup.number(np.float32(v)), _bits(v)] for i, v in enumerate(constant.value))
    text = markup.table(["i", f"`{constant.name}[i]`", "Its f32 bits"], rows)
    folded = "???" if len(constant.value) > _MOST_ROWS_OPEN else "???+"
    title = f"The {len(constant.value)} values of `{constant.name}`"
    return f'{folded} abstract "{title}"\n\n    ' + text.replace("\n", "\n    ")
