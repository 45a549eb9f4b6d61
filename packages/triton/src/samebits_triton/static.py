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
from samebits.formats import codebook
from samebits_triton import buffers, tables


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


assert Fields._fields == spec.FIELD_NAMES


def planes_of(encoding: Encoding, operands: Buffers, prefix: str = "") -> Fields:
    return Fields(**{name: operands[prefix + f.plane] for name, f in encoding.fields.items()})


def weight_of(encoding: Encoding, operands: Buffers) -> Fields:
    """A matmul's: the tiles, and the planes of nested scales as they are stored."""
    stored = {name: operands.get(field.plane) for name, field in encoding.fields.items()}
    return Fields(*(operands.get(f"tile.{name}", stored.get(name)) for name in Fields._fields))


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


@dataclass(frozen=True, eq=False)
class StaticFormat:
    code: StaticField
    scale: StaticField
    sub_scale: StaticField | None
    minimum: StaticField | None
    sub_minimum: StaticField | None
    zero_point: StaticField | None
    sum: StaticField | None
    group: StaticField | None
    nested_scale: StaticField | None
    nested_offset: StaticField | None
    block_elems: int | None
    sub_block_elems: int | None
    largest_code: int
    zero_code: int
    offset: int
    adds_minimum: bool
    sub_scale_range: tuple[int, int]
    padded: bool
    table_bits: tuple[int, ...]
    """As int32, since Triton would turn a float constant of -0 into +0. Empty if it is large."""
    large_table: bool
    minifloat: spec.Minifloat | None
    block_rows: int
    scale_floor: float
    nested_scale_floor: float
    ue8m0_scales: bool
    scale_carry: int
    rank_shift: int
    first_rank: int
    divisor_factors: tuple[float, float] | None
    encoder: spec.Encoder | None
    threshold_cells: tuple[int, ...]
    codes: tuple[int, ...]
    """The code below the first threshold, then the one above each."""
    reordered: bool
    """Whether those are anything but 0, 1, 2 and so on."""
    slab_elems: int


@dataclass(frozen=True, eq=False)
class StaticPlane:
    fields: tuple[StaticField, ...]


@dataclass(frozen=True, eq=False)
class StaticProduct:
    x_block_elems: int | None
    factor: float
    terms_per_block: int
    scale_stride: int
    """From the scale of one whole row to that of the next."""
    table_words: tuple[int, ...]
    """The table's int8 image, four entries to a little-endian int32."""


_DTYPES: Mapping[str, Any] = {
    name: getattr(tl, name) for name in ("uint8", "int8", "int32", "float16", "bfloat16", "float32")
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
def format_of(encoding: Encoding, alignment: int = 1) -> StaticFormat:
    """`alignment` is that of the plane of records in bytes, up to 4."""
    format = encoding.format
    fields: dict[str, Any] = {
        name: _field(encoding.fields.get(name), alignment) for name in Fields._fields
    }
    cells = (
        codebook.cells(format.encoder) if isinstance(format.encoder, spec.CodebookEncoder) else ()
    )
    split = [index for index, cell in enumerate(cells) if cell.below != cell.above]
    codes = [cell.below for cell in cells[:1]] + [cells[index].above for index in split]
    table = np.array(format.decoder.table, np.float32).view(np.int32)
    large_table = len(table) > tables.MOST_CONSTANT_LEVELS
    nearest = isinstance(format.encoder, spec.NearestEncoder)
    ranks = codebook.ranks(format.decoder.table) if nearest else codebook.Ranks(0, 0, ())
    return StaticFormat(
        **fields,
        block_elems=encoding.block_elems,
        sub_block_elems=encoding.sub_block_elems,
        largest_code=encoding.largest_code,
        zero_code=encoding.zero_code,
        offset=format.decoder.offset,
        adds_minimum=encoding.adds_minimum,
        sub_scale_range=encoding.sub_scale_range,
        padded=format.blocks.tail == "padded",
        table_bits=() if large_table else tuple(table.tolist()),
        large_table=large_table,
        minifloat=format.decoder.minifloat,
        block_rows=format.blocks.rows,
        scale_floor=encoding.scale_floor,
        nested_scale_floor=(encoding.nested or encoding).scale_floor,
        ue8m0_scales=format.decoder.scale == "ue8m0",
        scale_carry=encoding.scale_carry,
        rank_shift=ranks.shift,
        first_rank=ranks.first,
        divisor_factors=encoding.divisor_factors,
        encoder=format.encoder,
        threshold_cells=tuple(split),
        codes=tuple(codes),
        reordered=codes != list(range(len(codes))),
        slab_elems=buffers.slab_elems(encoding.fields["code"].bits),
    )


@functools.cache
def plane_of(encoding: Encoding, field_names: tuple[str, ...]) -> StaticPlane:
    return StaticPlane(tuple(getattr(format_of(encoding), name) for name in field_names))


@functools.cache
def product_of(encoding: Encoding) -> StaticProduct:
    words = np.array(encoding.integer_table, np.int8).view("<i4")
    return StaticProduct(
        x_block_elems=encoding.activation.block_elems,
        factor=encoding.product_factor,
        terms_per_block=encoding.terms_per_block,
        scale_stride=int(encoding.format.blocks.size != "tensor"),
        table_words=tuple(words.tolist()),
    )


class _Members:
    """Compared and hashed by identity, which is all that a launch has time for."""

    def __init__(self, **members: Any) -> None:
        vars(self).update(members)

    def __repr__(self) -> str:
        return repr(vars(self))


@functools.lru_cache(maxsize=None, typed=True)
def for_compiler(value: Any) -> Any:
    """The same value with every member a `tl.constexpr`, as the compiler needs to pass it on."""
    return _wrap_members(value)


def _wrap_members(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(tl.constexpr(_wrap_members(item)) for item in value)
    if not dataclasses.is_dataclass(value):
        return value
    names = [field.name for field in dataclasses.fields(value)]
    names += [name for name, member in vars(type(value)).items() if isinstance(member, property)]
    return _Members(**{name: tl.constexpr(_wrap_members(getattr(value, name))) for name in names})
