"""The folded matmul's launch geometry, chosen on an H200. Nothing here can change a bit."""

from collections.abc import Iterator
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
_MOST_CLUSTERED_TOKENS = 4
# Of a multiprocessor. With more to fold than these take at once, each takes several runs.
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
# always beats folding it for each tile of tokens.
_LEAST_EXPANDING_TOKENS, _ALWAYS_EXPANDING_TOKENS = 256, 2048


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
    turns = ceil_div(tokens * runs, gpu.multiprocessors * _BUSY_THREADS)
    each = power_of_two(turns, 1, _MOST_GATED_RUNS if gated else _MOST_RUNS)
    threads = ceil_div(runs, each * blocks * sizes.WARP) * sizes.WARP
    # The reductions take any number of warps up to eight.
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
    # A stage may start anywhere in a line of 128 bytes.
    tile_bytes = (ceil_div(problem.tile_bytes, 128) + 1) * 128
    room = (gpu.shared_bytes - other_bytes - 1024) // (warps * tile_bytes)
    depth = min(_DECODE_DEPTHS[warps][row_tiles > 7], room)
    stage_tiles = 2 if row_tiles % 2 == 0 else 1
    stages = max(depth // stage_tiles, 1)
    used = warps * max(stages * stage_tiles * tile_bytes, tokens * (rows + 4) * 4) + other_bytes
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
    if dense and not wgmma and (path is not None or problem.m >= _ALWAYS_EXPANDING_TOKENS):
        return expanded_mma_tile(problem, gpu)
    if dense and path is not None:
        return expanded_wgmma_tile(problem, gpu, max(_EXPANDED_STEP_US))
    if path is not None:
        return build(problem, gpu, 256 if wgmma else 128, 1)
    if problem.experts is not None:
        share = problem.m // max(problem.experts, 1)
        tokens = 32 if share <= 24 else 64 if share <= 96 else 128
        if wgmma and tokens == 128:
            return wgmma_tile(problem, gpu, tokens, 1, warpgroups=3)
        return build(problem, gpu, tokens, 1)
    tiles = _wgmma_tiles(problem, gpu) if wgmma else _mma_tiles(problem, gpu)
    return min(tiles, key=lambda tile: _cost(tile, problem, gpu))


def _splits(problem: Problem) -> range:
    return range(1, max(min(problem.k_tiles // _LEAST_SPLIT_K_TILES, _MOST_SPLITS), 1) + 1)


def _mma_tiles(problem: Problem, gpu: Gpu) -> Iterator[Prefill]:
    return (mma_tile(problem, gpu, t, s) for t in (32, 64, 128) for s in _splits(problem))


def _wgmma_tiles(problem: Problem, gpu: Gpu) -> Iterator[Prefill]:
    if problem.m < _ALWAYS_EXPANDING_TOKENS:
        yield from (
            wgmma_tile(problem, gpu, t, s, w) for t, w in _STEP_US for s in _splits(problem)
        )
    if problem.m >= _LEAST_EXPANDING_TOKENS:
        yield from (expanded_wgmma_tile(problem, gpu, rows) for rows in _EXPANDED_STEP_US)


def _cost(tile: Prefill, problem: Problem, gpu: Gpu) -> float:
    """In µs of the busiest multiprocessor."""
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
    """The kernels assert at compile time that their shared memory is as large as they need."""
    return row_tiles * (ROWS * 128 + 2 * tokens)


def wgmma_tile(
    problem: Problem, gpu: Gpu, tokens: int, splits: int, warpgroups: int = 2
) -> Prefill:
    row_tiles = 4 * warpgroups
    stage_bytes = _stage_bytes(problem, row_tiles, tokens)
    other_bytes = _stores_bytes(row_tiles, tokens) + 256
    stages = min((gpu.shared_bytes - other_bytes) // stage_bytes, _MOST_STAGES)
    constants = {
        "ROW_TILES": row_tiles,
        "WARP_TILES": 1,
        "THREADS": 128 * (warpgroups + 1),
        "STAGES": stages,
        "SHARED_BYTES": max(stages * stage_bytes + other_bytes, gpu.shared_bytes // 2 + 1024),
        # A multiprocessor has 512 registers for each thread of a warpgroup.
        "PRODUCER_REGISTERS": 40 if warpgroups == 2 else 32,
        "CONSUMER_REGISTERS": {2: 232, 3: 160, 4: 112}[warpgroups],
    }
    return Prefill("folded_wgmma", tokens, ceil_div(problem.k_tiles, splits), constants)


def mma_tile(problem: Problem, gpu: Gpu, tokens: int, splits: int) -> Prefill:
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


def expanded_wgmma_tile(problem: Problem, gpu: Gpu, row_tiles: int) -> Prefill:
    stage_bytes = _stage_bytes(problem, row_tiles, _EXPANDED_TOKENS, expanded=True)
    # Each of two warpgroups has three floats for a row.
    other_bytes = 2 * 12 * row_tiles * ROWS + 256
    stages = min((gpu.shared_bytes - other_bytes) // stage_bytes, _MOST_STAGES)
    constants = {
        "ROW_TILES": row_tiles,
        "THREADS": 384,
        "STAGES": stages,
        "SHARED_BYTES": stages * stage_bytes + other_bytes,
    }
    return Prefill("expanded_wgmma", _EXPANDED_TOKENS, problem.k_tiles, constants)


def expanded_mma_tile(problem: Problem, gpu: Gpu) -> Prefill:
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
