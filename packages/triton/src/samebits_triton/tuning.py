"""Launch geometry, chosen on an H200. Nothing here can change a bit of a result."""

import math
from typing import NamedTuple

from samebits.backend import Encoding, Request
from samebits.folding.tiling import COLUMNS, k_tiles
from samebits.formats.layout import ceil_div, power_of_two

SM_COUNT = 132  # The streaming multiprocessors of an H200.
STREAM_TILE_ELEMS = 4096
STREAM_WARPS = 4
# A run is the vector of consecutive elements that one thread loads or stores at once.
RUN_ELEMS = 8
# A tile of a transposed matrix is this many rows high, so that its loads fill whole cache lines.
TRANSPOSED_TILE_ROWS = 128
# Where a program takes whole rows of a transposed matrix: rows, columns per step, and warps.
TRANSPOSED_ROW_TILE = (32, 256, 8)
# The height and width of transpose_u4's tile, in squares of 2 by 2 nibbles, and its warps.
TRANSPOSE_TILE = (128, 64, 8)
# Where ragged rows cannot be treated as one line, a tile spans several of them.
RAGGED_TILE_ROWS = 16
# Below this many tiles, quantizing is bound by latency, and smaller tiles fill more of the GPU.
SMALL_TILE_ELEMS = 512
SMALL_BELOW_TILES = 128
TENSOR_AMAX_PROGRAMS = 1024
ROW_WARPS = 8
BLOCK_2D_WARPS = 8
CENTER_TILE_ELEMS = 1024
# A sub-block for each thread, which adds its sums in order.
RECORD_SUB_BLOCKS = 32 * STREAM_WARPS
REPACK_TILE_ELEMS = 1024
# For the casts that move so few bytes per item that such tiles would leave memory idle.
LIGHT_TILE_ELEMS = 4096
SUM_TILE_FEATURES = 512
STAGED_TILE_BLOCKS = 16


class MatmulTile(NamedTuple):
    tokens: int
    """Rows of x."""
    features: int
    """Rows of the weight."""
    step_elems: int
    """The columns of K per iteration."""
    warps: int
    stages: int
    split: bool
    """Whether K is shared among programs, whose sums a second kernel adds."""
    one_token: bool = False
    """For one token: whether the tile holds all slices of K, in place of more rows of each side."""


# By the most tokens that an entry is for, then by the activation's block, None being a whole row.
# Shared memory stays within the 99 KB of consumer cards and the 64 KB of AMD's.
MATMUL_TILES: dict[str, tuple[float, dict[int | None, MatmulTile]]] = {
    "single": (
        8,
        {
            32: MatmulTile(8, 64, 64, 2, 3, True),
            64: MatmulTile(8, 128, 64, 4, 4, True),
            128: MatmulTile(8, 128, 128, 4, 3, True),
            None: MatmulTile(16, 64, 256, 4, 4, True),
        },
    ),
    "decode": (
        16,
        {
            32: MatmulTile(16, 64, 64, 2, 3, True),
            64: MatmulTile(16, 128, 128, 4, 3, True),
            128: MatmulTile(16, 64, 128, 4, 3, True),
            None: MatmulTile(16, 64, 256, 4, 4, True),
        },
    ),
    "batch": (
        128,
        {
            32: MatmulTile(64, 64, 64, 4, 3, False),
            64: MatmulTile(64, 64, 128, 4, 3, False),
            128: MatmulTile(64, 64, 128, 4, 3, False),
            None: MatmulTile(64, 64, 128, 4, 4, False),
        },
    ),
    "prefill": (
        math.inf,
        {
            32: MatmulTile(32, 128, 64, 4, 3, False),
            64: MatmulTile(32, 128, 128, 4, 3, False),
            128: MatmulTile(64, 64, 256, 4, 3, False),
            None: MatmulTile(128, 128, 128, 4, 3, False),
        },
    ),
}
# For one token, by the activation's block. `features` counts each slice of a row.
ONE_TOKEN_TILES = {
    32: MatmulTile(8, 64, 64, 2, 3, False, True),
    64: MatmulTile(8, 128, 64, 4, 4, False, True),
    128: MatmulTile(8, 128, 128, 4, 3, False, True),
}
# Programs take tiles in groups of this many tiles of tokens, so that a group's operands stay in L2.
GROUP_M = 16
WHOLE_ROW_SPLITS = 4
# From this many tiles on, whole rows keep memory busy without a split of K.
WHOLE_ROW_ENOUGH_TILES = 128


def matmul_tile(request: Request) -> MatmulTile:
    tokens, block, forced = request.tokens, request.activation.encoding.block_elems, request.path
    fitting = next(name for name, (most, _) in MATMUL_TILES.items() if tokens <= most)
    tile = MATMUL_TILES[forced or fitting][1][block]
    if request.cut is not None:
        return tile._replace(split=True)
    if forced is not None:
        return tile
    if tokens == 1 and block is not None and not request.layout.blocks_cross_rows:
        return ONE_TOKEN_TILES[block]
    if block is None and request.layout.shape[0] >= WHOLE_ROW_ENOUGH_TILES * tile.features:
        return tile._replace(split=False)
    return tile


class FoldedTile(NamedTuple):
    tokens: int
    features: int
    warps: int
    stages: int
    programs: int = 0
    """How many programs fill the GPU. K is split to get near that."""
    registers: int | None = None
    """The most that a thread may take, where one more would cost an SM a program."""
    expanded: bool = False
    """Whether the weight is folded once, into the workspace."""
    sorted: bool = False
    """Whether a grouped matmul sorts its pairs by expert."""
    splits: int = 1


# For a weight that is folded in registers. The first that holds all tokens is taken, or the last.
PACKED_TILES = (
    FoldedTile(8, 128, 4, 4, 528),
    FoldedTile(16, 64, 4, 4, 792),
    FoldedTile(32, 64, 4, 4, 528),
    FoldedTile(64, 128, 4, 3, 396),
    FoldedTile(128, 128, 4, 3, 264),
)
EXPANDED_TILE = FoldedTile(128, 128, 4, 3, expanded=True)
EXPANDED_FROM_TOKENS = 1024
# The features and warps of the kernel that expands the weight.
EXPAND_TILE = (128, 8)
MOST_SPLITS = 16
MOST_ONE_TOKEN_WARPS, FEW_ONE_TOKEN_ROWS = 16, 4096
STAGED_FOLDED_BLOCKS = 32


def one_token_warps(n: int, blocks: int, interpreted: bool) -> int:
    """How many warps share K. Few rows need more, to keep enough loads under way."""
    enough = power_of_two(blocks)
    if interpreted:  # Two iterations.
        return max(enough // 2, 1)
    return min(MOST_ONE_TOKEN_WARPS // (1 if n <= FEW_ONE_TOKEN_ROWS else 2), enough)


def _packed_tile(tokens: int) -> FoldedTile:
    return next((tile for tile in PACKED_TILES if tokens <= tile.tokens), PACKED_TILES[-1])


def _split(request: Request, tile: FoldedTile, groups: int) -> FoldedTile:
    """Splits K to fill the GPU, into parts long enough to outweigh writing their sums."""
    blocks = k_tiles(request.sizes["K"])
    tiles = groups * ceil_div(request.sizes["N"], tile.features)
    splits = min(tile.programs // tiles, blocks // max(tile.tokens // 8, 4), MOST_SPLITS)
    splits = max({"whole": 1, "split": min(blocks, 3)}.get(request.path or "", splits), 1)
    return tile._replace(splits=splits)


def folded_tile(request: Request) -> FoldedTile:
    many = request.tokens >= EXPANDED_FROM_TOKENS
    if request.path == "expanded" or (many and request.path is None):
        return EXPANDED_TILE
    tile = _packed_tile(request.tokens)
    if tile.tokens == 128 and request.sizes["N"] * request.tokens <= 1 << 19:
        tile = tile._replace(features=64, programs=396)  # More tiles, and so fewer splits.
    return _split(request, tile, ceil_div(request.tokens, tile.tokens))


def grouped_tile(request: Request) -> FoldedTile:
    """While few pairs share an expert, sorting them would cost more than it saves."""
    pairs, experts = request.sizes["M"] * request.sizes["T"], max(request.sizes["E"], 1)
    if request.path == "direct" or (pairs <= experts and request.path is None):
        return _split(request, PACKED_TILES[0], pairs)
    # Most experts then fit one tile, although some get more than their share.
    return _packed_tile(ceil_div(3 * pairs, 2 * experts))._replace(sorted=True)


def sort_tile(pairs: int) -> tuple[int, int]:
    """The pairs for each iteration, and the warps."""
    return (4096, 16) if pairs > 1024 else (512, 4)


class ActivationTile(NamedTuple):
    tokens: int
    blocks: int
    warps: int
    registers: int | None


MOST_RESIDENT_BLOCKS, STREAMED_BLOCKS = 256, 64
WARP_BLOCKS, MOST_ACTIVATION_WARPS = 8, 16


def activation_tile(request: Request, interpreted: bool) -> ActivationTile:
    blocks = power_of_two(k_tiles(request.sizes["K"]))
    if blocks > MOST_RESIDENT_BLOCKS or request.path == "streamed":
        blocks = min(max(blocks // 4, 1), STREAMED_BLOCKS)
    least = 4 * WARP_BLOCKS
    if interpreted:
        least = max(least, interpreted_tile_elems(request.tokens * request.sizes["K"]) // COLUMNS)
    tokens = max(least // blocks, 1)
    warps = tokens * blocks // WARP_BLOCKS
    if "sum" in request.buffers and request.tokens <= SM_COUNT:
        warps *= 4  # A norm is a long chain for each thread, and SMs are to spare.
    # Two of the largest programs then fit an SM, so that one loads while the other computes.
    registers = 64 if warps == MOST_ACTIVATION_WARPS and request.tokens > SM_COUNT else None
    return ActivationTile(tokens, blocks, min(warps, MOST_ACTIVATION_WARPS), registers)


class StreamTile(NamedTuple):
    """How a streaming kernel covers `lines` lines: a tile is `rows` of them by `elems` elements."""

    rows: int
    elems: int
    line_tiles: int | None
    """None if there is only one line."""
    programs: int
    whole: bool
    """Whether no tile reaches past an end, so that nothing needs a mask."""


def interpreted_tile_elems(count: int) -> int:
    """The interpreter pays per program, not per element. A few programs still meet tile edges."""
    return min(max(1 << (count // 8).bit_length(), SMALL_TILE_ELEMS), 1 << 17)


def stream_tile(
    lines: int, line_elems: int, least_elems: int, transposed: bool, interpreted: bool
) -> StreamTile:
    """`least_elems` is what one tile must hold of a line, such as a block."""
    small = lines * line_elems < SMALL_BELOW_TILES * STREAM_TILE_ELEMS and not transposed
    total = SMALL_TILE_ELEMS if small else STREAM_TILE_ELEMS
    if interpreted:
        total = max(total, interpreted_tile_elems(lines * line_elems))
    rows = TRANSPOSED_TILE_ROWS if transposed else 1 if lines == 1 else RAGGED_TILE_ROWS
    if interpreted:  # A tile of few lines can be that much longer.
        rows = power_of_two(lines, most=rows)
    elems = max(total // rows, least_elems)
    rows = min(rows, max(2 * total // elems, 1))
    line_tiles = max(ceil_div(line_elems, elems), 1)
    programs = ceil_div(lines, rows) * line_tiles
    whole = programs * rows * elems == lines * line_elems
    return StreamTile(rows, elems, None if lines == 1 else line_tiles, programs, whole)


def scale_span(encoding: Encoding) -> int:
    """For how many elements dequantize reads a scale. Beyond a run, threads have to share it."""
    sub_scale = encoding.fields.get("sub_scale")
    if encoding.nested or (sub_scale and len(sub_scale.pieces) > 1):
        return min(STREAM_TILE_ELEMS // (32 * STREAM_WARPS), encoding.sub_block_elems or RUN_ELEMS)
    return RUN_ELEMS


def row_tile(rows: int, columns: int, transposed: bool, interpreted: bool) -> tuple[int, int, int]:
    """The rows, columns and warps of a tile, for a program that takes whole rows."""
    tile_rows = STREAM_TILE_ELEMS // SMALL_TILE_ELEMS if columns <= 2 * SMALL_TILE_ELEMS else 1
    plain = (tile_rows, STREAM_TILE_ELEMS // tile_rows, ROW_WARPS)
    tile_rows, elems, warps = TRANSPOSED_ROW_TILE if transposed else plain
    taller = interpreted_tile_elems(rows * columns) // (tile_rows * elems) if interpreted else 1
    return tile_rows * max(taller, 1), elems, warps
