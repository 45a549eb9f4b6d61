"""Launch geometry, chosen on an H200. Nothing here can change a bit of a result."""

import functools
from typing import NamedTuple

from samebits.layout import ceil_div

THREADS = 256
QUANTIZE_RUN_ELEMS = 16
# Neighbouring threads take this many rows of a transposed matrix, so that loads are coalesced.
TRANSPOSED_ROWS = 32
TENSOR_AMAX_BLOCKS = 2048
SUM_RUN = 16
DEQUANTIZE_RUN_ELEMS = 8
DEQUANTIZE_RUNS = 4
CAST_CHUNKS = 4
TRANSPOSE_TILE = 256

FIRST_WITH_DP4A = 61
FIRST_WITH_INT8_MMA = 80
FIRST_WITH_DEPENDENT_LAUNCH = 90


class Gpu(NamedTuple):
    capability: int
    """Such as 90."""
    multiprocessors: int
    shared_bytes: int
    """The most that one thread block can ask for."""


class MatmulTile(NamedTuple):
    row_tiles: int
    """Of 16 weight rows each."""
    token_tiles: int
    """Of 8 tokens each."""
    stages: int
    """The steps of K that a warp holds in shared memory."""
    shared_bytes: int


MATMUL_PATHS = ("narrow", "wide", "dp4a")
"""What conformance forces: the smallest tile, the largest, and the path for older cards."""

_ROW_TILES = (1, 2, 4, 7)
# Per multiprocessor, to cover the latency of memory. More only delays the first step.
_BYTES_IN_FLIGHT = 28 * 1024
_MOST_STAGES = 6
# The kernel asserts at compile time that its shared memory is as large as it needs.
_TILE_FACTORS_BYTES = 256


@functools.lru_cache(maxsize=4096)
def matmul_tile(
    m: int,
    tiles: int,
    step_bytes: int,
    gpu: Gpu,
    tensor_cores: bool,
    path: str | None,
    parts: int = 1,
) -> MatmulTile:
    """For M tokens and `tiles` tiles, each of which has `step_bytes` in one step of K.

    `parts` is how many terms a block of x makes.
    """
    token_tiles = 1 if path == "narrow" or (m <= 8 and path != "wide") or not tensor_cores else 2
    token_groups, warps = ceil_div(m, 8 * token_tiles), THREADS // 32

    def tile(rows: int) -> MatmulTile:
        stage_bytes = warps * rows * step_bytes
        wanted = 1 + ceil_div(_BYTES_IN_FLIGHT, stage_bytes)
        factors_bytes = warps * rows * parts * _TILE_FACTORS_BYTES
        room = (gpu.shared_bytes - factors_bytes) // stage_bytes
        stages = max(min(wanted, _MOST_STAGES, room), 2)
        sums_bytes = warps * 8 * token_tiles * (16 * rows + 4) * 4
        return MatmulTile(
            rows, token_tiles, stages, max(stages * stage_bytes + factors_bytes, sums_bytes)
        )

    def cost(tile: MatmulTile) -> int:
        """The busiest multiprocessor's work. Loading x costs a block about one more tile."""
        blocks = ceil_div(tiles, tile.row_tiles) * token_groups
        return ceil_div(blocks, gpu.multiprocessors) * (tile.row_tiles + 1)

    candidates = (tile(rows) for rows in _ROW_TILES if rows <= tiles)
    fitting = [each for each in candidates if each.shared_bytes <= gpu.shared_bytes]
    return min(fitting, key=cost) if path is None else fitting[0 if path == "narrow" else -1]
