"""Launch geometry, chosen on an H200. Nothing here can change a bit of a result."""

from typing import NamedTuple

from samebits import arrays
from samebits.backend import Array, Task
from samebits.layout import ceil_div

STREAM_TILE_ELEMS = 4096
STREAM_WARPS = 4
RUN_ELEMS = 8
# A tile of a transposed matrix is this many rows high, so that its loads fill whole cache lines.
TRANSPOSED_TILE_ROWS = 64
# Where ragged rows cannot be treated as one line, a tile spans several of them.
RAGGED_TILE_ROWS = 16
# Below this many tiles, quantizing is bound by latency, and smaller tiles fill more of the chip.
SMALL_TILE_ELEMS = 512
SMALL_BELOW_TILES = 128
TENSOR_AMAX_PROGRAMS = 1024
ROW_WARPS = 8
REPACK_TILE_ELEMS = 1024
SUM_TILE_FEATURES = 512


class MatmulTile(NamedTuple):
    tokens: int
    """Rows of x."""
    features: int
    """Rows of the weight."""
    step_elems: int
    """Of K per turn of the loop."""
    warps: int
    stages: int
    split: bool
    """Whether K is shared among programs, whose sums a second kernel adds."""


class _Choice(NamedTuple):
    most_tokens: int | None
    blocks: MatmulTile
    whole_row: MatmulTile


MATMUL_TILES = {
    "decode": _Choice(16, MatmulTile(16, 64, 128, 4, 3, True), MatmulTile(16, 64, 256, 4, 4, True)),
    "batch": _Choice(
        128, MatmulTile(32, 64, 128, 4, 3, False), MatmulTile(64, 64, 256, 4, 4, False)
    ),
    "prefill": _Choice(
        None, MatmulTile(64, 128, 128, 8, 3, False), MatmulTile(128, 256, 128, 8, 3, False)
    ),
}
# Programs take tiles in bands of this many tiles of tokens, so that a band's operands stay in L2.
BAND_TILES = 16
WHOLE_ROW_SPLITS = 4


def matmul_tile(task: Task, forced: str | None) -> MatmulTile:
    assert task.activation is not None
    tokens = task.activation.matrix[0]
    fitting = (c for c in MATMUL_TILES.values() if c.most_tokens is None or tokens <= c.most_tokens)
    choice = next(fitting) if forced is None else MATMUL_TILES[forced]
    return choice.blocks if task.layout.encoding.product.sum == "blocks" else choice.whole_row


def is_transposed(matrix: Array) -> bool:
    row_stride, column_stride = arrays.strides(matrix)
    return row_stride == 1 and column_stride != 1 and matrix.shape[0] > 1


class StreamTile(NamedTuple):
    """How a streaming kernel covers `lines` lines: a tile is `rows` of them by `elems` elements."""

    rows: int
    elems: int
    line_tiles: int
    programs: int


def stream_tile(lines: int, line_elems: int, least_elems: int, transposed: bool) -> StreamTile:
    """`least_elems` is what one tile must hold of a line, such as a block."""
    small = lines * line_elems < SMALL_BELOW_TILES * STREAM_TILE_ELEMS and not transposed
    total = SMALL_TILE_ELEMS if small else STREAM_TILE_ELEMS
    rows = TRANSPOSED_TILE_ROWS if transposed else 1 if lines == 1 else RAGGED_TILE_ROWS
    elems = max(total // rows, least_elems)
    rows = min(rows, max(2 * total // elems, 1))
    line_tiles = max(ceil_div(line_elems, elems), 1)
    return StreamTile(rows, elems, line_tiles, ceil_div(lines, rows) * line_tiles)


def row_tile(columns: int, transposed: bool) -> tuple[int, int]:
    """The rows and columns of a tile, for a program that takes whole rows."""
    if transposed:
        rows = TRANSPOSED_TILE_ROWS // 2
    else:
        rows = STREAM_TILE_ELEMS // SMALL_TILE_ELEMS if columns <= 2 * SMALL_TILE_ELEMS else 1
    return rows, STREAM_TILE_ELEMS // rows
