"""Launch geometry, chosen on an H200. Nothing here can change a bit of a result."""

import functools
from typing import NamedTuple

from samebits.backend import Encoding
from samebits.layout import ceil_div
from samebits_cuda import sizes

THREADS = 256
QUANTIZE_RUN_ELEMS = 16
# A tile of a transposed matrix is this many rows high, so that its loads fill whole sectors.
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
# Its warpgroup MMAs exist on no other capability.
HOPPER = 90


class Gpu(NamedTuple):
    capability: int
    """Such as 90."""
    multiprocessors: int
    shared_bytes: int
    """The most that one thread block can ask for."""


MATMUL_PATHS = ("narrow", "narrow-large", "dp4a", "wide", "wide-large")
"""What conformance forces: either kernel's smallest tile and its largest, and older cards' way."""

_ROW_TILES = (1, 2, 4, 7)
# Per multiprocessor, to cover the latency of memory. More only delays the first step.
_BYTES_IN_FLIGHT = 28 * 1024
_MOST_STAGES = 6
# The kernels assert at compile time that their shared memory is as large as they need.
_TILE_FACTORS_BYTES = 256
# Up to so many elements of x, each thread block of the narrow kernel quantizes them for itself.
MOST_FUSED_ELEMS = 1 << 15
MOST_NARROW_TOKENS = 16
BAND_TILES = 16
WARPGROUPS = 2
_WARPGROUP = 128
_MOST_WIDE_STAGES = 8
# Per warp, for turning its results. The barriers take less.
_RESULTS_BYTES = 1280


class NarrowTile(NamedTuple):
    row_tiles: int
    """Of 16 weight rows each."""
    token_tiles: int
    """Of 8 tokens each."""
    stages: int
    """The steps of K that a warp holds in shared memory."""
    shared_bytes: int


class WideTile(NamedTuple):
    tokens: int
    warpgroups: int
    """Of 64 weight rows each."""
    stages: int
    threads: int
    filling_registers: int
    working_registers: int
    shared_bytes: int


def matmul_paths(gpu: Gpu) -> tuple[str, ...]:
    return tuple(p for p in MATMUL_PATHS if gpu.capability == HOPPER or not p.startswith("wide"))


def is_wide(m: int, k: int, gpu: Gpu, path: str | None) -> bool:
    wanted = m > MOST_NARROW_TOKENS if path is None else path.startswith("wide")
    return wanted and gpu.capability == HOPPER and k > 0


@functools.lru_cache(maxsize=4096)
def narrow_tile(
    m: int, tiles: int, encoding: Encoding, gpu: Gpu, path: str | None, x_bytes: int = 0
) -> NarrowTile | None:
    """For M tokens and `tiles` tiles, beside `x_bytes` of shared memory. None if nothing fits."""
    one_tile = path == "narrow" or (m <= 8 and path != "narrow-large")
    token_tiles = 1 if one_tile or not has_tensor_cores(gpu, path) else 2
    token_groups, warps = ceil_div(m, 8 * token_tiles), THREADS // 32

    def tile(rows: int) -> NarrowTile:
        stage_bytes = warps * rows * sizes.step_bytes(encoding)
        wanted = 1 + ceil_div(_BYTES_IN_FLIGHT, stage_bytes)
        other_bytes = warps * rows * encoding.terms_per_block * _TILE_FACTORS_BYTES + x_bytes
        room = (gpu.shared_bytes - other_bytes) // stage_bytes
        stages = max(min(wanted, _MOST_STAGES, room), 2)
        sums_bytes = warps * 8 * token_tiles * (16 * rows + 4) * 4
        return NarrowTile(
            rows, token_tiles, stages, max(stages * stage_bytes + other_bytes, sums_bytes)
        )

    def cost(tile: NarrowTile) -> int:
        """The busiest multiprocessor's work. Loading x costs a block about one more tile."""
        blocks = ceil_div(tiles, tile.row_tiles) * token_groups
        return ceil_div(blocks, gpu.multiprocessors) * (tile.row_tiles + 1)

    candidates = (tile(rows) for rows in _ROW_TILES if rows <= tiles)
    fitting = [each for each in candidates if each.shared_bytes <= gpu.shared_bytes]
    if path is None or not fitting:
        return min(fitting, key=cost, default=None)
    return fitting[0 if path == "narrow" else -1]


def has_tensor_cores(gpu: Gpu, path: str | None) -> bool:
    return gpu.capability >= FIRST_WITH_INT8_MMA and path != "dp4a"


@functools.lru_cache(maxsize=4096)
def wide_tile(m: int, n: int, encoding: Encoding, gpu: Gpu, path: str | None) -> WideTile:
    by_blocks = encoding.activation.block_elems is not None
    choices = (32, 64, 128) if by_blocks else (32, 64, 128, 256)

    def cost(tokens: int) -> int:
        """The busiest multiprocessor's work. Unpacking costs a job as much as 48 more tokens."""
        jobs = ceil_div(m, tokens) * ceil_div(n, 64 * WARPGROUPS)
        return ceil_div(jobs, gpu.multiprocessors) * (tokens + 48)

    tokens = min(choices, key=cost) if path is None else choices[0 if path == "wide" else -1]
    return wide_tile_of(tokens, WARPGROUPS, encoding, gpu)


def wide_tile_of(tokens: int, warpgroups: int, encoding: Encoding, gpu: Gpu) -> WideTile:
    by_blocks, warps = encoding.activation.block_elems is not None, 4 * warpgroups
    stage_bytes = sizes.panel_bytes(encoding, tokens) + warps * sizes.step_bytes(
        encoding, sizes.PANEL_ELEMS
    )
    stage_bytes = ceil_div(stage_bytes, 1024) * 1024
    other_bytes = (warps + 1) * _RESULTS_BYTES + by_blocks * 4 * tokens * 16 * warps
    stages = min((gpu.shared_bytes - other_bytes) // stage_bytes, _MOST_WIDE_STAGES)
    # A multiprocessor has 512 registers for each thread of a warpgroup.
    filling, working = {2: (40, 232), 3: (32, 160)}[warpgroups]
    threads = (warpgroups + 1) * _WARPGROUP
    return WideTile(
        tokens, warpgroups, stages, threads, filling, working, stages * stage_bytes + other_bytes
    )
