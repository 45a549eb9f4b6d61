"""Attention's launch geometry, chosen on an H200. Nothing here can change a bit."""

from typing import NamedTuple

from samebits.formats.layout import ceil_div, power_of_two
from samebits_cuda.kernel import Constant
from samebits_cuda.sizes import WARPGROUP
from samebits_cuda.tuning import HOPPER, Gpu

_MOST_DECODE_ROWS, _MOST_WGMMA_HEAD, _CONSUMER_WARPGROUPS = 16, 128, 3
# A block that takes a whole sequence is quickest, but the longest sequence then sets the time.
_MOST_UNSPLIT_TILES = 32
_SPLIT_BLOCKS = 8
"""The blocks for each multiprocessor, if the tiles are split."""
_MOST_STORED_BYTES = 1 << 28
_MOST_STAGES = 3


class Problem(NamedTuple):
    queries: int
    sequences: int
    key_heads: int
    gqa_group: int
    """The heads of q that share one head of the keys."""
    head_size: int
    tiles: int
    """The tiles that the longest sequence may have. The host does not know the lengths."""
    stored_bytes: int
    """The size of the workspace, if the tiles are split."""

    @property
    def rows(self) -> int:
        """The rows of q for one head of the keys."""
        return self.queries * self.gqa_group

    def jobs(self, job_rows: int) -> int:
        """The most jobs. Each sequence, and the padding, may end in one that is not full."""
        by_query = self.queries * ceil_div(self.gqa_group, job_rows)
        return min(self.rows // job_rows + self.sequences + 1, by_query)


class Tile(NamedTuple):
    kernel: str
    rows: int
    """The rows of one job."""
    blocks: int
    constants: dict[str, Constant]
    parts: int = 0
    """If the tiles are split: the blocks that share a job."""


def paths(gpu: Gpu) -> tuple[str, ...]:
    """What conformance forces. `dp4a` is `decode` without tensor cores."""
    return "decode", "decode-split", "dp4a", "mma", *["wgmma"] * (gpu.capability == HOPPER)


def choose(problem: Problem, gpu: Gpu, path: str | None) -> Tile:
    if path is None:
        path = _path(problem, gpu)
    if path == "wgmma" and problem.head_size <= _MOST_WGMMA_HEAD:
        return _wgmma(problem)
    return _mma(problem, gpu) if "mma" in path else _decode(problem, gpu, path == "decode-split")


def _path(problem: Problem, gpu: Gpu) -> str:
    decodes = problem.rows <= _MOST_DECODE_ROWS * problem.sequences
    blocks = problem.jobs(_decode_rows(problem)) * problem.key_heads
    leaves_idle = 2 * blocks <= gpu.multiprocessors and problem.tiles > 8
    is_long = decodes and problem.tiles > _MOST_UNSPLIT_TILES
    if (leaves_idle or is_long) and problem.stored_bytes <= _MOST_STORED_BYTES:
        return "decode-split"
    return "decode" if decodes else "wgmma" if gpu.capability == HOPPER else "mma"


def _decode_rows(problem: Problem) -> int:
    return power_of_two(ceil_div(problem.rows, problem.sequences or 1), 4, _MOST_DECODE_ROWS)


def _decode(problem: Problem, gpu: Gpu, split: bool) -> Tile:
    rows, size = _decode_rows(problem), problem.head_size
    jobs = problem.jobs(rows) * problem.key_heads
    # These are one row's bytes in the members of the kernel's struct `Shared`.
    q, terms = 128 * (ceil_div(size, 64) | 1) + 8, 4 * (size + 8)
    weights, dots = 128 * 3, 4 * (128 + 8)
    # The whole struct, by the number of warpgroups.
    shared = {
        n: rows * (q + (weights + dots) * n + terms * (1 if split else 2 * n)) for n in (1, 2)
    }
    # With fewer jobs than multiprocessors, a second warpgroup keeps a second tile on its way.
    is_alone = not split and jobs <= gpu.multiprocessors and problem.tiles > 1
    warpgroups = 2 if is_alone and shared[2] <= gpu.shared_bytes else 1
    parts = min(ceil_div(_SPLIT_BLOCKS * gpu.multiprocessors, jobs), problem.tiles or 1) * split
    constants: dict[str, Constant] = {
        "GROUPS": rows // 4,
        "SPLIT": split,
        "THREADS": warpgroups * WARPGROUP,
        # A warpgroup's registers hold a whole tile, so a multiprocessor has room for only so many.
        "RESIDENT": (3 if size <= 128 and rows == 4 else 2) // warpgroups,
        "SHARED_BYTES": shared[warpgroups],
    }
    return Tile("attention_decode", rows, jobs * (parts or 1), constants, parts)


def _mma(problem: Problem, gpu: Gpu) -> Tile:
    # The kernel's struct `Stage` has 128 bytes for each element of a head, and 128 steps.
    stage_bytes = ceil_div(problem.head_size, 64) * 8192 + 512
    stages = min(gpu.shared_bytes // stage_bytes, _MOST_STAGES)
    constants: dict[str, Constant] = {
        "THREADS": WARPGROUP,
        "STAGES": stages,
        "SHARED_BYTES": stages * stage_bytes,
    }
    return Tile("attention_mma", 64, problem.jobs(64) * problem.key_heads, constants)


def _wgmma(problem: Problem) -> Tile:
    # These are the KiB of the members of the kernel's struct `Shared`.
    keys, values, steps, q, barriers = 32, 16, 1, 16, 1
    kib = (keys + values + steps) * _MOST_STAGES + q * _CONSUMER_WARPGROUPS + barriers
    constants: dict[str, Constant] = {
        "THREADS": (_CONSUMER_WARPGROUPS + 1) * WARPGROUP,
        "STAGES": _MOST_STAGES,
        "SHARED_BYTES": kib << 10,
    }
    rows = 64 * _CONSUMER_WARPGROUPS
    return Tile("attention_wgmma", rows, problem.jobs(rows) * problem.key_heads, constants)
