"""transpose_u4."""

import triton
import triton.language as tl

from samebits import spec
from samebits.backend import Request, Workspace
from samebits.backend.collected import plans
from samebits.formats.layout import ceil_div
from samebits_triton import tuning
from samebits_triton.kernels.tiles import launch_over, tile_index
from samebits_triton.launch import Launch

FILL = tl.constexpr(spec.load().fill("transpose_u4", "packed"))


@triton.jit
def transpose_squares(
    packed: tl.tensor,
    out: tl.tensor,
    row_pairs: tl.tensor,
    column_pairs: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """With even sides, a square of 2 by 2 nibbles is two bytes before and after.

    A program takes HEIGHT by WIDTH squares, and Triton turns them in shared memory.
    """
    across = tl.cdiv(column_pairs, WIDTH)
    row = (tl.program_id(0) // across).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    column = (tl.program_id(0) % across).to(tl.int64) * WIDTH + tl.arange(0, WIDTH)[None, :]
    exists = (row < row_pairs) & (column < column_pairs)
    source, target = packed + 2 * row * column_pairs + column, out + 2 * column * row_pairs + row
    upper, lower = tl.load(source, exists, FILL), tl.load(source + column_pairs, exists, FILL)
    tl.store(target, (upper & 15) | (lower << 4), exists)
    tl.store(target + row_pairs, (upper >> 4) | (lower & 0xF0), exists)


@triton.jit(do_not_specialize=["rows", "columns"])
def transpose_nibbles(
    packed: tl.tensor, out: tl.tensor, rows: tl.tensor, columns: tl.tensor, TILE: tl.constexpr
) -> None:
    """Gathers each byte of the result, since rows may start in the middle of a byte."""
    byte, count = tile_index(TILE), rows.to(tl.int64) * columns
    result = tl.zeros((TILE,), tl.int32)
    for half in tl.static_range(2):
        index = 2 * byte + half
        source = index % rows * columns + index // rows
        stored = tl.load(packed + source // 2, index < count, FILL).to(tl.int32)
        result |= ((stored >> (4 * (source % 2).to(tl.int32))) & 15) << (4 * half)
    tl.store(out + byte, result.to(tl.uint8), 2 * byte < count)


@plans("transpose_u4")
def plan(request: Request, work: Workspace, launch: Launch) -> None:
    packed, out = request.buffers["packed"], request.buffers["out"]
    rows, columns = request.attributes["rows"], request.attributes["cols"]
    if rows % 2 or columns % 2:
        count = ceil_div(rows * columns, 2)
        launch_over(launch, transpose_nibbles, count, packed, out, rows, columns)
        return
    height, width, warps = tuning.TRANSPOSE_TILE
    programs = ceil_div(rows // 2, height) * ceil_div(columns // 2, width)
    tile = {"HEIGHT": height, "WIDTH": width, "num_warps": warps}
    launch(transpose_squares, programs, packed, out, rows // 2, columns // 2, **tile)
