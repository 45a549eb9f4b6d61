"""The fewest, longest lines that a streaming kernel can walk a tensor in. For backends."""

from typing import NamedTuple

from samebits import arrays
from samebits.arrays import Array, Extent, striding
from samebits.formats.layout import Layout, ceil_div


class FloatLines(NamedTuple):
    """Element `i` of line `l` is at `l * row_stride + i * column_stride`."""

    number: int
    elems: int
    row_stride: int
    column_stride: int
    wrap: int | None = None
    """If set, the one line instead runs through the rows of a matrix of this many columns."""

    @property
    def transposed(self) -> bool:
        return self.number > 1 and self.row_stride == 1 and self.column_stride != 1


def lines_of(layout: Layout, x: Array) -> FloatLines:
    """For the matrix `x` of a quantize task. No block crosses from one line to the next."""
    (rows, columns), blocks = layout.matrix, layout.encoding.format.blocks
    row_stride, column_stride = arrays.strides(x)
    block = layout.encoding.block_elems
    whole_blocks = block is not None and columns % block == 0
    if striding.is_dense(x) and (whole_blocks or layout.lines == 1) and blocks.rows == 1:
        return FloatLines(1, rows * columns, 0, 1)
    if whole_blocks or blocks.span == "row" or rows == 1:
        return FloatLines(rows, columns, row_stride, column_stride)
    return FloatLines(1, rows * columns, row_stride, column_stride, columns)


class StoredLines(NamedTuple):
    number: int
    elems: int
    sub_blocks: int
    codes: int
    """The codes of one line, padding included."""


def stored_lines(layout: Layout) -> StoredLines:
    """Rows of whole blocks follow each other without a gap, so they are one line."""
    fields, block = layout.encoding.fields, layout.encoding.block_elems
    gapless = block is not None and layout.line_elems % block == 0
    gapless &= not {"group", "row_scale"} & fields.keys()
    merged = layout.lines if gapless and layout.encoding.format.blocks.rows == 1 else 1
    sub_blocks = layout.line_values("sub_scale" if "sub_scale" in fields else "scale")
    sizes = (layout.line_elems, sub_blocks, layout.line_values("code"))
    return StoredLines(layout.lines // merged, *(size * merged for size in sizes))


def sum_levels(count: int, radix: int) -> list[int]:
    """How many sums each pass leaves, if it adds `radix` values into one, until one is left."""
    levels = [max(ceil_div(count, radix), 1)]
    while levels[-1] > 1:
        levels.append(ceil_div(levels[-1], radix))
    return levels


def sum_workspace(levels: list[int]) -> dict[str, Extent]:
    """For center: each pass's sums, and how many scales each of those stands for."""
    return {
        f"{name}.{level}": Extent((count,), dtype)
        for level, count in enumerate(levels)
        for name, dtype in (("sums", "float32"), ("kept", "int64"))
    }
