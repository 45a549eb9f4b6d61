"""Launch geometry, chosen on an H200. Nothing here can change a bit of a result."""

import functools
from typing import NamedTuple

from samebits.layout import ceil_div

THREADS = 256
QUANTIZE_RUN_ELEMS = 16
# Neighbouring threads take this many rows of a transposed matrix, so that loads are coalesced.
TRANSPOSED_ROWS = 32
TENSOR_AMAX_BLOCKS = 2048
DEQUANTIZE_RUN_ELEMS = 8
DEQUANTIZE_RUNS = 4
CAST_CHUNKS = 4
TRANSPOSE_TILE = 256

FIRST_WITH_DP4A = 61
FIRST_WITH_INT8_MMA = 80
FIRST_WITH_DEPENDENT_LAUNCH = 90


class MatmulTile(NamedTuple):
    row_tiles: int
    """Of 16 weight rows each."""
    token_tiles: int
    """Of 8 tokens each."""
    ahead: int
    """How many steps of K the loads run ahead of the arithmetic."""
    resident_blocks: int
    """Thread blocks that must fit one multiprocessor, which caps their registers."""
    prefetch_slabs: int = 4


MATMUL_PATHS = ("narrow", "wide", "dp4a")
"""What conformance forces: the smallest tile, the largest, and the path for older cards."""

_ROW_TILES = (1, 2, 4, 7)


@functools.lru_cache(maxsize=4096)
def matmul_tile(
    m: int, tiles: int, step_bytes: int, multiprocessors: int, tensor_cores: bool, path: str | None
) -> MatmulTile:
    """For M tokens and `tiles` tiles, each with `step_bytes` of codes in one step of K."""
    token_tiles = 1 if path == "narrow" or (m <= 8 and path != "wide") or not tensor_cores else 2
    fitting = [rows for rows in _ROW_TILES if rows <= tiles and (tensor_cores or rows <= 4)]
    token_groups = ceil_div(m, 8 * token_tiles)

    def cost(rows: int) -> float:
        """The busiest multiprocessor's work. Loading x costs a block about one more tile."""
        return ceil_div(ceil_div(tiles, rows) * token_groups, multiprocessors) * (rows + 1)

    rows = min(fitting, key=cost) if path is None else 1 if path == "narrow" else max(fitting)
    # About 4 KB of codes in flight per warp cover the latency of memory.
    ahead = min(max(4096 // (rows * step_bytes), 1), 4)
    return MatmulTile(rows, token_tiles, ahead, 1)
