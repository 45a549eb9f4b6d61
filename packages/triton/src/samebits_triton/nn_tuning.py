"""Launch geometry of a model's operations. Nothing here can change a bit of a result.

Unlike that of `tuning`, it is chosen from the compiled code and has not been timed.
"""

from typing import NamedTuple

from samebits.backend import Request
from samebits.formats.layout import ceil_div

# Two for each processor of an H200.
FILLING_PROGRAMS = 264
_MOST_INTERPRETED_ELEMS = 1 << 18


def power_of_two(size: int, least: int = 1, most: int = 1 << 30) -> int:
    """The first that holds `size`, within the bounds."""
    return min(max(1 << max(size - 1, 0).bit_length(), least), most)


class RowTile(NamedTuple):
    rows: int
    elems: int
    warps: int


POINTWISE_TILE = RowTile(4, 512, 4)
LOG_SOFTMAX_TILE = RowTile(1, 4096, 8)
SAMPLE_TILE = RowTile(1, 4096, 16)
# The bits of a filter's cut that one pass finds.
SAMPLE_DIGIT_BITS = 2
# A row of these two is a head.
ROTARY_TILE = RowTile(8, 256, 4)
WRITE_CACHE_TILE = RowTile(16, 256, 8)
PAGE_KEYS_ELEMS = 1024


def row_tile(tile: RowTile, rows: int, columns: int, interpreted: bool) -> RowTile:
    """`tile`, reshaped for rows that are shorter than its own."""
    total, longest = tile.rows * tile.elems, tile.elems
    if interpreted:
        # Two programs, or two turns of a loop, still meet a tile's edge.
        total = power_of_two(ceil_div(rows * columns, 2), total, _MOST_INTERPRETED_ELEMS)
        longest = power_of_two(ceil_div(columns, 2), longest, total)
    elems = power_of_two(columns, 2, longest)
    return tile._replace(rows=total // elems, elems=elems)


LEAST_SPLIT_COLUMNS, MOST_ROW_PARTS = 16384, 64


def row_parts(request: Request, programs: int, tile: RowTile) -> int:
    """Among how many programs log_softmax shares a row, when rows alone cannot fill the chip."""
    columns = request.sizes["V"]
    if request.path is not None:
        return 2 if request.path == "split" else 1
    if columns < LEAST_SPLIT_COLUMNS:
        return 1
    wanted = min(FILLING_PROGRAMS // programs, ceil_div(columns, tile.elems))
    return power_of_two(wanted, 1, MOST_ROW_PARTS)


class LinearTile(NamedTuple):
    tokens: int
    features: int
    steps: int = 1
    """How many products of each partial sum a turn of the loop takes. A GPU must have 1."""


LINEAR_TILE, FEW_TOKENS_LINEAR_TILE = LinearTile(8, 16), LinearTile(1, 4)
LINEAR_UNROLL = 4
_INTERPRETED_RESULTS, _MOST_INTERPRETED_TURNS = 4096, 40


def linear_tile(m: int, n: int, turns: int, interpreted: bool) -> LinearTile:
    if not interpreted:
        return LINEAR_TILE if m >= LINEAR_TILE.tokens else FEW_TOKENS_LINEAR_TILE
    features = power_of_two(n, 1, 128)
    tokens = power_of_two(m, 1, _INTERPRETED_RESULTS // features)
    steps = _INTERPRETED_RESULTS // (tokens * features) if turns > _MOST_INTERPRETED_TURNS else 1
    return LinearTile(tokens, features, min(steps, power_of_two(turns // 2)))


class AttentionTile(NamedTuple):
    rows: int
    warps: int
    stages: int
    row_tiles: int = 0
    """A bound on how many there are, for one head of the keys."""
    decodes: bool = False
    parts: int = 1
    """Among how many programs a decode shares the keys of a tile of rows."""


PROMPT_TILE, STEP_TILE = AttentionTile(64, 4, 2), AttentionTile(16, 4, 2)
# For heads of more than 128, whose sums would not fit the registers of PROMPT_TILE.
WIDE_PROMPT_TILE = AttentionTile(32, 8, 2)
SCANNED_SEQUENCES = 128
ADD_TILES_UNROLL = 8
# A decode pays for a second launch, and its workspace has a term for each row and tile of keys.
LEAST_DECODE_TILES, MOST_DECODE_ROWS, MOST_DECODE_BYTES = 4, 2048, 512 << 20


def attention_tile(request: Request, key_tiles: int, interpreted: bool) -> AttentionTile:
    """`key_tiles` is the most that a row can see."""
    queries, batch, heads, kv_heads, d = (request.sizes[name] for name in "TBHGD")
    group = heads // kv_heads
    tile = PROMPT_TILE if d <= 128 else WIDE_PROMPT_TILE
    if queries * group <= STEP_TILE.rows * batch:
        tile = STEP_TILE
    elif interpreted:
        tile = tile._replace(rows=power_of_two(queries * group // 2, tile.rows, 512))
    if not request.attributes["consecutive"]:  # A stage for the page numbers.
        tile = tile._replace(stages=tile.stages + 1)
    # Each sequence can leave a tile part empty, and so can the queries after the last.
    row_tiles = min(
        ceil_div(queries * group, tile.rows) + batch, queries * ceil_div(group, tile.rows)
    )
    programs, rows = row_tiles * kv_heads, queries * heads
    decodes = (
        programs < FILLING_PROGRAMS
        and key_tiles >= LEAST_DECODE_TILES
        and rows <= MOST_DECODE_ROWS
        and rows * key_tiles * (d + 3) * 4 <= MOST_DECODE_BYTES
    )
    if not (request.path == "decode" if request.path else decodes):
        return tile._replace(row_tiles=row_tiles)
    parts = 2 if interpreted else max(2 * FILLING_PROGRAMS // programs, 1)
    return tile._replace(row_tiles=row_tiles, decodes=True, parts=min(parts, key_tiles))


def added_rows(rows: int, interpreted: bool) -> int:
    """For each program that adds a decode's terms."""
    return power_of_two(rows // 2, 1, 512) if interpreted else 1
