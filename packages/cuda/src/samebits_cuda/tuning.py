"""Launch geometry, chosen on an H200. Nothing here can change a bit of a result."""

import functools
from typing import NamedTuple

from samebits.backend import Encoding
from samebits.formats.layout import ceil_div, power_of_two
from samebits_cuda import sizes

THREADS = 256
QUANTIZE_RUN_ELEMS = 16
# A tile of a transposed matrix is this many rows high, so that its loads fill whole sectors.
TRANSPOSED_ROWS = 32
TENSOR_AMAX_BLOCKS = 2048
SUM_RUN = 16
DEQUANTIZE_RUN_ELEMS = 8
DEQUANTIZE_RUNS = 4
BLOCK_2D_THREADS = 512
CAST_CHUNKS = 4
TRANSPOSE_TILE = 256

FIRST_WITH_DP4A = 61
FIRST_WITH_INT8_MMA = 80
FIRST_WITH_DEPENDENT_LAUNCH = FIRST_WITH_CLUSTERS = 90
MOST_CLUSTER_BLOCKS = 8
# Its warpgroup MMAs exist on no other capability.
HOPPER = 90


class Gpu(NamedTuple):
    capability: int
    """The compute capability, such as 90 for 9.0."""
    multiprocessors: int
    shared_bytes: int
    """The most that one thread block can ask for."""


MATMUL_PATHS = ("decode", "decode-large", "dp4a", "prefill", "prefill-large")
"""What conformance forces: either kernel's smallest tile and its largest, and older GPUs' way."""
RELEASED_PATHS = {
    "decode": "narrow",
    "decode-large": "narrow-large",
    "prefill": "wide",
    "prefill-large": "wide-large",
}
"""Other names of four of those, which `CudaBackend` takes and its `variants` has."""

# By how many tiles of 8 tokens a block of the decode kernel takes: its choices of tiles of 16 rows.
_ROW_TILES = {1: (1, 2, 4, 7), 2: (1, 2, 4, 7), 4: (1, 2, 4)}
# Per multiprocessor, to cover the latency of memory. More only delays the first step.
_BYTES_IN_FLIGHT = 28 * 1024
_MOST_STAGES = 6
# A short step of few tiles is mostly waiting, so a turn takes two.
_MOST_TILES_WITH_TWO_STEPS = 4
# Up to here, each block of the decode kernel quantizes x for itself.
_MOST_FUSED_TOKENS = 2
_LEAST_FUSED_ELEMS = 1 << 13
_MOST_FUSED_ELEMS = 1 << 15
# Between these, the prefill kernel is used if the weight gives it enough jobs.
_MOST_DECODE_TOKENS = 16
_MOST_EITHER_TOKENS = 128
# From here on, unpacking a weight's codes once beats unpacking them for each tile of tokens.
_LEAST_EXPANDING_TOKENS = 2048
PREFILL_ROWS = 128
_MOST_PREFILL_STAGES = 8
# The kernels assert at compile time that their shared memory is as large as they need.
_TILE_FACTORS_BYTES = 256
_RESULTS_BYTES = 1280


class DecodeTile(NamedTuple):
    row_tiles: int
    """The tiles of 16 weight rows that a block takes."""
    token_tiles: int
    """The tiles of 8 tokens that it takes."""
    turn_steps: int
    stages: int
    """The turns that a warp holds in shared memory."""
    shared_bytes: int


class PrefillTile(NamedTuple):
    tokens: int
    expanded: bool
    """Whether the codes are first unpacked into a workspace."""
    stages: int
    shared_bytes: int
    group_m: int = 4
    warpgroups: int = PREFILL_ROWS // 64
    threads: int = 384
    # A multiprocessor has 512 registers for each thread of a warpgroup.
    producer_registers: int = 24
    consumer_registers: int = 240


def matmul_paths(gpu: Gpu) -> tuple[str, ...]:
    return tuple(p for p in MATMUL_PATHS if gpu.capability == HOPPER or not p.startswith("prefill"))


def has_tensor_cores(gpu: Gpu, path: str | None) -> bool:
    return gpu.capability >= FIRST_WITH_INT8_MMA and path != "dp4a"


def decode_cost(blocks: int, row_tiles: int, gpu: Gpu) -> int:
    """The busiest multiprocessor's work. Loading x costs a block about one more tile."""
    return ceil_div(blocks, gpu.multiprocessors) * (row_tiles + 1)


def least_shared_bytes(blocks: int, gpu: Gpu) -> int:
    """What a kernel asks for so that few blocks each get a multiprocessor of their own.

    Blocks that start early go wherever there is room, and two on one multiprocessor would leave
    another idle. Asking for over half of its shared memory prevents that.
    """
    return gpu.shared_bytes // 2 + 1024 if blocks <= gpu.multiprocessors else 0


def fused_elems(m: int, row_elems: int) -> int:
    """The room for x in a decode kernel that quantizes it, or 0. Few sizes, so few kernels."""
    room = power_of_two(m * row_elems, _LEAST_FUSED_ELEMS)
    return room if m <= _MOST_FUSED_TOKENS and room <= _MOST_FUSED_ELEMS else 0


def is_prefill(m: int, n: int, k: int, gpu: Gpu, path: str | None) -> bool:
    """The prefill kernel does not split K, so a small result leaves it too few jobs."""
    enough_jobs = 2 * ceil_div(n, PREFILL_ROWS) * ceil_div(m, 64) > gpu.multiprocessors
    wanted = m > _MOST_EITHER_TOKENS or (m > _MOST_DECODE_TOKENS and enough_jobs)
    return (
        gpu.capability == HOPPER
        and k > 0
        and (wanted if path is None else path.startswith("prefill"))
    )


@functools.lru_cache(maxsize=4096)
def decode_tile(
    m: int, tiles: int, encoding: Encoding, gpu: Gpu, path: str | None, x_bytes: int = 0
) -> DecodeTile | None:
    """For M tokens and `tiles` tiles, beside `x_bytes` of shared memory. None if nothing fits."""
    token_tiles = 1 if m <= sizes.TILE_TOKENS else 2 if m <= 2 * sizes.TILE_TOKENS else 4
    token_tiles = {"decode": 1, "decode-large": max(token_tiles, 2)}.get(path or "", token_tiles)
    token_tiles = token_tiles if has_tensor_cores(gpu, path) else 1
    tokens, warps = token_tiles * sizes.TILE_TOKENS, THREADS // sizes.WARP
    token_groups = ceil_div(m, tokens)

    def tile(rows: int) -> DecodeTile:
        short = sizes.step_elems(encoding) == sizes.K_TILE_ELEMS and has_tensor_cores(gpu, path)
        steps = 2 if short and rows * token_tiles <= _MOST_TILES_WITH_TWO_STEPS else 1
        stage_bytes = warps * rows * steps * sizes.step_bytes(encoding)
        wanted = 1 + ceil_div(_BYTES_IN_FLIGHT, stage_bytes)
        other_bytes = (
            warps * rows * steps * encoding.terms_per_block * _TILE_FACTORS_BYTES + x_bytes
        )
        room = (gpu.shared_bytes - other_bytes) // stage_bytes
        stages = max(min(wanted, _MOST_STAGES, room), 2)
        sums_bytes = warps * tokens * (rows * sizes.TILE_ROWS + 4) * 4
        least = least_shared_bytes(ceil_div(tiles, rows) * token_groups, gpu)
        shared_bytes = max(stages * stage_bytes + other_bytes, sums_bytes, least)
        return DecodeTile(rows, token_tiles, steps, stages, shared_bytes)

    def cost(tile: DecodeTile) -> int:
        return decode_cost(ceil_div(tiles, tile.row_tiles) * token_groups, tile.row_tiles, gpu)

    candidates = (tile(rows) for rows in _ROW_TILES[token_tiles] if rows <= tiles)
    fitting = [each for each in candidates if each.shared_bytes <= gpu.shared_bytes]
    if path is None or not fitting:
        return min(fitting, key=cost, default=None)
    return fitting[0 if path == "decode" else -1]


@functools.lru_cache(maxsize=4096)
def prefill_tile(m: int, n: int, encoding: Encoding, gpu: Gpu, path: str | None) -> PrefillTile:
    by_blocks, warps = encoding.activation.block_elems is not None, PREFILL_ROWS // sizes.TILE_ROWS
    choices = (32, 64, 128) if by_blocks else (32, 64, 128, 256)

    def cost(tokens: int) -> int:
        """The busiest multiprocessor's work. Unpacking costs a job as much as 64 more tokens."""
        jobs = ceil_div(m, tokens) * ceil_div(n, PREFILL_ROWS)
        return ceil_div(jobs, gpu.multiprocessors) * (tokens + 64)

    tokens = min(choices, key=cost) if path is None else choices[0 if path == "prefill" else -1]
    # With short terms, unpacking is too small a share of the time for expanding to pay.
    unpacks_slowly = (
        encoding.largest_code < 16 and (encoding.activation.block_elems or 0) >= sizes.K_TILE_ELEMS
    )
    expanded = (
        unpacks_slowly
        and tokens == choices[-1]
        and (m >= _LEAST_EXPANDING_TOKENS or path == "prefill-large")
    )
    weight_bytes = (
        warps * sizes.step_bytes(encoding, sizes.X_TILE_ELEMS)
        + expanded * PREFILL_ROWS * sizes.K_TILE_ELEMS
    )
    stage_bytes = (
        ceil_div(sizes.x_bytes(encoding, tokens * sizes.X_TILE_ELEMS) + weight_bytes, 1024) * 1024
    )
    # Each warp's results, and the barriers.
    other_bytes = (warps + 1) * _RESULTS_BYTES
    stages = min((gpu.shared_bytes - other_bytes) // stage_bytes, _MOST_PREFILL_STAGES)
    return PrefillTile(tokens, expanded, stages, stages * stage_bytes + other_bytes)


def cluster(gpu: Gpu, rows: int, most: int) -> int:
    """How many thread blocks share a row, where the rows alone would leave the GPU idle."""
    if gpu.capability < FIRST_WITH_CLUSTERS:
        return 1
    fitting = min(gpu.multiprocessors // rows, most, MOST_CLUSTER_BLOCKS)
    return 1 << max(fitting.bit_length() - 1, 0)
