"""Cuts a tensor into its blocks, and joins them again."""

import numpy as np

from samebits import spec
from samebits.arrays import HostArray
from samebits.formats.layout import Layout


def _grid(layout: Layout) -> tuple[int, int, int, int, int]:
    """Sheets, bands of a sheet, rows of a band, blocks of a band, and columns of a block."""
    # A band that is its whole sheet needs no rows of padding.
    rows = min(layout.encoding.format.blocks.rows, max(layout.sheet_lines, 1))
    sheets = layout.lines // max(layout.sheet_lines, 1)
    return sheets, layout.sheet_bands, rows, layout.line_blocks, layout.block_elems


def cut(layout: Layout, x: HostArray) -> HostArray:
    """Bands by blocks by their elements, padded with the fill of quantize."""
    sheets, bands, rows, blocks, columns = grid = _grid(layout)
    padding = (0, bands * rows - layout.sheet_lines), (0, blocks * columns - layout.line_elems)
    x = x.reshape(sheets, layout.sheet_lines, layout.line_elems)
    x = np.pad(x, ((0, 0), *padding), constant_values=spec.load().fill("quantize", "x"))
    return x.reshape(grid).swapaxes(2, 3).reshape(layout.bands, blocks, rows * columns)


def join(layout: Layout, values: HostArray) -> HostArray:
    """The inverse, as lines that are still padded to whole blocks."""
    sheets, bands, rows, blocks, columns = _grid(layout)
    values = values.reshape(sheets, bands, blocks, rows, columns).swapaxes(2, 3)
    values = values.reshape(sheets, bands * rows, blocks * columns)[:, : layout.sheet_lines]
    return values.reshape(layout.lines, blocks * columns)
