"""The folded matmul's launch geometry, chosen on an H200. Nothing here can change a bit."""

from typing import NamedTuple

from samebits.folding.tiling import COLUMNS, ROWS
from samebits.formats.layout import ceil_div
from samebits_cuda import sizes
from samebits_cuda.tuning import (
    FIRST_WITH_INT8_MMA,
    HOPPER,
    Gpu,
    cluster,
    has_tensor_cores,
    power_of_two,
)

PATHS = ("decode", "decode-large", "dp4a", "mma", "mma-split", "wgmma", "wgmma-split")
"""What conformance forces. The large tiles of `mma` and `wgmma` also expand the weight."""
MOST_SORTED_EXPERTS = 2048

_MOST_DECODE_TOKENS = 16
_DECODE_ROW_TILES = (1, 2, 3, 4, 7, 14)
# By the warps of a block, the tiles that each has on their way. More only delay x, which queues
# behind them. The second is for a weight so large that only the stream matters.
_DECODE_DEPTHS = {8: (4, 6), 16: (2, 4)}
# Of a thread, in a decode kernel that folds its one token itself.
_MOST_FUSED_RUNS = 4
_MOST_STAGES = 8
_MANY_TOKENS, _MANY_RUNS, _MOST_CLUSTERED_TOKENS = 1024, 2, 4
_MOST_SPLITS, _LEAST_SPLIT_K_TILES = 8, 4
# From so many tokens on, folding once beats folding for each tile of them.
_LEAST_EXPANDING_TOKENS = 2048
# By tokens and warpgroups, the µs that a job of the wgmma kernel takes for a K tile.
_STEP_US = {(32, 2): 0.39, (64, 2): 0.45, (64, 4): 0.85, (128, 2): 0.62, (256, 2): 0.92}


class Problem(NamedTuple):
    m: int
    """The rows of the result."""
    row_tiles: int
    k_tiles: int
    tile_bytes: int
    experts: int | None = None
    """Of a grouped matmul."""
    floats: bool = False
    """Whether x is floats that need only folding. A norm or a gate costs each block too much."""


class Decode(NamedTuple):
    row_tiles: int
    tokens: int
    stage_tiles: int
    stages: int
    """That a warp holds in shared memory."""
    tensor_cores: bool
    runs: int
    """Of each thread, if the kernel folds x itself. Otherwise 0."""
    threads: int
    shared_bytes: int

    def blocks(self, problem: Problem) -> int:
        groups = ceil_div(problem.m, self.tokens) if problem.experts is None else problem.m
        return groups * ceil_div(problem.row_tiles, self.row_tiles)


class Prefill(NamedTuple):
    kernel: str
    tokens: int
    split_k_tiles: int
    expanded: bool
    constants: dict[str, int]

    def x_tiles(self, problem: Problem) -> int:
        """For a grouped matmul, the most that any routing needs."""
        if problem.experts is None:
            return ceil_div(problem.m, self.tokens)
        return min(problem.m // self.tokens + problem.experts + 1, problem.m)

    def splits(self, problem: Problem) -> int:
        return ceil_div(problem.k_tiles, self.split_k_tiles)

    def jobs(self, problem: Problem) -> int:
        row_groups = ceil_div(problem.row_tiles, self.constants["ROW_TILES"])
        return self.x_tiles(problem) * row_groups * self.splits(problem)


class Folding(NamedTuple):
    """Of a token, in fold_activations."""

    cluster: int
    threads: int
    runs: int


def folding(tokens: int, k_tiles: int, gated: bool, tiled: bool, gpu: Gpu) -> Folding:
    runs = k_tiles * COLUMNS // sizes.X_RUN
    blocks = (
        cluster(gpu, tokens, runs // 64)
        if gated and not tiled and tokens <= _MOST_CLUSTERED_TOKENS
        else 1
    )
    # Few tokens wait for one thread's work. With many, what each thread repeats counts for more.
    each = _MANY_RUNS if tokens >= _MANY_TOKENS else 1
    threads = power_of_two(ceil_div(runs, each * blocks), sizes.WARP, 1024)
    return Folding(blocks, threads, power_of_two(ceil_div(runs, threads * blocks)))


def paths(gpu: Gpu) -> tuple[str, ...]:
    has = {"wgmma": gpu.capability == HOPPER, "mma": gpu.capability >= FIRST_WITH_INT8_MMA}
    return tuple(path for path in PATHS if has.get(path.partition("-")[0], True))


def choose(problem: Problem, gpu: Gpu, path: str | None) -> Decode | Prefill:
    # Sorting pairs pays once most experts have several tokens.
    many = problem.m > max(2 * (problem.experts or 0), _MOST_DECODE_TOKENS)
    prefills = ("mma" in path if path else many) and has_tensor_cores(gpu, path)
    if prefills and (problem.experts or 0) <= MOST_SORTED_EXPERTS:
        return _prefill(problem, gpu, path)
    return _decode(problem, gpu, path)


def _decode(problem: Problem, gpu: Gpu, path: str | None) -> Decode:
    tensor_cores, dense = has_tensor_cores(gpu, path), problem.experts is None
    alone = problem.m == 1 or not dense
    few = alone or (problem.m <= sizes.TILE_TOKENS and path != "decode-large") or path == "decode"
    tokens = (8 if few else 16) if tensor_cores else 1 if alone else 4
    choices = _DECODE_ROW_TILES if tensor_cores and dense else (1, 2, 4)
    tiles = (decode_tile(problem, gpu, rows, tokens, tensor_cores) for rows in choices)
    fitting = [
        t for t in tiles if t.shared_bytes <= gpu.shared_bytes and t.row_tiles <= problem.row_tiles
    ]

    def cost(tile: Decode) -> int:
        """The busiest multiprocessor's work. Loading x costs a block about one more tile."""
        return ceil_div(tile.blocks(problem), gpu.multiprocessors) * (tile.row_tiles + 1)

    if path in ("decode", "decode-large"):
        return fitting[0 if path == "decode" else -1]
    return min(fitting, key=cost)


def decode_tile(
    problem: Problem,
    gpu: Gpu,
    row_tiles: int,
    tokens: int,
    tensor_cores: bool,
) -> Decode:
    # One token needs few registers, and twice the warps then end its product sooner.
    warps = 16 if problem.m == 1 and problem.experts is None and tensor_cores else 8
    rows, threads = row_tiles * ROWS, warps * sizes.WARP
    runs = 1 << (ceil_div(problem.k_tiles * COLUMNS, threads * sizes.X_RUN) - 1).bit_length()
    runs *= (
        problem.floats and problem.m == 1 and problem.experts is None and runs <= _MOST_FUSED_RUNS
    )
    other_bytes = 16 * rows + 4 * tokens + 17 * runs * threads + 64
    # A little is left for the kernel's own variables.
    room = (gpu.shared_bytes - other_bytes - 1024) // (warps * problem.tile_bytes)
    depth = min(_DECODE_DEPTHS[warps][row_tiles > 7], room)
    stage_tiles = 2 if row_tiles % 2 == 0 else 1
    stages = max(depth // stage_tiles, 1)
    used = (
        warps * max(stages * stage_tiles * problem.tile_bytes, tokens * (rows + 4) * 4)
        + other_bytes
    )
    tile = Decode(row_tiles, tokens, stage_tiles, stages, tensor_cores, runs, threads, used)
    # Blocks that start early go wherever there is room, and two on one multiprocessor would leave
    # another idle. Asking for over half of its shared memory prevents that.
    least = gpu.shared_bytes // 2 + 1024 if tile.blocks(problem) <= gpu.multiprocessors else 0
    return tile._replace(shared_bytes=max(used, least))


def _prefill(problem: Problem, gpu: Gpu, path: str | None) -> Prefill:
    wgmma = path.startswith("wgmma") if path else gpu.capability == HOPPER
    build, dense = wgmma_tile if wgmma else mma_tile, problem.experts is None
    if path is not None and path.endswith("split"):
        return build(problem, gpu, 32, 3 if dense else 1)
    if path is not None or (dense and problem.m >= _LEAST_EXPANDING_TOKENS):
        return build(problem, gpu, 256 if wgmma else 128, 1, expanded=dense)
    if problem.experts is not None:
        share = problem.m // max(problem.experts, 1)
        return build(problem, gpu, 32 if share <= 24 else 64 if share <= 96 else 128, 1)

    def cost(tile: Prefill) -> float:
        """In µs of the busiest multiprocessor."""
        step = (
            _STEP_US[tile.tokens, tile.constants["ROW_TILES"] // 4]
            if wgmma
            else 0.8 + tile.tokens / 100
        )
        job = tile.split_k_tiles * step + 0.5 + tile.tokens / 250
        sums = tile.splits(problem) * problem.m * problem.row_tiles * ROWS
        adding = 1.7 + 1.3e-6 * sums if tile.splits(problem) > 1 else 0
        return ceil_div(tile.jobs(problem), gpu.multiprocessors) * job + adding

    splits = range(1, max(min(problem.k_tiles // _LEAST_SPLIT_K_TILES, _MOST_SPLITS), 1) + 1)
    if wgmma:
        tiles = [wgmma_tile(problem, gpu, t, s, warpgroups=w) for t, w in _STEP_US for s in splits]
    else:
        tiles = [mma_tile(problem, gpu, t, s) for t in (32, 64, 128) for s in splits]
    return min(tiles, key=cost)


def _stage_bytes(problem: Problem, row_tiles: int, tokens: int, expanded: bool) -> int:
    weights = row_tiles * (ROWS * COLUMNS if expanded else problem.tile_bytes)
    return ceil_div(sizes.folded_x_tile_bytes(tokens) + weights, 1024) * 1024


def _stores_bytes(row_tiles: int, tokens: int) -> int:
    """The kernels assert at compile time that their shared memory is as large as they need."""
    return row_tiles * (ROWS * 128 + 2 * tokens)


def wgmma_tile(
    problem: Problem,
    gpu: Gpu,
    tokens: int,
    splits: int,
    expanded: bool = False,
    warpgroups: int = 2,
) -> Prefill:
    row_tiles = 4 * warpgroups
    stage_bytes = _stage_bytes(problem, row_tiles, tokens, expanded)
    other_bytes = _stores_bytes(row_tiles, tokens) + 256
    stages = min((gpu.shared_bytes - other_bytes) // stage_bytes, _MOST_STAGES)
    constants = {
        "ROW_TILES": row_tiles,
        "WARP_TILES": 1,
        "THREADS": 128 * (warpgroups + 1),
        "STAGES": stages,
        "SHARED_BYTES": max(stages * stage_bytes + other_bytes, gpu.shared_bytes // 2 + 1024),
        # A multiprocessor has 512 registers for each thread of a warpgroup.
        "FILLING_REGISTERS": 40 if warpgroups == 2 else 32,
        "WORKING_REGISTERS": {2: 232, 3: 160, 4: 112}[warpgroups],
    }
    return Prefill("folded_wgmma", tokens, ceil_div(problem.k_tiles, splits), expanded, constants)


def mma_tile(
    problem: Problem, gpu: Gpu, tokens: int, splits: int, expanded: bool = False
) -> Prefill:
    # Half as many rows, where two stages would not fit.
    row_tiles = 16 if 2 * _stage_bytes(problem, 16, tokens, expanded) <= gpu.shared_bytes else 8
    stage_bytes = _stage_bytes(problem, row_tiles, tokens, expanded)
    stages = min(gpu.shared_bytes // stage_bytes, 4)
    shared_bytes = max(stages * stage_bytes, _stores_bytes(row_tiles, tokens))
    constants = {
        "ROW_TILES": row_tiles,
        "WARP_TILES": row_tiles // 8,
        "STAGES": stages,
        "SHARED_BYTES": shared_bytes,
    }
    return Prefill("folded_mma", tokens, ceil_div(problem.k_tiles, splits), expanded, constants)
