"""Attention's launch geometry, chosen on an H200. Nothing here can change a bit."""

from typing import NamedTuple

from samebits.formats.layout import ceil_div
from samebits_cuda.kernel import Constant
from samebits_cuda.tuning import HOPPER, Gpu, power_of_two

_TEAM = 128
_MOST_DECODE_ROWS, _MOST_WGMMA_HEAD = 16, 128
# A block that takes a whole sequence is quickest, but the longest sequence then sets the time.
_MOST_UNSPLIT_TILES = 32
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
        return _wgmma(problem, gpu)
    return _mma(problem, gpu) if "mma" in path else decode(problem, gpu, path == "decode-split")


def _path(problem: Problem, gpu: Gpu) -> str:
    decodes = problem.rows <= _MOST_DECODE_ROWS * problem.sequences
    blocks = problem.jobs(_decode_rows(problem)) * problem.key_heads
    leaves_idle = 2 * blocks <= gpu.multiprocessors and problem.tiles > 4
    is_long = decodes and problem.tiles > _MOST_UNSPLIT_TILES
    if (leaves_idle or is_long) and problem.stored_bytes <= _MOST_STORED_BYTES:
        return "decode-split"
    return "decode" if decodes else "wgmma" if gpu.capability == HOPPER else "mma"


def _decode_rows(problem: Problem) -> int:
    return power_of_two(ceil_div(problem.rows, problem.sequences or 1), 4, _MOST_DECODE_ROWS)


def decode(problem: Problem, gpu: Gpu, split: bool, teams: int = 0, waves: int = 1) -> Tile:
    rows, size = _decode_rows(problem), problem.head_size
    jobs = problem.jobs(rows) * problem.key_heads
    # A team's registers hold a whole tile, so a multiprocessor has room for only so many.
    resident = 4 if size <= 128 and rows == 4 else 2
    if not teams:
        wanted = min(resident * gpu.multiprocessors // jobs, power_of_two(problem.tiles), resident)
        teams = 1 if split else 1 << max(wanted.bit_length() - 1, 0)

    def shared_bytes(teams: int) -> int:
        q, terms = 128 * (ceil_div(size, 64) | 1) + 4, 4 * (size + 4)
        return rows * (q + teams * (384 + 544) + terms * (1 if split else 2 * teams))

    while shared_bytes(teams) > gpu.shared_bytes:
        teams //= 2
    most = max(waves * resident * gpu.multiprocessors // (jobs * teams), 1)
    # Equal shares, of a few tiles at most, so that no block is left with a long sequence's rest.
    share = min(ceil_div(problem.tiles or 1, most * teams), 8)
    parts = ceil_div(problem.tiles or 1, share * teams) if split else 0
    constants: dict[str, Constant] = {
        "GROUPS": rows // 4,
        "SPLIT": split,
        "THREADS": teams * _TEAM,
        "RESIDENT": resident // teams,
        "SHARED_BYTES": shared_bytes(teams),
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


def _wgmma(problem: Problem, gpu: Gpu) -> Tile:
    constants: dict[str, Constant] = {
        "THREADS": 3 * _TEAM,
        "STAGES": _MOST_STAGES,
        "SHARED_BYTES": (49 * _MOST_STAGES + 33) << 10,
    }
    blocks = min(problem.jobs(128) * problem.key_heads, gpu.multiprocessors)
    return Tile("attention_wgmma", 128, blocks, constants)
