"""The folded matmul's launch geometry, chosen on an H200. Nothing here can change a bit."""

from typing import NamedTuple

from samebits.formats.layout import ceil_div
from samebits_cuda import sizes
from samebits_cuda.tuning import FIRST_WITH_INT8_MMA, HOPPER, Gpu, has_tensor_cores

PATHS = ("decode", "decode-large", "dp4a", "mma", "mma-split", "wgmma", "wgmma-split")
"""What conformance forces: each kernel's smallest tile and its largest, and K whole and split."""
MOST_SORTED_EXPERTS = 2048

_MOST_DECODE_TOKENS = 16
_DECODE_ROW_TILES = (1, 2, 4, 7, 14)
_MOST_SPLITS, _LEAST_SPLIT_K_TILES = 8, 4
# The kernels assert at compile time that their shared memory is as large as they need.
_TRANSPOSED_BYTES, _ROW_TERMS_BYTES = 1280, 16


class Problem(NamedTuple):
    m: int
    """The rows of the result."""
    row_tiles: int
    k_tiles: int
    tile_bytes: int
    experts: int | None
    """Of a grouped matmul."""


class Decode(NamedTuple):
    row_tiles: int
    tokens: int
    stage_tiles: int
    stages: int
    """That a warp holds in shared memory."""
    tensor_cores: bool
    threads: int
    shared_bytes: int


class Prefill(NamedTuple):
    kernel: str
    tokens: int
    split_k_tiles: int
    constants: dict[str, int]


def paths(gpu: Gpu) -> tuple[str, ...]:
    absent = ("wgmma",) * (gpu.capability != HOPPER) + ("mma",) * (
        gpu.capability < FIRST_WITH_INT8_MMA
    )
    return tuple(path for path in PATHS if not path.startswith(absent))


def choose(problem: Problem, gpu: Gpu, path: str | None) -> Decode | Prefill:
    if problem.experts is None:
        many = problem.m > _MOST_DECODE_TOKENS
    else:
        # Sorting pays once most experts have several tokens.
        many = problem.m > max(2 * problem.experts, _MOST_DECODE_TOKENS)
    prefills = ("mma" in path if path else many) and has_tensor_cores(gpu, path)
    if prefills and (problem.experts or 0) <= MOST_SORTED_EXPERTS:
        return _prefill(problem, gpu, path)
    return _decode(problem, gpu, path)


def decode_blocks(problem: Problem, row_tiles: int, tokens: int) -> int:
    groups = ceil_div(problem.m, tokens) if problem.experts is None else problem.m
    return groups * ceil_div(problem.row_tiles, row_tiles)


def _decode(problem: Problem, gpu: Gpu, path: str | None) -> Decode:
    tensor_cores, alone = has_tensor_cores(gpu, path), problem.experts is not None or problem.m == 1
    few = alone or (problem.m <= sizes.TILE_TOKENS and path != "decode-large") or path == "decode"
    tokens = (8 if few else 16) if tensor_cores else 1 if alone else 4

    def cost(row_tiles: int) -> int:
        """The busiest multiprocessor's work. Loading x costs a block about one more tile."""
        return ceil_div(decode_blocks(problem, row_tiles, tokens), gpu.multiprocessors) * (
            row_tiles + 1
        )

    choices = _DECODE_ROW_TILES if tensor_cores and problem.experts is None else (1, 2, 4)
    tiles = (
        decode_tile(problem, gpu, rows, tokens, tensor_cores)
        for rows in choices
        if rows <= problem.row_tiles
    )
    fitting = [tile for tile in tiles if tile.shared_bytes <= gpu.shared_bytes]
    if path in ("decode", "decode-large"):
        return fitting[0 if path == "decode" else -1]
    return min(fitting, key=lambda tile: cost(tile.row_tiles))


def decode_tile(
    problem: Problem,
    gpu: Gpu,
    row_tiles: int,
    tokens: int,
    tensor_cores: bool,
    warps: int = 8,
    most_depth: int = 24,
) -> Decode:
    rows = row_tiles * sizes.TILE_ROWS
    other_bytes = rows * _ROW_TERMS_BYTES + 4 * tokens + 16
    one_each = decode_blocks(problem, row_tiles, tokens) <= gpu.multiprocessors
    room = (gpu.shared_bytes if one_each else gpu.shared_bytes // 2 - 1024) - other_bytes
    room_tiles = min(room // (warps * problem.tile_bytes), most_depth)
    # Tiles of one stage share their waits and their addresses.
    stage_tiles = max(
        t
        for t in range(1, row_tiles + 1)
        if row_tiles % t == 0 and t <= max(min(room_tiles // 2, 7), 1)
    )
    # A ring need not hold more than the warp has, and few sizes make few kernels.
    turns = max(1 << (ceil_div(problem.k_tiles, warps) - 1).bit_length(), 2)
    stages = max(min(room_tiles, turns * row_tiles) // stage_tiles, 2)
    ring_bytes = stages * stage_tiles * problem.tile_bytes
    used = warps * max(ring_bytes, tokens * (rows + 4) * 4) + other_bytes
    # Blocks that start early go wherever there is room, and two on one multiprocessor would leave
    # another idle. Asking for over half of its shared memory prevents that.
    least = gpu.shared_bytes // 2 + 1024 if one_each else 0
    return Decode(
        row_tiles, tokens, stage_tiles, stages, tensor_cores, warps * sizes.WARP, max(used, least)
    )


def x_tile_count(problem: Problem, tokens: int) -> int:
    """For a grouped matmul, the most that any routing needs."""
    if problem.experts is None:
        return ceil_div(problem.m, tokens)
    return min(problem.m // tokens + problem.experts + 1, problem.m)


def job_count(problem: Problem, tile: Prefill) -> int:
    row_groups = ceil_div(problem.row_tiles, tile.constants["ROW_TILES"])
    return (
        x_tile_count(problem, tile.tokens)
        * row_groups
        * ceil_div(problem.k_tiles, tile.split_k_tiles)
    )


def _prefill(problem: Problem, gpu: Gpu, path: str | None) -> Prefill:
    wgmma = path.startswith("wgmma") if path else gpu.capability == HOPPER
    build, choices = (wgmma_tile, (32, 64, 128, 256)) if wgmma else (mma_tile, (32, 64, 128))
    if path is not None:
        split = path.endswith("split")
        return build(
            problem, gpu, choices[0 if split else -1], 3 if split and problem.experts is None else 1
        )
    if problem.experts is not None:
        share = problem.m // max(problem.experts, 1)
        return build(problem, gpu, 32 if share <= 24 else 64 if share <= 96 else 128, 1)

    def cost(tile: Prefill) -> float:
        """In cycles of the busiest multiprocessor."""
        step, splits = (
            max(4.4 * tile.tokens, 400 + 2 * tile.tokens),
            ceil_div(problem.k_tiles, tile.split_k_tiles),
        )
        job = (tile.split_k_tiles * step + 1000 + 10 * tile.tokens) * (1 if wgmma else 3)
        sums = splits * problem.m * problem.row_tiles * sizes.TILE_ROWS
        return ceil_div(job_count(problem, tile), gpu.multiprocessors) * job + (splits > 1) * (
            3000 + sums / 300
        )

    most_splits = max(min(problem.k_tiles // _LEAST_SPLIT_K_TILES, _MOST_SPLITS), 1)
    tiles = (
        build(problem, gpu, t, splits) for t in choices for splits in range(1, most_splits + 1)
    )
    return min((t for t in tiles if t.constants["SHARED_BYTES"] <= gpu.shared_bytes), key=cost)


def _stage_bytes(problem: Problem, row_tiles: int, tokens: int) -> int:
    return ceil_div(sizes.folded_x_tile_bytes(tokens) + row_tiles * problem.tile_bytes, 1024) * 1024


def wgmma_tile(
    problem: Problem, gpu: Gpu, tokens: int, splits: int, warpgroups: int = 2
) -> Prefill:
    row_tiles = 4 * warpgroups
    stage_bytes, other_bytes = (
        _stage_bytes(problem, row_tiles, tokens),
        (row_tiles + 1) * _TRANSPOSED_BYTES,
    )
    stages = min((gpu.shared_bytes - other_bytes) // stage_bytes, 16)
    constants = {
        "ROW_TILES": row_tiles,
        "THREADS": 128 * (warpgroups + 1),
        "STAGES": stages,
        "SHARED_BYTES": stages * stage_bytes + other_bytes,
        "GROUP_M": 8,
        # A multiprocessor has 512 registers for each thread of a warpgroup.
        "FILLING_REGISTERS": 40 if warpgroups == 2 else 32,
        "WORKING_REGISTERS": {2: 232, 3: 160, 4: 112}[warpgroups],
        "IN_TURN": tokens >= 128,
    }
    return Prefill("folded_wgmma", tokens, ceil_div(problem.k_tiles, splits), constants)


def mma_tile(problem: Problem, gpu: Gpu, tokens: int, splits: int) -> Prefill:
    # Half as many rows, where two stages would not fit.
    row_tiles = 16 if 2 * _stage_bytes(problem, 16, tokens) <= gpu.shared_bytes else 8
    stage_bytes = _stage_bytes(problem, row_tiles, tokens)
    stages = max(min(gpu.shared_bytes // stage_bytes, 4), 2)
    constants = {
        "ROW_TILES": row_tiles,
        "STAGES": stages,
        "SHARED_BYTES": stages * stage_bytes,
        "GROUP_M": 8,
    }
    return Prefill("folded_mma", tokens, ceil_div(problem.k_tiles, splits), constants)
