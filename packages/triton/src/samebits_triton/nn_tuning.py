"""Launch geometry of a model's operations, chosen on an H200. Nothing here can change a bit."""

from typing import NamedTuple

from samebits import spec
from samebits.backend import Request
from samebits.formats.layout import ceil_div, power_of_two
from samebits_triton.tuning import SM_COUNT

_TILE_KEYS = spec.load().constants("paged_attention").tile_keys
_MOST_INTERPRETED_ELEMS = 1 << 18


class RowTile(NamedTuple):
    rows: int
    elems: int
    warps: int


POINTWISE_TILE = RowTile(1, 1024, 4)
LOG_SOFTMAX_TILE, LOG_SOFTMAX_UNROLL = RowTile(1, 4096, 16), 8
SAMPLE_TILE, SAMPLE_UNROLL = RowTile(1, 4096, 16), 8
# The bits of a filter's cut that one pass finds.
SAMPLE_DIGIT_BITS = 2
# In these tiles, a row is one head.
ROTARY_TILE = RowTile(8, 256, 4)
WRITE_CACHE_TILE = RowTile(16, 256, 8)
# A decode writes each token to another page, a byte at a time, so it needs more programs.
DECODE_WRITE_CACHE_TILE, MOST_DECODE_TOKENS = RowTile(1, 256, 1), 256
PAGE_KEYS_ELEMS = 1024


def row_tile(tile: RowTile, rows: int, columns: int, interpreted: bool) -> RowTile:
    """`tile`, reshaped for rows that are shorter than its own."""
    total, longest = tile.rows * tile.elems, tile.elems
    if interpreted:
        # Two programs, or two iterations, still meet a tile's edge.
        total = power_of_two(ceil_div(rows * columns, 2), total, _MOST_INTERPRETED_ELEMS)
        longest = power_of_two(ceil_div(columns, 2), longest, total)
    elems = power_of_two(columns, 2, longest)
    return tile._replace(rows=total // elems, elems=elems)


LEAST_SPLIT_COLUMNS, MOST_ROW_PARTS = 16384, 64


def row_parts(request: Request, programs: int, tile: RowTile) -> int:
    """Among how many programs log_softmax shares a row, when rows alone cannot fill the GPU."""
    columns = request.sizes["V"]
    if request.path is not None:
        return 2 if request.path == "split" else 1
    if columns < LEAST_SPLIT_COLUMNS:
        return 1
    wanted = min(2 * SM_COUNT // programs, ceil_div(columns, tile.elems))
    return power_of_two(wanted, 1, MOST_ROW_PARTS)


class LinearTile(NamedTuple):
    tokens: int
    features: int
    steps: int = 1
    """How many products of each partial sum an iteration takes. A GPU must have 1."""


LINEAR_TILE, FEW_TOKENS_LINEAR_TILE = LinearTile(8, 16), LinearTile(1, 4)
LINEAR_UNROLL = 4
_INTERPRETED_RESULTS, _MOST_INTERPRETED_ITERATIONS = 4096, 40


def linear_tile(m: int, n: int, iterations: int, interpreted: bool) -> LinearTile:
    if not interpreted:
        return LINEAR_TILE if m >= LINEAR_TILE.tokens else FEW_TOKENS_LINEAR_TILE
    features = power_of_two(n, 1, 128)
    tokens = power_of_two(m, 1, _INTERPRETED_RESULTS // features)
    is_long = iterations > _MOST_INTERPRETED_ITERATIONS
    steps = _INTERPRETED_RESULTS // (tokens * features) if is_long else 1
    return LinearTile(tokens, features, min(steps, power_of_two(iterations // 2)))


class AttentionTile(NamedTuple):
    rows: int
    warps: int
    stages: int
    resident: int
    """How many such programs an SM holds."""
    registers: int | None = None
    """The most that a thread may take, where one more would cost an SM a program."""
    row_tiles: int = 0
    """A bound on the number of tiles of rows, for one head of the keys."""
    decodes: bool = False
    """Whether programs split the keys, and a second kernel adds their terms (flash-decoding)."""
    parts: int = 1
    """Among how many programs a decode shares the keys of a tile of rows."""


# With heads of 128, two of these take all of a Hopper SM's shared memory, to the byte.
PREFILL_TILE = AttentionTile(64, 4, 2, 2)
# Pages that do not hold whole tiles of keys need a little more, so only one program fits.
SMALL_PAGE_PREFILL_TILE = AttentionTile(128, 8, 2, 1)
DECODE_TILE = AttentionTile(16, 4, 2, 3, registers=168)
# For larger heads, whose sums would not fit the registers of the tiles above.
LARGE_HEAD_PREFILL_TILE = AttentionTile(32, 8, 2, 1)
LARGE_HEAD_DECODE_TILE = AttentionTile(16, 8, 2, 1)
MOST_SMALL_HEAD_ELEMS = 128
# One warp's worth, so that the scan needs no barrier.
SCANNED_SEQUENCES = 32
ADDED_TILE = (1, 32, 32)
# A decode pays for a second launch, and its workspace has terms for each row and tile of keys.
LEAST_DECODE_TILES, MOST_DECODE_ROWS, MOST_DECODE_BYTES = 4, 2048, 512 << 20


def _attention_shape(request: Request, rows: int, interpreted: bool) -> AttentionTile:
    """`rows` are those of all sequences, for one head of the keys."""
    large = request.sizes["D"] > MOST_SMALL_HEAD_ELEMS
    if rows <= DECODE_TILE.rows * request.sizes["B"]:
        return LARGE_HEAD_DECODE_TILE if large else DECODE_TILE
    if interpreted:
        return PREFILL_TILE._replace(rows=power_of_two(rows // 2, PREFILL_TILE.rows, 512))
    if large:
        return LARGE_HEAD_PREFILL_TILE
    return SMALL_PAGE_PREFILL_TILE if request.sizes["S"] % _TILE_KEYS else PREFILL_TILE


def attention_tile(request: Request, key_tiles: int, interpreted: bool) -> AttentionTile:
    """`key_tiles` is the most that a row can see."""
    queries, batch, heads, kv_heads, d = (request.sizes[name] for name in "TBHGD")
    group, rows = heads // kv_heads, queries * heads
    tile = _attention_shape(request, queries * group, interpreted)
    # Each sequence can leave a tile part empty, and so can the queries after the last.
    row_tiles = min(
        ceil_div(queries * group, tile.rows) + batch, queries * ceil_div(group, tile.rows)
    )
    parts = min(SM_COUNT * tile.resident // (row_tiles * kv_heads), key_tiles)
    decodes = (
        parts > 1
        and key_tiles >= LEAST_DECODE_TILES
        and rows <= MOST_DECODE_ROWS
        and rows * key_tiles * (d + 3) * 4 <= MOST_DECODE_BYTES
    )
    if not (request.path == "decode" if request.path else decodes):
        return tile._replace(row_tiles=row_tiles)
    return tile._replace(
        row_tiles=row_tiles, decodes=True, parts=2 if interpreted else max(parts, 1)
    )


def added_tile(rows: int, d: int, interpreted: bool) -> tuple[int, int, int]:
    """The rows and columns of a program that adds a decode's terms, and the tiles per iteration."""
    if interpreted:
        return power_of_two(rows // 2, 1, 512), power_of_two(d), 4
    return ADDED_TILE
