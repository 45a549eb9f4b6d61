"""paged_attention. The heads of a group share their keys, so a row is (query, head of the group).

A program of `attend` takes ROWS rows of one sequence, for one head of the keys. In a prefill it
adds their tiles of keys as it goes. In a decode several programs share those tiles and store their
terms, and `add_tiles` then adds them in order. The bits are the same.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from samebits import spec
from samebits.arrays import dtypes
from samebits.backend import Array, Extent, Request, Workspace, scalars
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
from samebits_triton.kernels.attention_terms import TILE_KEYS
from samebits_triton.kernels.elementary import INFINITY
from samebits_triton.launch import Launch

_OPERANDS = spec.load().operations["paged_attention"].operands
FILL, NO_PAGE = tl.constexpr(_OPERANDS["q"].fill), tl.constexpr(_OPERANDS["page_table"].fill)
IN_NO_SEQUENCE = tl.constexpr(-1)
UNROLL = tl.constexpr(nn_tuning.ADD_TILES_UNROLL)


class Terms(NamedTuple):
    """A decode's workspace. A row has room for `capacity` tiles, from the first that it sees."""

    counts: Array = None
    """For each row: its tiles, 0 if its result is NaN whatever they hold, or IN_NO_SEQUENCE."""
    scalars: Array = None
    """For each row and tile: m, l and top."""
    pv: Array = None


@triton.jit(
    do_not_specialize=[
        *("queries", "batch", "kv_heads", "group", "pages", "width", "window", "factor_bits"),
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
    group: tl.tensor,
    pages: tl.tensor,
    width: tl.tensor,
    window: tl.tensor,
    factor_bits: tl.tensor,
    parts: tl.tensor,
    capacity: tl.tensor,
    D: tl.constexpr,
    S: tl.constexpr,
    CONSECUTIVE: tl.constexpr,
    ROWS: tl.constexpr,
    ELEMS: tl.constexpr,
    STAGES: tl.constexpr,
    PTX: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    overlap.wait_for_earlier(OVERLAP)
    # A sequence's last queries see the most keys, so they go first.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    kv_head, part = program % kv_heads, program // kv_heads % parts
    sequence, first_query, first_row = sequences.find_tile(
        program // kv_heads // parts, q_lengths_ptr, batch, queries, group, ROWS
    )
    in_sequence = sequence < batch
    q_count = sequences.count(q_lengths_ptr, sequence, batch)
    rows = tl.minimum(tl.where(in_sequence, q_count, queries), queries - first_query) * group
    if first_row >= rows:  # The grid is a bound, since the host has no lengths.
        return

    # Rows past the end repeat the last one and are not stored.
    row, column = first_row + tl.arange(0, ROWS), tl.arange(0, ELEMS)
    is_row, row, in_head = row < rows, tl.minimum(row, rows - 1), column < D
    query = (first_query + row // group).to(tl.int64)
    head = (kv_head * group + row % group).to(tl.int64)
    out_row = query * kv_heads * group + head
    q = (q_ptr + query * token_stride + head * head_stride)[:, None] + column[None, :]
    codes, dq, finite = paged_cache.quantize(floats.upcast(tl.load(q, in_head[None, :], FILL)), 256)
    dq = elementary.floored(dq * floats.from_bits(factor_bits), paged_cache.FACTOR_FLOOR)
    qh, ql = paged_cache.split_bytes(codes)

    # attention.visible. Both ends of what a row sees rise with the row.
    start = 0 if starts_ptr is None else sequences.count(starts_ptr, sequence, batch)
    position = start + sequences.count(k_lengths_ptr, sequence, batch) - q_count
    highest = tl.where(in_sequence, position + row // group, -1)
    lowest = tl.maximum(highest - window + 1, start)
    first_tile = tl.min(lowest) // TILE_KEYS
    end_tile = tl.cdiv(tl.maximum(tl.max(highest) + 1, 0), TILE_KEYS)
    all_from, all_to = tl.max(lowest), tl.min(highest)

    if terms.pv is None:
        largest, weight, total = attention_terms.no_tiles(ROWS, ELEMS)
    else:
        row_first_tile = lowest // TILE_KEYS
        count = highest // TILE_KEYS + 1 - row_first_tile
        # A row with more tiles than the table or the cache can hold sees a key that is not there.
        count = tl.where(finite & (highest >= lowest) & (count <= capacity), count, 0)
        stored_count = tl.where(in_sequence, count, IN_NO_SEQUENCE)
        tl.store(terms.counts + out_row, stored_count, is_row & (part == 0))
        share = tl.cdiv(tl.maximum(end_tile - first_tile, 0), parts)
        first_tile += part * share
        end_tile = tl.minimum(end_tile, first_tile + share)

    table_row = table_ptr + tl.cast(sequence, tl.int64) * width
    if CONSECUTIVE:
        first_page = tl.load(table_row, in_sequence, NO_PAGE)
    # Only the large NVIDIA chips have the shared memory for a second tile of keys.
    PIPELINE: tl.constexpr = STAGES if PTX == 90 or PTX == 100 else 1
    for tile in tl.range(first_tile, end_tile, num_stages=PIPELINE):
        first, key = tile * TILE_KEYS, tl.arange(0, TILE_KEYS)
        # attention.pages. Where a page holds whole tiles, one number serves all keys.
        if S % TILE_KEYS.value == 0:
            entry, slot = first // S, tile % (S // TILE_KEYS.value) * TILE_KEYS + key
        else:
            entry, slot = (first + key) // S, (first + key) % S
        if CONSECUTIVE:
            page = first_page + entry  # A sum that wraps is negative, and so is no page either.
        else:
            page = tl.load(table_row + entry, entry < width, NO_PAGE)
        there = tl.broadcast_to((page >= 0) & (page < pages), (TILE_KEYS,))
        at_high, at_low, at_values, at_dk, at_dv = paged_cache.entries(
            cache_ptr, page.to(tl.int64) * kv_heads + kv_head, slot, D, S
        )
        in_keys, in_values = in_head[:, None] & there[None, :], there[:, None] & in_head[None, :]
        kh = tl.load(at_high[None, :] + column[:, None], in_keys, 0)
        kl = tl.load(at_low[None, :] + column[:, None], in_keys, 0)
        dk, dv = tl.load(at_dk, there, 0.0), floats.nan_unless(there, tl.load(at_dv, there, 0.0))
        s = attention_terms.scores(qh, ql, dq, kh, kl, dk)

        # Loaded only now, so that without a pipeline they take the shared memory of the keys.
        values = tl.load(at_values[:, None] + column[None, :] * S, in_values, 0)
        is_edge = (first < all_from) | (first + TILE_KEYS - 1 > all_to)
        m, p_sum, top, pv = attention_terms.of_tile(s, values, dv, first, lowest, highest, is_edge)
        if terms.pv is None:
            largest, weight, total = attention_terms.add(largest, weight, total, m, p_sum, top, pv)
        else:
            index = tile - row_first_tile
            seen, at = is_row & (index >= 0) & (index < count), out_row * capacity + index
            tl.store(terms.scalars + 3 * at, m, seen)
            tl.store(terms.scalars + 3 * at + 1, p_sum, seen)
            tl.store(terms.scalars + 3 * at + 2, top, seen)
            tl.store(terms.pv + at[:, None] * D + column, pv, seen[:, None] & in_head[None, :])

    if terms.pv is None:
        y = attention_terms.result(floats.nan_unless(finite, weight), total, in_sequence)
        y = floats.downcast(y, out_ptr.dtype.element_ty, PTX)
        tl.store(out_ptr + out_row[:, None] * D + column, y, is_row[:, None] & in_head[None, :])


@triton.jit(do_not_specialize=["rows", "capacity"])
def add_tiles(
    terms: Terms,
    out_ptr: tl.tensor,
    rows: tl.tensor,
    capacity: tl.tensor,
    D: tl.constexpr,
    ROWS: tl.constexpr,
    ELEMS: tl.constexpr,
    PTX: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    overlap.wait_for_earlier(OVERLAP)
    row, column = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, ELEMS)
    count, in_head = tl.load(terms.counts + row, row < rows, 0), (column < D)[None, :]
    at_scalars = terms.scalars + row * capacity * 3
    at_pv = terms.pv + (row * capacity * D)[:, None] + column[None, :]

    largest, weight, total = attention_terms.no_tiles(ROWS, ELEMS)
    # Unrolled, so that the loads of several tiles are under way at once.
    for tile in tl.range(tl.max(count), loop_unroll_factor=UNROLL):
        seen, at = tile < count, at_scalars + 3 * tile
        m = tl.load(at, seen, -INFINITY)
        p_sum, top = tl.load(at + 1, seen, 0.0), tl.load(at + 2, seen, 0.0)
        pv = tl.load(at_pv + tile * D, seen[:, None] & in_head, 0.0)
        largest, weight, total = attention_terms.add(largest, weight, total, m, p_sum, top, pv)
    y = attention_terms.result(weight, total, (count != IN_NO_SEQUENCE)[:, None])
    y = floats.downcast(y, out_ptr.dtype.element_ty, PTX)
    tl.store(out_ptr + row[:, None] * D + column[None, :], y, (row < rows)[:, None] & in_head)


def _most_key_tiles(request: Request) -> int:
    """That one row can see, unless it also sees a key that is not there."""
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
        *(queries, request.sizes["B"], kv_heads, heads // kv_heads),
        *(request.sizes["P"], request.sizes["W"], scalars.window_keys(given["window"])),
        *(dtypes.f32_bits(scalars.score_factor(given["scale"], d)), tile.parts, capacity),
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
        added = nn_tuning.added_rows(rows, launch.interpreted)
        launch(
            add_tiles,
            ceil_div(rows, added),
            *(terms, buffers["out"], rows, capacity),
            D=d,
            ROWS=added,
            ELEMS=elems,
            num_warps=1,
        )
