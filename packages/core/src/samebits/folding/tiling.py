"""What the tiles of a folded weight hold. docs/backends.md gives the layout byte by byte."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from samebits import spec
from samebits.arrays import Array, Extent
from samebits.errors import UnsupportedError
from samebits.formats.encoding import Encoding
from samebits.formats.layout import Layout, ceil_div

ROWS, COLUMNS = 16, 128
"""The shape of a tile, which is as wide as a block of x."""
RUN = 32
"""A run is this many columns of one row, whose codes lie together in a tile."""
FIELDS = ("scale", "sub_scale", "minimum", "sub_minimum", "zero_point", "factor", "phase")


class TileField(NamedTuple):
    dtype: str
    values: int
    """How many the field has for each row of a tile."""
    start: int
    """In bytes from the start of the tile."""


@dataclass(frozen=True)
class Tiling:
    """All that a kernel needs to know of a format. Formats that fold alike have equal ones."""

    code_bits: int
    code_offset: int
    """A level is the tile's unsigned code less this, and less any zero point."""
    table: tuple[int, ...]
    """If it is not empty, it gives the levels."""
    float_levels: bool
    """Whether the codes are E4M3."""
    sub_block_elems: int
    """The columns that share their scales, up to the width of a tile."""
    level_factor: float
    """dw is scale * sub_scale * this."""
    ue8m0_scales: bool
    adds_minimum: bool
    _fields: tuple[tuple[str, TileField], ...]
    tile_bytes: int
    paired_sub_scales: bool = False
    """Whether a sub-scale is the low nibble of its byte, and the sub-minimum the high one."""
    narrow: bool = False
    """Whether `scale` is a byte that holds r itself. Each row's F is then 1, or else 0."""

    @staticmethod
    def of(layout: Layout, tiles: Array | None = None) -> "Tiling":
        """Whether a weight's tiles are narrow depends on its values, so only `tiles` can tell."""
        narrow = Tiling.narrow_of(layout)
        if narrow and tiles is not None and tiles.shape[-1] == narrow.tile_bytes:
            return narrow
        return _tiling(layout.encoding, layout.blocks_cross_rows)

    @staticmethod
    def narrow_of(layout: Layout) -> "Tiling | None":
        is_possible = layout.encoding.nested and not layout.blocks_cross_rows
        return _narrow(layout.encoding) if is_possible else None

    @functools.cached_property
    def fields(self) -> Mapping[str, TileField]:
        """The format's fields or, where those are costly to read, `factor`: the rules' r or f."""
        return dict(self._fields)

    def extents(self, shape: tuple[int, ...]) -> dict[str, Extent]:
        """The buffers of a weight of this shape. `rows` has each row's F and Dw (fold.codes)."""
        *stack, n, k = shape
        row_tiles = ceil_div(n, ROWS)
        return {
            "tiles": Extent((*stack, k_tiles(k), row_tiles, self.tile_bytes), "uint8"),
            "rows": Extent((*stack, row_tiles * ROWS, 2), "float32"),
        }


EXPANDED = Tiling(8, 0, (), False, COLUMNS, 1.0, False, False, (), ROWS * COLUMNS)
"""The tiling of a backend's temporary copy of a weight as plain int8 (w8), with no fields."""


def k_tiles(k: int) -> int:
    """The tiles across K. There is always one, so that no kernel needs a case for K = 0."""
    return ceil_div(k, COLUMNS) or 1


def check_folds(encoding: Encoding) -> None:
    if not encoding.format.folds:
        usable = ", ".join(name for name, each in spec.load().formats.items() if each.folds)
        raise UnsupportedError(
            f"a {encoding.format.name} tensor cannot be folded; these formats can: {usable}"
        )


def level_factor(encoding: Encoding) -> float:
    """fold.levels."""
    format = encoding.format
    divisor = format.decoder.divisor or format.table_scale or 1
    return float(np.float32(1) / np.float32(divisor))


def _held_dtype(encoding: Encoding, name: str) -> str:
    """Tiles hold a field's value, where the stored bits would take a kernel further steps."""
    decoder = encoding.format.decoder
    if name == "scale" and decoder.scale == "e4m3":
        return "float16"
    return (
        "int8" if name == "sub_scale" and decoder.sub_scale_offset else encoding.fields[name].dtype
    )


@functools.cache
def _narrow(encoding: Encoding) -> Tiling:
    wide = _tiling(encoding, False)
    scale = wide.fields["factor"]._replace(dtype="uint8")
    end = scale.start + ROWS * scale.values
    return replace(wide, _fields=(("scale", scale),), tile_bytes=end, narrow=True)


@functools.cache
def _tiling(encoding: Encoding, crossing: bool) -> Tiling:
    check_folds(encoding)
    assert spec.load().fold.block_elems == COLUMNS
    format, code = encoding.format, encoding.fields["code"]
    table = encoding.integer_table
    float_levels = bool(format.decoder.table) and not table
    sub_block = min(encoding.sub_block_elems or COLUMNS, COLUMNS)
    has_factor = crossing or float_levels or encoding.nested or encoding.block_elems is None
    if (
        code.bits not in ((4,) if table else (2, 3, 4, 5, 6, 8))
        or sub_block not in (16, 32, 64, 128)
        or (crossing and not table)
        or ((has_factor or table) and {"minimum", "zero_point"} & encoding.fields.keys())
        or (format.blocks.rows > 1 and not has_factor)
    ):
        raise UnsupportedError(f"the tiles of a folded weight cannot hold {encoding}")

    held = {
        name: (_held_dtype(encoding, name), ceil_div(COLUMNS, field.elems or COLUMNS))
        for name, field in encoding.fields.items()
        if name in FIELDS and not has_factor
    }
    if has_factor:
        held["factor"] = "float16" if float_levels else "int16", COLUMNS // sub_block + crossing
    if crossing:
        held["phase"] = "uint8", 1
    paired = all(
        name in held and encoding.fields[name].bits <= 4 for name in ("sub_scale", "sub_minimum")
    )
    fields: list[tuple[str, TileField]] = []
    end = ROWS * COLUMNS * code.bits // 8
    for name in (name for name in FIELDS if name in held):
        dtype, values = held[name]
        if paired and name == "sub_minimum":
            fields.append((name, dict(fields)["sub_scale"]))
            continue
        fields.append((name, TileField(dtype, values, end)))
        end += Extent((ROWS, values), dtype).nbytes
    return Tiling(
        code_bits=code.bits,
        code_offset=128 if code.dtype == "int8" else format.decoder.offset,
        table=table,
        float_levels=float_levels,
        sub_block_elems=sub_block,
        level_factor=1.0 if has_factor else level_factor(encoding),
        ue8m0_scales=format.decoder.scale == "ue8m0" and not has_factor,
        adds_minimum=encoding.adds_minimum,
        _fields=tuple(fields),
        tile_bytes=end,
        paired_sub_scales=paired,
    )
