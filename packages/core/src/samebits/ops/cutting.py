"""Takes a range of rows or columns out of a quantized matrix, changing no value or product."""

import math
from collections.abc import Mapping

import numpy as np

from samebits.arrays import HostArray
from samebits.errors import UnsupportedError
from samebits.folding.tiling import COLUMNS
from samebits.formats import stacks
from samebits.formats.layout import Layout
from samebits.formats.slicing import check_cuttable
from samebits.ops.tensor import QuantizedTensor
from samebits.ops.transfer import to_host
from samebits.reference import decode, fields


def row_unit(w: QuantizedTensor) -> int:
    """The matrix can be cut at the multiples of this many rows."""
    plain = Layout.of(w.layout.encoding.unnested, w.shape)
    granule = stacks.granule(plain)
    return math.lcm(granule // math.gcd(granule, w.shape[1]), plain.encoding.format.blocks.rows)


def folded_column_unit(w: QuantizedTensor) -> int:
    """For the folded matmul, a cut along K lies between blocks of the format, and of x."""
    return math.lcm(COLUMNS, w.layout.encoding.block_elems or 1)


def check_row(w: QuantizedTensor, row: int) -> None:
    """Raises unless the matrix can be cut before this row."""
    if row % row_unit(w):
        raise UnsupportedError(
            f"a {w.layout.encoding} weight of shape {w.shape} cannot be cut at row {row}, "
            "which is inside a block"
        )


def check_column(w: QuantizedTensor, column: int, *, fold: bool = False) -> None:
    """Raises unless the matrix can be cut before this column."""
    check_cuttable(_without_plain_groups(w).layout, fold=fold)
    if column < w.shape[1] and column % (folded_column_unit(w) if fold else w.layout.block_elems):
        raise UnsupportedError(
            f"a {w.layout.encoding} weight cannot be cut along K at column {column}, "
            "which is inside a block"
        )


def take_rows(w: QuantizedTensor, rows: range) -> QuantizedTensor:
    """A copy on the host. Nested scales become floats, unless the rows start an outer block."""
    check_row(w, rows.start)
    w, k = to_host(w), w.shape[1]
    if rows.start * k % stacks.granule(w.layout):
        w = _unnested(w)
    before, part = (Layout.of(w.layout.encoding, (n, k)) for n in (rows.start, len(rows)))
    shared, planes = stacks.shared_planes(w.layout), dict(w.planes)
    for name in planes.keys() - shared:
        planes[name] = planes[name].ravel()[_size(before, name) :][: _size(part, name)]
    return _of(w, part, planes)


def take_columns(w: QuantizedTensor, columns: range, *, fold: bool = False) -> QuantizedTensor:
    """A copy on the host, for `slice_sums` or to be folded. Nested scales become floats."""
    check_column(w, columns.start, fold=fold)
    check_column(w, columns.stop, fold=fold)
    w = _unnested(_without_plain_groups(to_host(w)))
    encoding, (n, k), planes = w.layout.encoding, w.shape, dict(w.planes)
    row, before, part = (Layout.of(encoding, (1, c)) for c in (k, columns.start, len(columns)))
    for name, plane in encoding.planes.items():
        # A scale for a whole row or tensor serves any of its columns.
        if plane.per != "row" and (plane.per != "block" or encoding.block_elems is not None):
            lines = planes[name].reshape(-1 if k else 0, _size(row, name))
            planes[name] = lines[:, _size(before, name) :][:, : _size(part, name)]
    return _of(w, Layout.of(encoding, (n, len(columns))), planes)


def _size(layout: Layout, plane: str) -> int:
    return math.prod(layout.planes[plane].shape)


def _of(w: QuantizedTensor, layout: Layout, planes: Mapping[str, HostArray]) -> QuantizedTensor:
    own = {name: np.array(planes[name]).reshape(e.shape) for name, e in layout.planes.items()}
    return QuantizedTensor(layout, w.dtype, own, w._groups)


def _unnested(w: QuantizedTensor) -> QuantizedTensor:
    encoding = w.layout.encoding
    if encoding.nested is None:
        return w
    with np.errstate(all="ignore"):
        scales = decode.sub_block_factor(w.layout, fields.unpack(w.layout, w.planes), "scale")
    planes = {**w.planes, encoding.fields["scale"].plane: scales.ravel()}
    return QuantizedTensor(Layout.of(encoding.unnested, w.shape), w.dtype, planes)


def _without_plain_groups(w: QuantizedTensor) -> QuantizedTensor:
    """Drops a g_idx that moves no column."""
    if w._groups is None or w._groups.moves_columns:
        return w
    w._groups.check_equal()
    index = w.layout.encoding.fields["group"].plane
    planes = {name: plane for name, plane in w.planes.items() if name != index}
    return QuantizedTensor.from_planes(w.format, w.shape, planes, dtype=w.dtype, **w.params)
