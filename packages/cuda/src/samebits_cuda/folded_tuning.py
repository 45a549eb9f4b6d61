"""The folded matmul's launch geometry, chosen on an H200. Nothing here can change a bit."""

from collections.abc import Iterator
from typing import NamedTuple

from samebits.folding.tiling import COLUMNS, ROWS
from samebits.formats.layout import ceil_div, power_of_two
from samebits_cuda import sizes
from samebits_cuda.tuning import (
    FIRST_WITH_INT8_MMA,
    HOPPER,
    Gpu,
    cluster,
    decode_cost,
    has_tensor_cores,
    least_shared_bytes,
)

PATHS = ("decode", "decode-large", "dp4a", "mma", "mma-split", "wgmma", "wgmma-split")
"""What conformance forces. The large tiles of `mma` and `wgmma` also expand the weight."""
MOST_SORTED_EXPERTS = 2048

_MOST_DECODE_TOKENS = 16
_DECODE_ROW_TILES = (1, 2, 3, 4, 7, 14)
# By the warps of a block, the tiles that each has on their way. More only delay x, which queues
# behind them. The second is for a weight so large that only the stream matters.
_DECODE_DEPTHS = {8: (4, 6), 16: (2, 4)}
# The runs of x that a thread takes, in a decode kernel that folds its one token itself.
_MOST_FUSED_RUNS = 4
_MOST_STAGES = 8
_MOST_CLUSTERED_TOKENS = 4
# These fill a multiprocessor. With more to fold than they take at once, each takes several runs.
_BUSY_THREADS = 1024
_MOST_RUNS, _MOST_GATED_RUNS = 4, 2
_MOST_SPLITS, _LEAST_SPLIT_K_TILES = 8, 4
# By tokens and warpgroups, the µs that a job of folded_wgmma takes for a K tile.
_STEP_US = {
    (32, 2): 0.44,
    (64, 2): 0.51,
    (64, 4): 0.85,
    (128, 2): 0.79,
    (128, 3): 0.89,
    (256, 2): 1.14,
}
# The same for expanded_wgmma, by its tiles of rows.
_EXPANDED_STEP_US = {4: 0.27, 8: 0.385, 14: 0.65, 16: 0.73}
_EXPANDED_TOKENS = 128
_EXPANDED_BYTES_PER_US = 4.1e6
# Below the first, a call takes no workspace for the weight. From the second on, expanding it once
# always beats folding it for each tile of tokens. Between them, `_cost` decides on Hopper.
_LEAST_EXPANDING_TOKENS, _ALWAYS_EXPANDING_TOKENS = 256, 2048


class Problem(NamedTuple):
    m: int
    """The rows of the result."""
    row_tiles: int
    k_tiles: int
    tile_bytes: int
    experts: int | None = None
    """The number of experts, if the matmul is grouped."""
    floats: bool = False
    """Whether x is floats that need only folding. A norm or a gate costs each block too much."""


class Decode(NamedTuple):
    row_tiles: int
    tokens: int
    stage_tiles: int
    stages: int
    """The stages that a warp holds in shared memory."""
    tensor_cores: bool
    runs: int
    """The runs of x that each thread folds, or 0 if another kernel folds x."""
    threads: int
    shared_bytes: int

    def blocks(self, problem: Problem) -> int:
        groups = ceil_div(problem.m, self.tokens) if problem.experts is None else problem.m
        return groups * ceil_div(problem.row_tiles, self.row_tiles)


class Prefill(NamedTuple):
    kernel: str
    tokens: int
    split_k_tiles: int
    constants: dict[str, int]

    @property
    def expanded(self) -> bool:
        return self.kernel.startswith("expanded")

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
    """How fold_activations shares out one token."""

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
    turns = ceil_div(tokens * runs, gpu.multiprocessors * _BUSY_THREADS)
    each = power_of_two(turns, 1, _MOST_GATED_RUNS if gated else _MOST_RUNS)
    threads = ceil_div(runs, each * blocks * sizes.WARP) * sizes.WARP
    # A norm's reductions take any number of warps up to eight.
    if each == 1 or threads > 8 * sizes.WARP:
        threads = power_of_two(threads, sizes.WARP, 1024)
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
    tiles = (_decode_tile(problem, gpu, rows, tokens, tensor_cores) for rows in choices)
    fitting = [
        t for t in tiles if t.shared_bytes <= gpu.shared_bytes and t.row_tiles <= problem.row_tiles
    ]

    if path in ("decode", "decode-large"):
        return fitting[0 if path == "decode" else -1]
    return min(fitting, key=lambda tile: decode_cost(tile.blocks(problem), tile.row_tiles, gpu))


def _decode_tile(
    problem: Problem, gpu: Gpu, row_tiles: int, tokens: int, tensor_cores: bool
) -> Decode:
    # One token needs few registers, and twice the warps then end its product sooner.
    warps = 16 if problem.m == 1 and problem.experts is None and tensor_cores else 8
    rows, threads = row_tiles * ROWS, warps * sizes.WARP
    runs = power_of_two(ceil_div(problem.k_tiles * COLUMNS, threads * sizes.X_RUN))
    folds_x = problem.floats and problem.m == 1 and problem.experts is None
    runs = runs if folds_x and runs <= _MOST_FUSED_RUNS else 0
    # Beside its rings, the kernel's struct `Shared` has each row's terms, each token's step, and
    # each run's codes with its share of a multiplier.
    other_bytes = 16 * rows + 4 * tokens + (sizes.X_RUN + 1) * runs * threads + 64
    # A stage may start anywhere in a line of 128 bytes.
    tile_bytes = (ceil_div(problem.tile_bytes, 128) + 1) * 128
    # A little is left for the kernel's static variables.
    room = (gpu.shared_bytes - other_bytes - 1024) // (warps * tile_bytes)
    depth = min(_DECODE_DEPTHS[warps][row_tiles > 7], room)
    stage_tiles = 2 if row_tiles % 2 == 0 else 1
    stages = max(depth // stage_tiles, 1)
    used = warps * max(stages * stage_tiles * tile_bytes, tokens * (rows + 4) * 4) + other_bytes
    tile = Decode(row_tiles, tokens, stage_tiles, stages, tensor_cores, runs, threads, used)
    return tile._replace(shared_bytes=max(used, least_shared_bytes(tile.blocks(problem), gpu)))


def _prefill(problem: Problem, gpu: Gpu, path: str | None) -> Prefill:
    wgmma = path.startswith("wgmma") if path else gpu.capability == HOPPER
    build, dense = _wgmma_tile if wgmma else _mma_tile, problem.experts is None
    if path is not None and path.endswith("split"):
        return build(problem, gpu, 32, 3 if dense else 1)
    if dense and not wgmma and (path is not None or problem.m >= _ALWAYS_EXPANDING_TOKENS):
        return _expanded_mma_tile(problem, gpu)
    if dense and path is not None:
        return _expanded_wgmma_tile(problem, gpu, max(_EXPANDED_STEP_US))
    if path is not None:
        return build(problem, gpu, 256 if wgmma else 128, 1)
    if problem.experts is not None:
        share = problem.m // max(problem.experts, 1)
        tokens = 32 if share <= 24 else 64 if share <= 96 else 128
        if wgmma and tokens == 128:
            return _wgmma_tile(problem, gpu, tokens, 1, warpgroups=3)
        return build(problem, gpu, tokens, 1)
    tiles = _wgmma_tiles(problem, gpu) if wgmma else _mma_tiles(problem, gpu)
    return min(tiles, key=lambda tile: _cost(tile, problem, gpu))


def _splits(problem: Problem) -> range:
    return range(1, max(min(problem.k_tiles // _LEAST_SPLIT_K_TILES, _MOST_SPLITS), 1) + 1)


def _mma_tiles(problem: Problem, gpu: Gpu) -> Iterator[Prefill]:
    return (_mma_tile(problem, gpu, t, s) for t in (32, 64, 128) for s in _splits(problem))


def _wgmma_tiles(problem: Problem, gpu: Gpu) -> Iterator[Prefill]:
    if problem.m < _ALWAYS_EXPANDING_TOKENS:
        yield from (
            _wgmma_tile(problem, gpu, t, s, w) for t, w in _STEP_US for s in _splits(problem)
        )
    if problem.m >= _LEAST_EXPANDING_TOKENS:
        yield from (_expanded_wgmma_tile(problem, gpu, rows) for rows in _EXPANDED_STEP_US)


def _cost(tile: Prefill, problem: Problem, gpu: Gpu) -> float:
    """The time of the busiest multiprocessor and of any extra kernel, in µs."""
    row_tiles, splits, other = tile.constants["ROW_TILES"], tile.splits(problem), 0.0
    if tile.expanded:
        job = problem.k_tiles * _EXPANDED_STEP_US[row_tiles] + row_tiles / 10
        moved = problem.row_tiles * problem.k_tiles * (problem.tile_bytes + ROWS * COLUMNS)
        other = moved / _EXPANDED_BYTES_PER_US
    elif tile.kernel == "folded_wgmma":
        step = _STEP_US[tile.tokens, row_tiles // 4]
        stored_bytes = tile.tokens * row_tiles * ROWS * (4 if splits > 1 else 2)
        job = tile.split_k_tiles * step + 0.7 + stored_bytes / 38e3
    else:
        job = tile.split_k_tiles * (0.8 + tile.tokens / 100) + 0.5 + tile.tokens / 250
    if splits > 1:
        other = 3.5 + 1.2e-6 * splits * problem.m * problem.row_tiles * ROWS
    return ceil_div(tile.jobs(problem), gpu.multiprocessors) * job + other


def _stage_bytes(problem: Problem, row_tiles: int, tokens: int, expanded: bool = False) -> int:
    weights = row_tiles * (ROWS * COLUMNS if expanded else problem.tile_bytes)
    return ceil_div(sizes.folded_x_tile_bytes(tokens) + weights, 1024) * 1024


def _stores_bytes(row_tiles: int, tokens: int) -> int:
    """The size of `StoreMemory` in kernels/folded_stores.cuh, for all of a block's warpgroups."""
    return row_tiles * (ROWS * 128 + 2 * tokens)


def _wgmma_tile(
    problem: Problem, gpu: Gpu, tokens: int, splits: int, warpgroups: int = 2
) -> Prefill:
    row_tiles = 4 * warpgroups
    stage_bytes = _stage_bytes(problem, row_tiles, tokens)
    other_bytes = _stores_bytes(row_tiles, tokens) + 256
    stages = min((gpu.shared_bytes - other_bytes) // stage_bytes, _MOST_STAGES)
    constants = {
        "ROW_TILES": row_tiles,
        "WARP_TILES": 1,
        "THREADS": (warpgroups + 1) * sizes.WARPGROUP,
        "STAGES": stages,
        "SHARED_BYTES": max(
            stages * stage_bytes + other_bytes, least_shared_bytes(gpu.multiprocessors, gpu)
        ),
        # A multiprocessor has 512 registers for each thread of a warpgroup.
        "PRODUCER_REGISTERS": 40 if warpgroups == 2 else 32,
        "CONSUMER_REGISTERS": {2: 232, 3: 160, 4: 112}[warpgroups],
    }
    return Prefill("folded_wgmma", tokens, ceil_div(problem.k_tiles, splits), constants)


def _mma_tile(problem: Problem, gpu: Gpu, tokens: int, splits: int) -> Prefill:
    # Half as many rows, where two stages would not fit.
    row_tiles = 16 if 2 * _stage_bytes(problem, 16, tokens) <= gpu.shared_bytes else 8
    stage_bytes = _stage_bytes(problem, row_tiles, tokens)
    stages = min(gpu.shared_bytes // stage_bytes, 4)
    shared_bytes = max(stages * stage_bytes, _stores_bytes(row_tiles, tokens))
    constants = {
        "ROW_TILES": row_tiles,
        "WARP_TILES": row_tiles // 8,
        "STAGES": stages,
        "SHARED_BYTES": shared_bytes,
    }
    return Prefill("folded_mma", tokens, ceil_div(problem.k_tiles, splits), constants)


def _expanded_wgmma_tile(problem: Problem, gpu: Gpu, row_tiles: int) -> Prefill:
    stage_bytes = _stage_bytes(problem, row_tiles, _EXPANDED_TOKENS, expanded=True)
    # Each of two warpgroups has three floats for a row.
    other_bytes = 2 * 12 * row_tiles * ROWS + 256
    stages = min((gpu.shared_bytes - other_bytes) // stage_bytes, _MOST_STAGES)
    constants = {
        "ROW_TILES": row_tiles,
        "THREADS": 3 * sizes.WARPGROUP,
        "STAGES": stages,
        "SHARED_BYTES": stages * stage_bytes + other_bytes,
    }
    return Prefill("expanded_wgmma", _EXPANDED_TOKENS, problem.k_tiles, constants)


def _expanded_mma_tile(problem: Problem, gpu: Gpu) -> Prefill:
    # Two small blocks fill each other's waits, where a multiprocessor has room for both.
    blocks = (
        2 if 4 * _stage_bytes(problem, 8, _EXPANDED_TOKENS, expanded=True) < gpu.shared_bytes else 1
    )
    row_tiles = 16 // blocks
    stage_bytes = _stage_bytes(problem, row_tiles, _EXPANDED_TOKENS, expanded=True)
    stages = min(max(gpu.shared_bytes // (blocks * stage_bytes), 2), 4)
    constants = {
        "ROW_TILES": row_tiles,
        "THREADS": row_tiles * ROWS,
        "STAGES": stages,
        "SHARED_BYTES": stages * stage_bytes,
    }
    return Prefill("expanded_mma", _EXPANDED_TOKENS, problem.k_tiles, constants)
