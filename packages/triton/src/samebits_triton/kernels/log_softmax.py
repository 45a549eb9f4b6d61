"""log_softmax, in three passes over a row: its largest element, its sum, and the results.

With many rows, a program makes all three over ROWS of them. With few, programs share a row, and
each pass is a launch that leaves a value for each part of the row in the workspace.

Subnormals need no flushing. The log is 0 only if all other elements are far below the top, and any
other log is large enough to absorb them.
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
UNROLL = tl.constexpr(nn_tuning.LOG_SOFTMAX_UNROLL)
FILL = tl.constexpr(spec.load().common_fill("log_softmax"))


@triton.jit
def _load(rows: tl.tensor, column: tl.tensor, v: tl.tensor) -> tl.tensor:
    """The fill is never the largest of a row, and adds 0 to its sum."""
    # A thread stores four f32 at a time. If it loaded more, they would have to change threads.
    return floats.upcast(tl.load(tl.max_contiguous(rows + column, [1, 4]), column < v, FILL))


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
        # Only this pass waits for memory, so it has many loads under way.
        for first in tl.range(part * ELEMS, v, PARTS * ELEMS, loop_unroll_factor=UNROLL):
            tops = tl.maximum(tops, _load(rows, first + lane, v), tl.PropagateNan.ALL)
        tops = tl.where(tops == tops, tops, INFINITY)
    else:
        tops = tl.load(tops_ptr + all_parts)
    top = tl.max(tops, 1, keep_dims=True)

    if PASS == "top":
        tl.store(tops_ptr + row * PARTS + part, top, row < m)
    else:
        if PASS == "write":
            sums = tl.load(sums_ptr + all_parts)
        else:
            sums = tl.zeros((ROWS, ELEMS), tl.int64)
            for first in range(part * ELEMS, v, PARTS * ELEMS):
                z = (_load(rows, first + lane, v) - top) * elementary.LOG2_E
                sums += elementary.integer_exp2(tl.maximum(z, LEAST_POWER), UNIT, PTX)
        total = tl.sum(sums, 1, keep_dims=True)

        if PASS == "sum":
            tl.store(sums_ptr + row * PARTS + part, total, row < m)
        else:
            log = elementary.log(total.to(tl.float32) * (1 / UNIT))
            for first in range(part * ELEMS, v, PARTS * ELEMS):
                y = _load(rows, first + lane, v) - top - log
                y = floats.nan_unless(floats.is_finite(top), y)
                # Streamed, so that the results do not push the rows out of the cache.
                inside = (row < m) & (first + lane < v)
                tl.store(out_ptr + row * v + first + lane, y, inside, cache_modifier=".cs")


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
