"""log_softmax, in three passes over a row: its largest element, its sum, and the results.

With many rows, a program makes all three over ROWS of them. With few, programs share a row, and
each pass is a launch that leaves a value for each part of the row in the workspace.
"""

import triton
import triton.language as tl

from samebits import spec
from samebits.arrays import striding
from samebits.backend import Extent, Request, Workspace
from samebits.backend.collected import plans
from samebits.formats.layout import ceil_div
from samebits_triton import nn_tuning
from samebits_triton.kernels import elementary, floats, overlap
from samebits_triton.kernels.elementary import INFINITY
from samebits_triton.launch import Launch

_CONSTANTS = spec.load().constants("log_softmax")
LEAST_POWER = tl.constexpr(float(_CONSTANTS.least_power))
UNIT = tl.constexpr(float(_CONSTANTS.unit))
FILL = tl.constexpr(spec.load().common_fill("log_softmax"))


@triton.jit
def _load(rows: tl.tensor, column: tl.tensor, v: tl.tensor) -> tl.tensor:
    """The fill is never the largest of a row, and adds 0 to its sum."""
    return floats.upcast(tl.load(rows + column, column < v, FILL))


@triton.jit
def _differences(rows: tl.tensor, column: tl.tensor, v: tl.tensor, top: tl.tensor) -> tl.tensor:
    return elementary.floored(_load(rows, column, v), floats.SMALLEST_NORMAL) - top


@triton.jit(do_not_specialize=["m"])
def log_softmax(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    tops_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    m: tl.tensor,
    v: tl.tensor,
    ROWS: tl.constexpr,
    ELEMS: tl.constexpr,
    PARTS: tl.constexpr,
    PASS: tl.constexpr,
    PTX: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """PASS is "top", "sum", "write" or "all". A part is every PARTS-th run of ELEMS columns."""
    overlap.wait_for_earlier(OVERLAP)
    part, lane = tl.program_id(0) % PARTS, tl.arange(0, ELEMS)[None, :]
    row = (tl.program_id(0) // PARTS).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    # The last row stands in for those past it, so that only the stores need their mask.
    read_row = tl.minimum(row, m - 1)
    rows, all_parts = x_ptr + read_row * v, read_row * PARTS + tl.arange(0, PARTS)[None, :]

    if PASS == "top" or PASS == "all":
        tops = tl.full((ROWS, ELEMS), -INFINITY, tl.float32)
        for first in tl.range(part * ELEMS, v, PARTS * ELEMS, num_stages=3):
            x = _load(rows, first + lane, v)
            tops = tl.maximum(tops, tl.where(x == x, x, INFINITY))
    else:
        tops = tl.load(tops_ptr + all_parts)
    top = elementary.floored(tl.max(tops, 1, keep_dims=True), floats.SMALLEST_NORMAL)

    if PASS == "top":
        tl.store(tops_ptr + row * PARTS + part, top, row < m)
    else:
        if PASS == "write":
            sums = tl.load(sums_ptr + all_parts)
        else:
            sums = tl.zeros((ROWS, ELEMS), tl.int64)
            for first in tl.range(part * ELEMS, v, PARTS * ELEMS, num_stages=3):
                z = _differences(rows, first + lane, v, top) * elementary.LOG2_E
                sums += elementary.integer_exp2(tl.maximum(z, LEAST_POWER), UNIT)
        total = tl.sum(sums, 1, keep_dims=True)

        if PASS == "sum":
            tl.store(sums_ptr + row * PARTS + part, total, row < m)
        else:
            log = elementary.log(total.to(tl.float32) * (1 / UNIT))
            for first in tl.range(part * ELEMS, v, PARTS * ELEMS, num_stages=3):
                y = _differences(rows, first + lane, v, top) - log
                y = elementary.floored(y, floats.SMALLEST_NORMAL)
                y = floats.nan_unless(floats.is_finite(top), y)
                tl.store(out_ptr + row * v + first + lane, y, (row < m) & (first + lane < v))


@plans("log_softmax", paths=("whole", "split"))
def plan(request: Request, work: Workspace, launch: Launch) -> None:
    x, out = request.buffers["x"], request.buffers["out"]
    m, v = striding.as_matrix(x.shape)
    tile = nn_tuning.row_tile(nn_tuning.LOG_SOFTMAX_TILE, m, v, launch.interpreted)
    programs = ceil_div(m, tile.rows)
    parts = nn_tuning.row_parts(request, programs, tile)
    extents = {"tops": Extent((m, parts), "float32"), "sums": Extent((m, parts), "int64")}
    tops, sums = work.take(extents).values() if parts > 1 else (None, None)
    for name in ("top", "sum", "write") if parts > 1 else ("all",):
        launch(
            log_softmax,
            programs * parts,
            *(x, out, tops, sums, m, v),
            ROWS=tile.rows,
            ELEMS=tile.elems,
            PARTS=parts,
            PASS=name,
            num_warps=tile.warps,
        )
