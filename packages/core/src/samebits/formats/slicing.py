"""Where a weight can be cut, and where the slices of a matmul lie (matmul.order)."""

from typing import NamedTuple

from samebits import spec
from samebits.errors import ShapeError, UnsupportedError
from samebits.formats.layout import Layout, ceil_div


class Cut(NamedTuple):
    """Consecutive slices of a matmul over `k` columns."""

    k: int
    slices: range

    @staticmethod
    def whole(k: int) -> "Cut":
        return Cut(k, range(spec.load().matmul.slices))

    @property
    def units(self) -> int:
        """The units (matmul.order) in all of K."""
        return ceil_div(self.k, spec.load().matmul.unit_elems)

    @property
    def columns(self) -> range:
        return range(self._start(self.slices.start), self._start(self.slices.stop))

    @property
    def edges(self) -> list[int]:
        """Where each slice starts and the last one stops, counted from the cut's first column."""
        first = self.columns.start
        return [self._start(index) - first for index in (*self.slices, self.slices.stop)]

    def _start(self, index: int) -> int:
        order = spec.load().matmul
        return min(index * self.units // order.slices * order.unit_elems, self.k)


def check_cuttable(layout: Layout, *, fold: bool = False) -> None:
    """Raises unless the sum over some columns depends on those columns of the weight alone.

    The integer sums of the folded matmul may share a scale that spans a row.
    """
    encoding = layout.encoding
    if len(layout.shape) != 2:
        raise ShapeError(f"w has shape {layout.shape}; only a matrix can be cut along K")
    if not fold and encoding.product.sum != "blocks":
        reason = "its sum and the scale of x span a whole row"
    elif "group" in encoding.fields:
        reason = "g_idx orders the columns of a whole row"
    elif layout.blocks_cross_rows:
        reason = f"its blocks cross rows of {layout.shape[1]}"
    else:
        return
    raise UnsupportedError(f"a {encoding} weight cannot be cut along K, since {reason}")


def has_byte_rows(layout: Layout) -> bool:
    """Whether each row can be looked up by itself, in planes that no cast of a model touches."""
    return layout.encoding.format.blocks.span == "row" and all(
        dtype == "uint8" and shape[:-1] == layout.shape[:-1]
        for shape, dtype in layout.planes.values()
    )
