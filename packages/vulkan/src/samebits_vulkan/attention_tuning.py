"""Launch geometry of attention. It has not been tuned, and cannot change a bit of a result."""

from collections.abc import Mapping
from typing import NamedTuple

from samebits import spec
from samebits.formats.layout import ceil_div
from samebits_vulkan.capabilities import Capabilities
from samebits_vulkan.tuning import THREADS

DECODE = "-decode"
"""Ends the name of a path that stores the tiles' terms, and adds them in a second dispatch."""
MOST_DECODE_ROWS = 2048
MOST_TERM_BYTES = 1 << 26
LEAST_MATRIX_ROWS = 16
"""With fewer rows to a sequence, most of a block of matrices would be padding."""
SUM_THREADS, SUM_TILES_AHEAD = 64, 8

# A decode shares its tiles out among about so many workgroups.
_DECODE_GROUPS, _CPU_DECODE_GROUPS = 4096, 32
_MATRIX_ROWS, _DOT_ROWS, _LEAST_ROWS = 32, 16, 4
_CPU_ROWS = 8


def paths(device: Capabilities) -> tuple[str, ...]:
    """The fastest first."""
    has = {
        "cooperative": device.matrices,
        "dp4a": device.dot_product,
        f"dp4a{DECODE}": device.dot_product,
        "plain": True,
        f"plain{DECODE}": True,
    }
    return tuple(p for p, there in has.items() if there and f"attention {p}" not in device.dropped)


class Block(NamedTuple):
    """What a workgroup of glsl/attention_tiles.glsl takes."""

    shader: str
    rows: int
    constants: Mapping[str, int]


def block(
    path: str, rows: int, head_size: int, page_size: int, device: Capabilities
) -> Block | None:
    """`rows` are those of an average sequence. None if the path cannot take these sizes."""
    tile, matrices = spec.load().constants("attention").tile_keys, device.matrices
    # A CPU has one pipeline for all sizes, since each takes it long to compile.
    slabs = ceil_div(2 * tile if device.is_cpu else head_size, tile)
    constants = {"HEAD_SIZE": 0 if device.is_cpu else head_size, "SLABS": slabs}
    if path != "cooperative":
        shader, threads, least = f"attention_{path.removesuffix(DECODE)}", tile, _LEAST_ROWS
        most = min(max(1 << (rows - 1).bit_length(), least), _DOT_ROWS)
    else:
        assert matrices is not None
        threads = min(
            tile if device.is_cpu else THREADS, matrices.most_subgroups * matrices.subgroup_size
        )
        if page_size % matrices.elems or threads not in (tile, THREADS):
            return None
        shader, least, most = "attention_matrices", matrices.rows, _MATRIX_ROWS
        constants |= {
            "MMA_ROWS": matrices.rows,
            "MMA_COLUMNS": matrices.tokens,
            "MMA_ELEMS": matrices.elems,
            "SUBGROUPS": threads // matrices.subgroup_size,
        }
    own = max(_CPU_ROWS, least) if device.is_cpu else most
    while _shared_bytes(own, slabs, threads, tile) > device.shared_bytes:
        own //= 2
    constants |= {"ROWS": own, "GROUP_THREADS": threads, "DECODE": path.endswith(DECODE)}
    return Block(shader, own, constants) if own >= least else None


def _shared_bytes(rows: int, slabs: int, threads: int, tile: int) -> int:
    codes, weights, sums = 2 * (slabs * tile + 16), 2 * (tile + 16), 4 * (tile + 4)
    return rows * (codes + weights + sums) + 12 * threads + 8 * tile + 128


def decode_parts(groups: int, tiles: int, device: Capabilities) -> int:
    """Among how many workgroups a block's tiles are shared, if there are `groups` blocks."""
    enough = _CPU_DECODE_GROUPS if device.is_cpu else _DECODE_GROUPS
    return min(ceil_div(min(enough, device.groups // 2 or 1), groups), tiles)
