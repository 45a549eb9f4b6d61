"""Cuts a tensor into its blocks, and joins them again."""

import numpy as np

from samebits import spec
from samebits.arrays import HostArray
from samebits.formats.layout import Layout


def _grid(layout: Layout) -> tuple[int, int, int, int, int]:
    """Matrices, blocks down one, rows of a block, blocks across one, and columns of a block."""
    # A block that is as high as its matrix needs no rows of padding.
    rows = min(layout.encoding.format.blocks.rows, max(layout.matrix_rows, 1))
    matrices = layout.lines // max(layout.matrix_rows, 1)
    return matrices, layout.matrix_scale_rows, rows, layout.line_blocks, layout.block_elems


def cut(layout: Layout, x: HostArray) -> HostArray:
    """Scale rows by blocks by their elements, padded with the fill of quantize."""
    matrices, scale_rows, rows, blocks, columns = grid = _grid(layout)
    padding = (0, scale_rows * rows - layout.matrix_rows), (0, blocks * columns - layout.line_elems)
    x = x.reshape(matrices, layout.matrix_rows, layout.line_elems)
    x = np.pad(x, ((0, 0), *padding), constant_values=spec.load().fill("quantize", "x"))
    return x.reshape(grid).swapaxes(2, 3).reshape(layout.scale_rows, blocks, rows * columns)


def join(layout: Layout, values: HostArray) -> HostArray:
    """The inverse, as lines that are still padded to whole blocks."""
    matrices, scale_rows, rows, blocks, columns = _grid(layout)
    values = values.reshape(matrices, scale_rows, blocks, rows, columns).swapaxes(2, 3)
    values = values.reshape(matrices, scale_rows * rows, blocks * columns)[:, : layout.matrix_rows]
    return values.reshape(layout.lines, blocks * columns)
