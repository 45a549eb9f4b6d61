"""Attention's launch geometry, chosen on an H200. Nothing here can change a bit."""

from typing import NamedTuple

from samebits.formats.layout import ceil_div
from samebits_cuda.kernel import Constant
from samebits_cuda.tuning import HOPPER, Gpu, power_of_two

_TEAM = 128
_MOST_DECODE_ROWS, _MOST_WGMMA_HEAD, _WGMMA_TEAMS = 16, 128, 3
# A block that takes a whole sequence is quickest, but the longest sequence then sets the time.
_MOST_UNSPLIT_TILES = 32
_SPLIT_BLOCKS = 8
"""For each multiprocessor."""
_MOST_STORED_BYTES = 1 << 28
_MOST_STAGES = 3


class Problem(NamedTuple):
    queries: int
    sequences: int
    key_heads: int
    sharing: int
    """The heads of q for each of the keys."""
    head_size: int
    tiles: int
    """That the longest sequence may have. The host does not know the lengths."""
    stored_bytes: int
    """Of the workspace, if the tiles are split."""

    @property
    def rows(self) -> int:
        """For one head of the keys."""
        return self.queries * self.sharing

    def jobs(self, job_rows: int) -> int:
        """At most. Each sequence, and the padding, may end in a job that is not full."""
        by_query = self.queries * ceil_div(self.sharing, job_rows)
        return min(self.rows // job_rows + self.sequences + 1, by_query)


class Tile(NamedTuple):
    kernel: str
    rows: int
    """Of a job."""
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
    q, terms = 128 * (ceil_div(size, 64) | 1) + 8, 4 * (size + 8)
    # By the number of teams, the bytes of the kernel's struct `Shared`.
    shared = {n: rows * (q + 928 * n + terms * (1 if split else 2 * n)) for n in (1, 2)}
    # With fewer jobs than multiprocessors, a second team keeps a second tile on its way.
    is_alone = not split and jobs <= gpu.multiprocessors and problem.tiles > 1
    teams = 2 if is_alone and shared[2] <= gpu.shared_bytes else 1
    parts = min(ceil_div(_SPLIT_BLOCKS * gpu.multiprocessors, jobs), problem.tiles or 1) * split
    constants: dict[str, Constant] = {
        "GROUPS": rows // 4,
        "SPLIT": split,
        "THREADS": teams * _TEAM,
        # A team's registers hold a whole tile, so a multiprocessor has room for only so many.
        "RESIDENT": (3 if size <= 128 and rows == 4 else 2) // teams,
        "SHARED_BYTES": shared[teams],
    }
    return Tile("attention_decode", rows, jobs * (parts or 1), constants, parts)


def _mma(problem: Problem, gpu: Gpu) -> Tile:
    stage_bytes = ceil_div(problem.head_size, 64) * 8192 + 512
    stages = min(gpu.shared_bytes // stage_bytes, _MOST_STAGES)
    constants: dict[str, Constant] = {
        "THREADS": _TEAM,
        "STAGES": stages,
        "SHARED_BYTES": stages * stage_bytes,
    }
    return Tile("attention_mma", 64, problem.jobs(64) * problem.key_heads, constants)


def _wgmma(problem: Problem) -> Tile:
    shared_bytes = (49 * _MOST_STAGES + 16 * _WGMMA_TEAMS + 1) << 10
    constants: dict[str, Constant] = {
        "THREADS": (_WGMMA_TEAMS + 1) * _TEAM,
        "STAGES": _MOST_STAGES,
        "SHARED_BYTES": shared_bytes,
    }
    rows = 64 * _WGMMA_TEAMS
    return Tile("attention_wgmma", rows, problem.jobs(rows) * problem.key_heads, constants)
