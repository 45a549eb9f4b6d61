"""An encoding applied to a shape: the exact extent of every plane."""

import functools
import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from samebits import spec
from samebits.arrays import Extent
from samebits.arrays.striding import as_matrix
from samebits.errors import ShapeError
from samebits.formats.encoding import Encoding


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def power_of_two(size: int, least: int = 1, most: int = 1 << 30) -> int:
    """The smallest power of two that is at least `size`, clamped to the bounds."""
    return min(max(1 << max(size - 1, 0).bit_length(), least), most)


def check_shape(shape: Sequence[int]) -> tuple[int, ...]:
    try:
        sizes = tuple(operator.index(size) for size in shape)
    except TypeError:
        sizes = (-1,)
    if any(size < 0 for size in sizes):
        raise ShapeError(f"shape is {shape!r}; expected a sequence of integers, none negative")
    return sizes


@dataclass(frozen=True)
class Layout:
    """Blocks start afresh on each of `lines` lines of `line_elems` elements.

    A line is a row, or the whole tensor where blocks cross rows.
    """

    encoding: Encoding
    shape: tuple[int, ...]

    @staticmethod
    @functools.lru_cache(maxsize=4096)
    def of(encoding: Encoding, shape: tuple[int, ...]) -> "Layout":
        blocks, name = encoding.format.blocks, encoding.format.name
        if blocks.span == "row" and not shape:
            raise ShapeError(f"shape is (); {name} needs at least one dimension")
        if blocks.rows > 1 and len(shape) < 2:
            raise ShapeError(f"shape is {shape}; {name} needs at least two dimensions")
        if blocks.tail == "refused" and shape[-1] % (encoding.block_elems or 1):
            raise ShapeError(
                f"shape is {shape}; {name} needs a last dimension that is a multiple of "
                f"{encoding.block_elems}"
            )
        if math.prod(shape) >= (limit := 2 ** spec.load().arithmetic.elems_limit_log2):
            raise ShapeError(f"shape is {shape}; expected fewer than {limit} elements")
        return Layout(encoding, shape)

    @functools.cached_property
    def matrix(self) -> tuple[int, int]:
        return as_matrix(self.shape)

    @functools.cached_property
    def _one_line(self) -> bool:
        blocks = self.encoding.format.blocks
        return blocks.span == "flat" or blocks.size == "tensor"

    @property
    def lines(self) -> int:
        return 1 if self._one_line else self.matrix[0]

    @property
    def line_elems(self) -> int:
        return math.prod(self.shape) if self._one_line else self.shape[-1]

    @property
    def block_elems(self) -> int:
        return self.encoding.block_elems or max(self.line_elems, 1)

    @property
    def line_blocks(self) -> int:
        if self.encoding.block_elems is None:
            return 1
        return ceil_div(self.line_elems, self.encoding.block_elems)

    @property
    def matrix_rows(self) -> int:
        """The rows of each matrix of a stack, where blocks are 2-D. Otherwise 1."""
        return self.shape[-2] if self.encoding.format.blocks.rows > 1 else 1

    @property
    def matrix_scale_rows(self) -> int:
        return ceil_div(self.matrix_rows, self.encoding.format.blocks.rows)

    @property
    def scale_rows(self) -> int:
        """How many rows of `line_blocks` scales there are. The rows of a 2-D block share one."""
        return self.lines // max(self.matrix_rows, 1) * self.matrix_scale_rows

    # Their names in version 1 of the backend interface.
    sheet_lines, sheet_bands, bands = matrix_rows, matrix_scale_rows, scale_rows

    @property
    def nested(self) -> "Layout | None":
        """The layout of the scales, if they are quantized."""
        nested = self.encoding.nested
        return None if nested is None else Layout.of(nested, (self.line_blocks,))

    @property
    def blocks_cross_rows(self) -> bool:
        return self.encoding.format.blocks.span == "flat" and self.matrix[1] % self.block_elems > 0

    @property
    def row_codes(self) -> int:
        """The distance, in codes, from the start of one row to that of the next."""
        return self.matrix[1] if self._one_line else self.line_values("code")

    @functools.cached_property
    def planes(self) -> Mapping[str, Extent]:
        return {
            name: Extent(self._plane_shape(name), self.encoding.plane_dtype(name))
            for name in self.encoding.planes
        }

    @property
    def nbytes(self) -> int:
        return sum(extent.nbytes for extent in self.planes.values())

    def line_values(self, field: str) -> int:
        """How many values of a field each line stores, padding included."""
        found = self.encoding.fields[field]
        if found.elems is None:
            return 1
        count = ceil_div(self._stored_elems(self.line_elems), found.elems)
        return ceil_div(count, found.record_values) * found.record_values

    def field_shape(self, field: str) -> tuple[int, int]:
        """All of a field's values, as lines or scale rows."""
        return self.lines if field == "code" else self.scale_rows, self.line_values(field)

    def _stored_elems(self, elems: int) -> int:
        if self.encoding.format.blocks.tail == "padded":
            return ceil_div(elems, self.block_elems) * self.block_elems
        return elems

    def _plane_shape(self, name: str) -> tuple[int, ...]:
        plane, blocks = self.encoding.planes[name], self.encoding.format.blocks
        if plane.per == "column":
            return (self.shape[-1],)
        if plane.per == "tensor":
            return (1,)
        if plane.per == "row":
            return self.shape[:-1]
        if plane.per == "outer_block":
            return (self.line_values("nested_scale"),)
        if plane.per == "block" and blocks.rows > 1:
            return (*self.shape[:-2], self.matrix_scale_rows, self.line_blocks)
        if plane.per == "block" and self.encoding.block_elems is None:
            return (1,) if blocks.size == "tensor" else self.shape[:-1]
        *leading, elems = (self.line_elems,) if blocks.span == "flat" else self.shape
        if plane.record is not None:
            return (*leading, ceil_div(elems, plane.record.elements) * plane.record.bytes)
        return (*leading, self.line_blocks if plane.per == "block" else self._stored_elems(elems))
