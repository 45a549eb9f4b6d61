"""quantize, for the formats whose block is a whole row or the whole tensor, and for row scales.

Such a block may not fit a tile, so x is read twice: for its amax, then for its codes. A row's
second read runs backward, so it starts with what is surely still in the cache.
"""

from typing import Any

import triton
import triton.language as tl

from samebits.backend import Array, Extent, Request, Workspace
from samebits.formats import geometry
from samebits.formats.layout import ceil_div
from samebits_triton import static, tuning
from samebits_triton.kernels import encoders, floats, overlap
from samebits_triton.kernels.quantize_blocks import X_FILL
from samebits_triton.launch import Launch

PLAIN = tl.constexpr("")
LAST_USE = tl.constexpr("evict_first")


@triton.jit
def _load_tile(
    x_ptr: tl.tensor,
    matrix: tl.tuple,
    row: tl.tensor,
    column_tile: tl.tensor,
    ELEMS: tl.constexpr,
    EVICTION: tl.constexpr,
) -> tl.tuple:
    """A tile of x, where its codes go, and its mask. `matrix` is x's shape and strides."""
    rows, columns, row_stride, column_stride = matrix
    column = tl.cast(column_tile, tl.int64) * ELEMS + tl.arange(0, ELEMS)[None, :]
    in_x = (row[:, None] < rows) & (column < columns)
    x = tl.load(
        x_ptr + row[:, None] * row_stride + column * column_stride,
        in_x,
        X_FILL,
        eviction_policy=EVICTION,
    )
    return x, row[:, None] * columns + column, in_x


@triton.jit
def _magnitude_bits(x: tl.tensor) -> tl.tensor:
    return floats.bits_of(floats.upcast(x)) & floats.MAGNITUDE


@triton.jit
def _codes(x: tl.tensor, amax: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    ordinary = floats.is_finite(amax) & (amax >= encoders.BLOCK_FLOOR)
    return tl.where(ordinary[:, None], encoders.symmetric(x, amax, FORMAT), 0).to(tl.int8)


@triton.jit
def _scale(amax: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    tl.static_assert(FORMAT.scale.dtype == tl.float32)
    return floats.nan_unless(floats.is_finite(amax), encoders.symmetric_scale(amax, FORMAT))


@triton.jit
def quantize_rows(
    x_ptr: tl.tensor,
    planes: static.Fields,
    matrix: tl.tuple,
    FORMAT: tl.constexpr,
    ROWS: tl.constexpr,
    ELEMS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    overlap.wait_for_earlier(OVERLAP)
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    largest = tl.zeros((ROWS, ELEMS), tl.int32)
    column_tiles = tl.cdiv(matrix[1], ELEMS)
    for column_tile in range(column_tiles):
        x, _index, _in_x = _load_tile(x_ptr, matrix, row, column_tile, ELEMS, PLAIN)
        largest = tl.maximum(largest, _magnitude_bits(x))
    amax = floats.from_bits(tl.max(largest, 1))
    tl.store(planes.scale + row, _scale(amax, FORMAT), row < matrix[0])
    for turn in range(column_tiles):
        x, index, in_x = _load_tile(x_ptr, matrix, row, column_tiles - 1 - turn, ELEMS, LAST_USE)
        tl.store(planes.code + index, _codes(x, amax, FORMAT), in_x)


@triton.jit(do_not_specialize=["row_tiles", "tile_count"])
def tensor_amax(
    x_ptr: tl.tensor,
    partial_amax: tl.tensor,
    matrix: tl.tuple,
    row_tiles: tl.tensor,
    tile_count: tl.tensor,
    ROWS: tl.constexpr,
    ELEMS: tl.constexpr,
) -> None:
    """One amax per program, so that nothing needs atomics or an initial value."""
    largest = tl.zeros((ROWS, ELEMS), tl.int32)
    for tile in range(tl.program_id(0), tile_count, tl.num_programs(0)):
        row = tl.cast(tile // row_tiles, tl.int64) * ROWS + tl.arange(0, ROWS)
        x, _index, _in_x = _load_tile(x_ptr, matrix, row, tile % row_tiles, ELEMS, PLAIN)
        largest = tl.maximum(largest, _magnitude_bits(x))
    tl.store(partial_amax + tl.program_id(0), floats.from_bits(tl.max(tl.max(largest, 1), 0)))


@triton.jit
def _largest(partial_amax: tl.tensor, count: tl.tensor, MOST_PROGRAMS: tl.constexpr) -> tl.tensor:
    program = tl.arange(0, MOST_PROGRAMS)[None, :]
    return floats.largest_magnitude(tl.load(partial_amax + program, program < count, X_FILL), 1)


@triton.jit(do_not_specialize=["partials", "rows"])
def quantize_row_scales(
    partial_amax: tl.tensor,
    partials: tl.tensor,
    row_scales: tl.tensor,
    rows: tl.tensor,
    FORMAT: tl.constexpr,
    MOST_PROGRAMS: tl.constexpr,
) -> None:
    """A program writes as many rows as it may have to read partial results."""
    scale = encoders.row_scale(_largest(partial_amax, partials, MOST_PROGRAMS), FORMAT)
    row = tl.program_id(0).to(tl.int64) * MOST_PROGRAMS + tl.arange(0, MOST_PROGRAMS)
    tl.store(row_scales + row, scale, row < rows)


@triton.jit(do_not_specialize=["row_tiles", "tile_count"])
def quantize_tensor(
    x_ptr: tl.tensor,
    partial_amax: tl.tensor,
    planes: static.Fields,
    matrix: tl.tuple,
    row_tiles: tl.tensor,
    tile_count: tl.tensor,
    FORMAT: tl.constexpr,
    ROWS: tl.constexpr,
    ELEMS: tl.constexpr,
    MOST_PROGRAMS: tl.constexpr,
) -> None:
    """Runs on the grid of `tensor_amax`."""
    amax = _largest(partial_amax, tl.num_programs(0), MOST_PROGRAMS)
    tl.store(planes.scale + tl.arange(0, 1), _scale(amax, FORMAT), tl.program_id(0) == 0)
    for tile in range(tl.program_id(0), tile_count, tl.num_programs(0)):
        row = tl.cast(tile // row_tiles, tl.int64) * ROWS + tl.arange(0, ROWS)
        x, index, in_x = _load_tile(x_ptr, matrix, row, tile % row_tiles, ELEMS, PLAIN)
        tl.store(planes.code + index, _codes(x, amax, FORMAT), in_x)


def plan(request: Request, work: Workspace, launch: Launch) -> None:
    buffers = request.buffers
    layout, x = request.layout, buffers["x"]
    lines = geometry.lines_of(layout, x)
    rows, columns, *_ = matrix = lines[:4]
    planes, format = static.planes_of(layout.encoding, buffers), static.format_of(layout.encoding)
    if layout.encoding.format.blocks.size == "row":
        tile_rows, elems, warps = tuning.row_tile(
            rows, columns, lines.transposed, launch.interpreted
        )
        launch(
            quantize_rows,
            ceil_div(rows, tile_rows),
            *(x, planes, matrix),
            FORMAT=format,
            ROWS=tile_rows,
            ELEMS=elems,
            num_warps=warps,
        )
        return

    partial, tile = _plan_tensor_amax(request, work, launch)
    _launch_over(
        launch,
        quantize_tensor,
        tile,
        *(x, partial, planes, matrix),
        FORMAT=format,
        MOST_PROGRAMS=tuning.TENSOR_AMAX_PROGRAMS,
    )


def plan_row_scales(request: Request, work: Workspace, launch: Launch) -> None:
    """The first step for a format whose blocks lie under one scale for the tensor."""
    encoding, rows = request.layout.encoding, request.layout.lines
    partial, tile = _plan_tensor_amax(request, work, launch)
    launch(
        quantize_row_scales,
        ceil_div(rows, tuning.TENSOR_AMAX_PROGRAMS),
        *(partial, _programs(tile), static.planes_of(encoding, request.buffers).row_scale, rows),
        FORMAT=static.format_of(encoding),
        MOST_PROGRAMS=tuning.TENSOR_AMAX_PROGRAMS,
    )


def _plan_tensor_amax(
    request: Request, work: Workspace, launch: Launch
) -> tuple[Array, tuning.StreamTile]:
    """Gives the buffer with each program's amax, and the tile that the programs take."""
    x = request.buffers["x"]
    lines = geometry.lines_of(request.layout, x)
    tile = tuning.stream_tile(lines.number, lines.elems, 1, lines.transposed, launch.interpreted)
    (partial,) = work.take({"amax": Extent((tuning.TENSOR_AMAX_PROGRAMS,), "float32")}).values()
    _launch_over(launch, tensor_amax, tile, x, partial, lines[:4])
    return partial, tile


def _programs(tile: tuning.StreamTile) -> int:
    return min(tile.programs, tuning.TENSOR_AMAX_PROGRAMS)


def _launch_over(
    launch: Launch, kernel: Any, tile: tuning.StreamTile, *args: Any, **constants: Any
) -> None:
    """For a kernel whose programs loop over the tiles of x."""
    launch(
        kernel,
        _programs(tile),
        *(*args, tile.line_tiles or tile.programs, tile.programs),
        ROWS=tile.rows,
        ELEMS=tile.elems,
        num_warps=tuning.STREAM_WARPS,
        **constants,
    )
