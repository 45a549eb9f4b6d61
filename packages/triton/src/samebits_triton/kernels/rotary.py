"""rotary. A program takes HEADS heads of TOKENS tokens, so that heads share a row of the table."""

import math

import triton
import triton.language as tl

from samebits import spec
from samebits.backend import Request, Workspace
from samebits.backend.collected import plans
from samebits.formats.layout import ceil_div, power_of_two
from samebits_triton import nn_tuning, strides
from samebits_triton.kernels import elementary, floats, overlap
from samebits_triton.launch import Launch

FACTOR_FLOOR = tl.constexpr(spec.load().constants("rotary").factor_floor)
FILL = tl.constexpr(spec.load().common_fill("rotary"))


@triton.jit
def _factors(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return elementary.floored(floats.upcast(tl.load(pointers, mask, FILL)), FACTOR_FLOOR)


@triton.jit
def _unzip(values: tl.tensor) -> tl.tuple:
    """The even columns and the odd ones."""
    return tl.split(tl.reshape(values, (values.shape[0], values.shape[1], values.shape[2] // 2, 2)))


@triton.jit
def _store(pointers: tl.tensor, y: tl.tensor, mask: tl.tensor, PTX: tl.constexpr) -> None:
    tl.store(pointers, floats.downcast(y, pointers.dtype.element_ty, PTX), mask)


@triton.jit(do_not_specialize=["m", "heads", "table_rows"])
def rotary(
    x_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    table_ptr: tl.tensor,
    out_ptr: tl.tensor,
    m: tl.tensor,
    heads: tl.tensor,
    table_rows: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    D: tl.constexpr,
    PAIRS: tl.constexpr,
    TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
    ELEMS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    PTX: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    overlap.wait_for_earlier(OVERLAP)
    program, head_tiles = tl.program_id(0), tl.cdiv(heads, HEADS)
    token = (program // head_tiles).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None, None]
    head = (program % head_tiles).to(tl.int64) * HEADS + tl.arange(0, HEADS)[None, :, None]
    inside = (token < m) & (head < heads)
    x, out = x_ptr + token * token_stride + head * head_stride, out_ptr + (token * heads + head) * D
    position = tl.load(positions_ptr + token, token < m, FILL)
    in_table = (position >= 0) & (position < table_rows)
    table = table_ptr + position.to(tl.int64) * PAIRS * 2

    for first in range(0, PAIRS, ELEMS // 2):
        column = 2 * first + tl.arange(0, ELEMS)[None, None, :]
        pair = first + tl.arange(0, ELEMS // 2)[None, None, :]
        # x comes first, so that its load does not wait for the position's.
        if INTERLEAVED:
            turned = inside & (column < 2 * PAIRS)
            a, b = _unzip(_factors(x + column, turned))
        else:
            turned = inside & (pair < PAIRS)
            a, b = _factors(x + pair, turned), _factors(x + PAIRS + pair, turned)
        c, s = _unzip(_factors(table + column, in_table & (column < 2 * PAIRS)))
        c = floats.nan_unless(in_table, c)  # rotary.range
        if INTERLEAVED:
            _store(out + column, tl.interleave(a * c - b * s, b * c + a * s), turned, PTX)
        else:
            _store(out + pair, a * c - b * s, turned, PTX)
            _store(out + PAIRS + pair, b * c + a * s, turned, PTX)

    for first in range(0, D - 2 * PAIRS, ELEMS):
        column = 2 * PAIRS + first + tl.arange(0, ELEMS)[None, None, :]
        copied = inside & (column < D)
        y = floats.flush(floats.upcast(tl.load(x + column, copied, FILL)))
        _store(out + column, floats.nan_unless(in_table, y), copied, PTX)


@plans("rotary")
def plan(request: Request, work: Workspace, launch: Launch) -> None:
    x, positions, table, out = (request.buffers[n] for n in ("x", "positions", "table", "out"))
    heads, d, table_rows, pairs = (request.sizes[name] for name in "HDPR")
    m = math.prod(positions.shape)
    tile = nn_tuning.row_tile(nn_tuning.ROTARY_TILE, m * heads, d, launch.interpreted)
    tile_heads = power_of_two(heads, 1, tile.rows)
    tokens = tile.rows // tile_heads
    launch(
        rotary,
        ceil_div(m, tokens) * ceil_div(heads, tile_heads),
        *(x, positions, table, out, m, heads, table_rows, *strides.of_rows(x, 2)),
        D=d,
        PAIRS=pairs,
        TOKENS=tokens,
        HEADS=tile_heads,
        ELEMS=tile.elems,
        INTERLEAVED=request.attributes["interleaved"],
        num_warps=tile.warps,
    )
