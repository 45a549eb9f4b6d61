"""Launch geometry of attention. It is for an H200, and cannot change a bit of a result."""

from collections.abc import Mapping
from typing import NamedTuple

from samebits import spec
from samebits.formats.layout import ceil_div, power_of_two
from samebits_vulkan.capabilities import Capabilities

DECODE = "-decode"
"""Ends the name of a path that stores the tiles' terms, and adds them in a second dispatch."""
MOST_TERM_BYTES = 1 << 26
LEAST_MATRIX_ROWS = 16
"""With fewer rows to a sequence, most of a block of matrices would be padding."""

# A decode shares its tiles out among about so many workgroups.
_DECODE_GROUPS, _CPU_DECODE_GROUPS = 1024, 32
# A table of 256 keys counts as three tiles, since a sequence may start within one.
_MOST_DECODE_ROWS, _MOST_SERIAL_TILES = 2048, 3
_DOT_ROWS, _LEAST_ROWS = 16, 4
_MATRIX_THREADS = 256
# lavapipe ends all loops after 65,535 iterations in all, and a tile of matrices takes up to 1,500.
_MOST_EMULATED_TILES = 40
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


class RowBlock(NamedTuple):
    """What a workgroup of glsl/attention_rows.glsl takes."""

    shader: str
    rows: int
    constants: Mapping[str, int]
    decodes: bool = False


def decodes(rows: int, tiles: int) -> bool:
    """Whether sharing out the tiles is worth a second dispatch."""
    # Many rows fill a GPU as they are, but one long sequence among them would keep it waiting.
    serial_tiles = _MOST_SERIAL_TILES * (3 if 2 * rows >= _MOST_DECODE_ROWS else 1)
    return rows <= _MOST_DECODE_ROWS and tiles > serial_tiles


def row_block(
    path: str, rows: int, head_size: int, tiles: int, device: Capabilities
) -> RowBlock | None:
    """`rows` are those of an average sequence. None if the path cannot take these sizes."""
    tile = spec.load().constants("attention").tile_keys
    # A CPU has one pipeline for all sizes, since each takes it long to compile.
    d_tiles = ceil_div(2 * tile if device.is_cpu else head_size, tile)
    constants = {"HEAD_SIZE": 0 if device.is_cpu else head_size, "D_TILES": d_tiles}
    if path == "cooperative":
        too_long = device.is_cpu and tiles > _MOST_EMULATED_TILES
        return None if too_long else _by_matrices(constants, tile, device)
    own = power_of_two(rows, _LEAST_ROWS, _DOT_ROWS)
    own = _CPU_ROWS if device.is_cpu else own
    # The shared memory of glsl/attention_dots.glsl.
    while (own * (6 + 2 * d_tiles) + 16) * tile > device.shared_bytes:
        own //= 2
    constants |= {"ROWS": own, "GROUP_THREADS": tile, "DECODE": path.endswith(DECODE)}
    return RowBlock(f"attention_{path.removesuffix(DECODE)}", own, constants, path.endswith(DECODE))


def _by_matrices(constants: Mapping[str, int], tile: int, device: Capabilities) -> RowBlock | None:
    shape = device.matrices
    assert shape is not None
    most = min(_MATRIX_THREADS, tile // shape.rows * shape.subgroup_size)
    threads = min(most, shape.most_subgroups * shape.subgroup_size)
    rows = threads // shape.subgroup_size * shape.rows
    shared_bytes = tile * (tile + 26) + 4 * (rows * (shape.tokens + 5) + threads)
    if threads < tile or shape.subgroup_size < shape.rows or shared_bytes > device.shared_bytes:
        return None
    own = {"ROWS": rows, "GROUP_THREADS": threads}
    return RowBlock("attention_matrices", rows, {**constants, **shape.constants, **own})


def sum_threads(tiles: int, device: Capabilities) -> int:
    """The workgroup size of glsl/attention_sum.comp, where a thread takes a tile."""
    return 32 if tiles <= 33 or device.is_cpu else 128


def decode_parts(groups: int, tiles: int, device: Capabilities) -> int:
    """Among how many workgroups a block's tiles are shared, if there are `groups` blocks."""
    enough = _CPU_DECODE_GROUPS if device.is_cpu else _DECODE_GROUPS
    return min(ceil_div(min(enough, device.groups // 2 or 1), groups), tiles)
