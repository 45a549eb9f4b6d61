"""paged_attention. The heads of a group share their keys, so a row is (query, head of the group).

A program of `attend` takes ROWS rows of one sequence, for one head of the keys. In a prefill it
adds their tiles of keys as it goes. In a decode several programs share those tiles and store their
terms, and `add_tiles` then adds them in order. The bits are the same.
"""

import triton
import triton.language as tl

from samebits import spec
from samebits.arrays import dtypes
from samebits.backend import Extent, Request, Workspace, scalars
from samebits.backend.collected import plans
from samebits.formats.layout import ceil_div
from samebits_triton import nn_tuning, strides
from samebits_triton.kernels import (
    attention_terms,
    elementary,
    floats,
    overlap,
    paged_cache,
    sequences,
)
from samebits_triton.kernels.add_tiles import add_tiles
from samebits_triton.kernels.attention_terms import TILE_KEYS
from samebits_triton.kernels.attention_tiles import IN_NO_SEQUENCE, NO_PAGE, Keys, Rows, Terms, walk
from samebits_triton.launch import Launch

FILL = tl.constexpr(spec.load().operations["paged_attention"].operands["q"].fill)


@triton.jit
def _seen(
    query: tl.tensor, first: tl.tensor, start: tl.tensor, window: tl.tensor, in_sequence: tl.tensor
) -> tl.tuple:
    """attention.visible: a query's lowest and highest key. Query 0 is at position `first`."""
    highest = tl.where(in_sequence, first + query, -1)
    return tl.maximum(highest - window + 1, start), highest


@triton.jit(
    do_not_specialize=[
        *("queries", "batch", "kv_heads", "pages", "width", "window", "factor_bits"),
        *("parts", "capacity"),
    ]
)
def attend(
    q_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    table_ptr: tl.tensor,
    q_lengths_ptr: tl.tensor,
    k_lengths_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    out_ptr: tl.tensor,
    terms: Terms,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    queries: tl.tensor,
    batch: tl.tensor,
    kv_heads: tl.tensor,
    pages: tl.tensor,
    width: tl.tensor,
    window: tl.tensor,
    factor_bits: tl.tensor,
    parts: tl.tensor,
    capacity: tl.tensor,
    GROUP: tl.constexpr,
    D: tl.constexpr,
    S: tl.constexpr,
    CONSECUTIVE: tl.constexpr,
    ROWS: tl.constexpr,
    ELEMS: tl.constexpr,
    STAGES: tl.constexpr,
    PTX: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    # A decode fills the GPU, and an early add_tiles would pile up on the few SMs with room.
    overlap.wait_for_earlier(OVERLAP, terms.pv is None)
    # A sequence's last queries see the most keys, so they go first.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    kv_head, part = program % kv_heads, program // kv_heads % parts
    sequence, first_query, first_row = sequences.find_tile(
        program // kv_heads // parts, q_lengths_ptr, batch, queries, GROUP, ROWS
    )
    in_sequence = sequence < batch
    q_count = sequences.count(q_lengths_ptr, sequence, batch)
    rows = tl.minimum(tl.where(in_sequence, q_count, queries), queries - first_query) * GROUP
    if first_row >= rows:  # The grid is a bound, since the host has no lengths.
        return

    # Rows past the end repeat the last one and are not stored.
    row, column = first_row + tl.arange(0, ROWS), tl.arange(0, ELEMS)
    is_row, row, in_head = row < rows, tl.minimum(row, rows - 1), column < D
    query = (first_query + row // GROUP).to(tl.int64)
    head = (kv_head * GROUP + row % GROUP).to(tl.int64)
    out_row = query * kv_heads * GROUP + head
    q = (q_ptr + query * token_stride + head * head_stride)[:, None] + column[None, :]
    q = floats.upcast(tl.load(q, in_head[None, :], FILL))
    codes, dq, finite = paged_cache.quantize(q, 256, PTX)
    dq = elementary.floored(dq * floats.from_bits(factor_bits), paged_cache.FACTOR_FLOOR)
    qh, ql = paged_cache.split_bytes(codes + paged_cache.SPLIT_ROUNDER)

    # attention.visible. Both ends of what a row sees rise with the row.
    start = 0 if starts_ptr is None else sequences.count(starts_ptr, sequence, batch)
    position = start + sequences.count(k_lengths_ptr, sequence, batch) - q_count
    lowest, highest = _seen(row // GROUP, position, start, window, in_sequence)
    any_from, all_to = _seen(first_row // GROUP, position, start, window, in_sequence)
    last_row = tl.minimum(first_row + ROWS, rows) - 1
    all_from, any_to = _seen(last_row // GROUP, position, start, window, in_sequence)
    first_tile = any_from // TILE_KEYS
    end_tile = tl.cdiv(tl.maximum(any_to + 1, 0), TILE_KEYS)

    # A row with more tiles than the table or the cache can hold sees a key that is not there.
    count = highest // TILE_KEYS + 1 - lowest // TILE_KEYS
    count = tl.where(is_row & finite & (highest >= lowest) & (count <= capacity), count, 0)
    if terms.pv is not None:
        stored_count = tl.where(in_sequence, count, IN_NO_SEQUENCE)
        tl.store(terms.counts + out_row, stored_count, is_row & (part == 0))
        tiles = tl.maximum(end_tile - first_tile, 0)
        end_tile = first_tile + (part + 1) * tiles // parts
        first_tile += part * tiles // parts

    table = table_ptr + tl.cast(sequence, tl.int64) * width
    if CONSECUTIVE:
        table = tl.load(table, in_sequence, NO_PAGE)
    keys = Keys(cache_ptr, table, width, pages, kv_heads, kv_head)
    own = Rows(qh, ql, dq, lowest, highest, out_row * capacity, count)
    sums = attention_terms.no_tiles(ROWS, ELEMS)
    # Only the large NVIDIA GPUs have the shared memory for a second tile of keys.
    PIPELINE: tl.constexpr = STAGES if PTX == 90 or PTX == 100 else 1
    # Masks slow a loop even where it skips them, so the tiles that need none have their own.
    # If masked tiles come first, as with a window, all are masked: a third loop slows the others.
    plain_to = tl.maximum(tl.minimum((all_to + 1) // TILE_KEYS, end_tile), first_tile)
    plain_to = tl.where(all_from <= first_tile * TILE_KEYS, plain_to, first_tile)
    sums = walk(sums, terms, own, keys, first_tile, plain_to, False, D, S, PIPELINE, PTX)
    sums = walk(sums, terms, own, keys, plain_to, end_tile, True, D, S, PIPELINE, PTX)

    if terms.pv is None:
        y = attention_terms.result(floats.nan_unless(finite, sums[1]), sums[2], in_sequence)
        y = floats.downcast(y, out_ptr.dtype.element_ty, PTX)
        tl.store(out_ptr + out_row[:, None] * D + column, y, is_row[:, None] & in_head[None, :])


def _most_key_tiles(request: Request) -> int:
    """The most tiles that one row can see, unless it also sees a key that is not there."""
    pages = request.sizes["P" if request.attributes["consecutive"] else "W"]
    keys = min(pages * request.sizes["S"], scalars.window_keys(request.attributes["window"]))
    return ceil_div(max(keys - 1, 0), TILE_KEYS.value) + 1


@plans("paged_attention", paths=("prefill", "decode"))
def plan(request: Request, work: Workspace, launch: Launch) -> None:
    buffers, given = request.buffers, request.attributes
    queries, heads, kv_heads, d = (request.sizes[name] for name in "THGD")
    rows, capacity, elems = queries * heads, _most_key_tiles(request), triton.next_power_of_2(d)
    tile, terms = nn_tuning.attention_tile(request, capacity, launch.interpreted), Terms()
    if tile.decodes:
        extents = {
            "counts": Extent((rows,), "int32"),
            "scalars": Extent((rows, capacity, 3), "float32"),
            "pv": Extent((rows, capacity, d), "float32"),
        }
        terms = Terms(**work.take(extents))
    launch(
        attend,
        tile.row_tiles * tile.parts * kv_heads,
        *(buffers[name] for name in ("q", "cache", "page_table", "q_lengths", "k_lengths")),
        *(buffers.get("starts"), buffers["out"], terms, *strides.of_rows(buffers["q"], 2)),
        *(queries, request.sizes["B"], kv_heads),
        *(request.sizes["P"], request.sizes["W"], scalars.window_keys(given["window"])),
        *(dtypes.f32_bits(scalars.score_factor(given["scale"], d)), tile.parts, capacity),
        GROUP=heads // kv_heads,
        D=d,
        S=request.sizes["S"],
        CONSECUTIVE=given["consecutive"],
        ROWS=tile.rows,
        ELEMS=elems,
        STAGES=tile.stages,
        num_warps=tile.warps,
        maxnreg=tile.registers,
    )
    if tile.decodes:
        added, elems, tiles = nn_tuning.added_tile(rows, d, launch.interpreted)
        launch(
            add_tiles,
            ceil_div(rows, added) * ceil_div(d, elems),
            *(terms, buffers["out"], rows, capacity),
            D=d,
            ROWS=added,
            ELEMS=elems,
            TILES=tiles,
            num_warps=1,
        )
