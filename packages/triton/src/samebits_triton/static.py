"""The spec as compile-time arguments of the kernels.

Triton keys its caches on the repr of such an argument, so each holds all that a kernel reads.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import triton.language as tl

from samebits import spec
from samebits.backend import Array, Buffers, Encoding, Field
from samebits.folding.tiling import FIELDS, Tiling
from samebits.formats import constants
from samebits_triton import prepared, tables


class Fields(NamedTuple):
    """For each field, the buffer that holds it, or None."""

    code: Array = None
    scale: Array = None
    sub_scale: Array = None
    minimum: Array = None
    sub_minimum: Array = None
    zero_point: Array = None
    sum: Array = None
    group: Array = None
    nested_scale: Array = None
    nested_offset: Array = None
    row_scale: Array = None


assert Fields._fields == spec.FIELD_NAMES


def planes_of(encoding: Encoding, buffers: Buffers, prefix: str = "") -> Fields:
    return Fields(**{name: buffers[prefix + f.plane] for name, f in encoding.fields.items()})


def weight_of(encoding: Encoding, buffers: Buffers) -> Fields:
    """A matmul's weight: the prepared tiles, and the planes of nested scales as they are stored."""
    stored = {name: buffers.get(field.plane) for name, field in encoding.fields.items()}
    return Fields(*(buffers.get(f"tile.{name}", stored.get(name)) for name in Fields._fields))


@dataclass(frozen=True, eq=False)
class StaticField:
    dtype: Any
    bits: int
    elems: int | None
    pieces: tuple[spec.Piece, ...]
    record_values: int
    record_bytes: int
    word_bytes: int
    """The widest load to which each of its pieces is aligned, in every record."""


class Static:
    """Compared and hashed by identity, which is all that a launch has time for."""

    def __init__(self, **members: Any) -> None:
        vars(self).update(members)

    def __repr__(self) -> str:
        return repr(vars(self))


_DTYPES: Mapping[str, Any] = {
    name: getattr(tl, name)
    for name in ("uint8", "int8", "int16", "int32", "float16", "bfloat16", "float32")
}


def _field(field: Field | None, alignment: int) -> StaticField | None:
    if field is None:
        return None
    return StaticField(
        _DTYPES[field.dtype],
        field.bits,
        field.elems,
        field.pieces,
        field.record_values,
        field.record_bytes,
        math.gcd(alignment, field.record_bytes, *(piece.byte for piece in field.pieces)),
    )


@functools.cache
def format_of(encoding: Encoding, alignment: int = 1) -> Static:
    """The scalars of `samebits.formats.constants` in lower case, and each field or None.

    `alignment` is that of the plane of records in bytes, up to 4.
    """
    flat: dict[str, Any] = constants.of(encoding) | constants.choices_of(encoding)
    return Static(
        **{name.lower(): value for name, value in flat.items() if not isinstance(value, tuple)},
        **{name: _field(encoding.fields.get(name), alignment) for name in Fields._fields},
        **_tables(flat),
        k_tile_elems=prepared.k_tile_elems(encoding.fields["code"].bits),
    )


def _tables(flat: Mapping[str, Any]) -> dict[str, Any]:
    """The short tables, in the forms from which a kernel builds them in registers."""
    is_large = flat["TABLE_SIZE"] > tables.MOST_CONSTANT_LEVELS
    levels = () if is_large else flat["TABLE"][: flat["TABLE_SIZE"]]
    above, below = zip(*(divmod(pair, 256) for pair in flat["CELL_CODES"]), strict=True)
    split = [cell for cell in range(len(above)) if above[cell] != below[cell]]
    # The code below the first threshold, then the one above each.
    codes = (below[0], *(above[cell] for cell in split))
    return {
        "large_table": is_large,
        "levels": levels,
        # As int32, since Triton would turn a float constant of -0 into +0.
        "table_bits": tuple(np.array(levels, np.float32).view(np.int32).tolist()),
        "table_words": tuple(word for name, word in flat.items() if name.startswith("TABLE_WORD")),
        "threshold_cells": tuple(split),
        "thresholds": tuple(flat["CELL_THRESHOLDS"][cell] for cell in split),
        "codes": codes,
        "reordered": codes != tuple(range(len(codes))),
    }


@functools.cache
def plane_of(encoding: Encoding, field_names: tuple[str, ...]) -> Static:
    return Static(fields=tuple(getattr(format_of(encoding), name) for name in field_names))


@functools.cache
def tiling_of(tiling: Tiling) -> Static:
    """The scalars of `constants.of_tiling` in lower case, and the table and each field or None."""
    fields = {
        name: Static(dtype=_DTYPES[field.dtype], values=field.values, start=field.start)
        for name, field in tiling.fields.items()
    }
    table = tuple(_paired(tiling.table[i : i + 4]) for i in range(0, len(tiling.table), 4))
    return Static(
        **{name.lower(): value for name, value in constants.of_tiling(tiling).items()},
        **dict.fromkeys(FIELDS) | fields,
        table=table or None,
    )


def _paired(levels: tuple[int, ...]) -> tuple[int, ...]:
    """Four levels in the halves of two words, and the selector of those halves' high bytes.

    A level that a row lacks may overflow. The larger of two goes on top, where that does no harm.
    """
    words, selector = [], 0
    for word in range(2):
        low, high = sorted((2 * word, 2 * word + 1), key=lambda i: abs(levels[i]))
        words.append(levels[low] + (levels[high] << 16))
        selector |= (4 * word + 1) << 4 * low | (4 * word + 3) << 4 * high
    return (*words, selector)


@functools.lru_cache(maxsize=None, typed=True)
def for_compiler(value: Any) -> Any:
    """The same value with every member a `tl.constexpr`, as the compiler needs to pass it on."""
    return _wrap_members(value)


def _wrap_members(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(tl.constexpr(_wrap_members(item)) for item in value)
    if not (isinstance(value, Static) or dataclasses.is_dataclass(value)):
        return value
    names = [*vars(value), *(n for n, m in vars(type(value)).items() if isinstance(m, property))]
    return Static(**{name: tl.constexpr(_wrap_members(getattr(value, name))) for name in names})
