"""Which part of a tensor a program takes. Positions are int64, for tensors past 2^31 elements."""

from typing import Any

import triton
import triton.language as tl

from samebits.formats.layout import ceil_div
from samebits_triton import tuning
from samebits_triton.launch import Launch

GROUP_M = tl.constexpr(tuning.GROUP_M)


@triton.jit
def stream_runs(
    program: tl.tensor,
    lines: tl.tensor,
    line_elems: tl.tensor,
    line_tiles: tl.tensor,
    ROWS: tl.constexpr,
    ELEMS: tl.constexpr,
    RUN: tl.constexpr,
    WHOLE: tl.constexpr,
) -> tl.tuple:
    """Cuts a program's ROWS lines by ELEMS elements into runs of RUN elements.

    Gives each run's line, its first element in the line, and how many of its elements exist.
    """
    PER_LINE: tl.constexpr = ELEMS // RUN
    run = tl.arange(0, ROWS * PER_LINE)
    if line_tiles is None:
        first_line, first_elem = tl.cast(0, tl.int64), program.to(tl.int64) * ELEMS
    else:
        first_line = (program // line_tiles).to(tl.int64) * ROWS
        first_elem = (program % line_tiles).to(tl.int64) * ELEMS
    if ROWS == 1:
        row, offset = tl.zeros_like(run), run * RUN
    elif PER_LINE == 1:
        row, offset = run, tl.zeros_like(run)
    else:
        row, offset = run // PER_LINE, run % PER_LINE * RUN
    if WHOLE:
        count = tl.full(run.shape, RUN, tl.int32)
    else:
        # What is left is clamped to the tile, so that the masks are worked out in 32 bits.
        lines_left = tl.minimum(lines - first_line, ROWS).to(tl.int32)
        elems_left = tl.minimum(line_elems - first_elem, ELEMS).to(tl.int32)
        count = tl.where(row < lines_left, elems_left - offset, 0)
    return first_line + row, first_elem + offset, count


@triton.jit
def matmul_tile(
    tile: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    TOKENS: tl.constexpr,
    FEATURES: tl.constexpr,
    INDEX: tl.constexpr,
) -> tl.tuple:
    """The rows of x and of the weight that a tile covers. Neighbouring tiles share operands."""
    token_tiles, feature_tiles = tl.cdiv(m, TOKENS), tl.cdiv(n, FEATURES)
    group_start = tile // (GROUP_M * feature_tiles) * GROUP_M
    group_tiles = tl.minimum(token_tiles - group_start, GROUP_M)
    in_group = tile % (GROUP_M * feature_tiles)
    token = (group_start + in_group % group_tiles).to(INDEX) * TOKENS + tl.arange(0, TOKENS)
    feature = (in_group // group_tiles).to(INDEX) * FEATURES + tl.arange(0, FEATURES)
    return token, feature


@triton.jit
def output_run(n: tl.tensor, FEATURES: tl.constexpr) -> tl.tuple:
    """One row of the output, and FEATURES of its columns."""
    row_tiles = tl.cdiv(n, FEATURES)
    first = (tl.program_id(0) % row_tiles).to(tl.int64) * FEATURES
    return (tl.program_id(0) // row_tiles).to(tl.int64), first + tl.arange(0, FEATURES)


@triton.jit
def repeat(values: tl.tensor, TIMES: tl.constexpr) -> tl.tensor:
    """Each row of a column, TIMES over."""
    if TIMES == 1:
        return values
    else:
        row = tl.arange(0, values.numel * TIMES) // TIMES
        return tl.gather(tl.reshape(values, (values.numel,)), row, 0)[:, None]


@triton.jit
def tile_index(TILE: tl.constexpr) -> tl.tensor:
    """The items of a program, where each takes TILE of one flat range."""
    return tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)


def launch_over(
    launch: Launch, kernel: Any, count: int, *args: Any, light: bool = False, **constants: Any
) -> None:
    """Runs a kernel whose `tile_index` covers `count` items."""
    tile = tuning.LIGHT_TILE_ELEMS if light else tuning.REPACK_TILE_ELEMS
    if launch.interpreted:
        tile = tuning.interpreted_tile_elems(count)
    launch(kernel, ceil_div(count, tile), *args, TILE=tile, **constants)
