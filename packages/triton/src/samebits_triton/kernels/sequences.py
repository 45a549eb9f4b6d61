"""Sequences that lie end to end, whose lengths are on the device, and page_keys."""

import triton
import triton.language as tl

from samebits import spec
from samebits.backend import Request, Workspace
from samebits.backend.collected import plans
from samebits_triton import nn_tuning
from samebits_triton.kernels import overlap
from samebits_triton.launch import Launch

_CONSTANTS = spec.load().constants("paged_attention")
MAX_KEYS, TILE_KEYS = tl.constexpr(_CONSTANTS.max_keys), tl.constexpr(_CONSTANTS.tile_keys)
FILL = tl.constexpr(spec.load().common_fill("page_keys"))
SCANNED = tl.constexpr(nn_tuning.SCANNED_SEQUENCES)


@triton.jit
def count(lengths_ptr: tl.tensor, sequence: tl.tensor, sequences: tl.tensor) -> tl.tensor:
    """A length or a start as attention.sequences reads it, and 0 past the last sequence."""
    length = tl.load(lengths_ptr + sequence, sequence < sequences, FILL)
    return tl.where((length >= 0) & (length <= MAX_KEYS), length, 0)


@triton.jit
def find_tile(
    tile: tl.tensor,
    q_lengths_ptr: tl.tensor,
    sequences: tl.tensor,
    queries: tl.tensor,
    group: tl.tensor,
    ROWS: tl.constexpr,
) -> tl.tuple:
    """A query has `group` rows, and each sequence starts a new tile of ROWS of them.

    Gives the tile's sequence, that sequence's first query, and the tile's first row within it.
    The queries that no sequence has are one more sequence, after the last.
    """
    sequence, first_query, first_tile, queries_before, tiles_before = 0, 0, 0, 0, 0
    for first in range(0, sequences, SCANNED):
        index = first + tl.arange(0, SCANNED)
        counts = count(q_lengths_ptr, index, sequences)
        ends = queries_before + tl.cumsum(counts, 0)
        in_q = tl.minimum(ends, queries) - tl.minimum(ends - counts, queries)
        tiles = tl.cdiv(in_q * group, ROWS)
        earlier = (tiles_before + tl.cumsum(tiles, 0) <= tile) & (index < sequences)
        sequence += tl.sum(earlier.to(tl.int32))
        first_query += tl.sum(tl.where(earlier, in_q, 0))
        first_tile += tl.sum(tl.where(earlier, tiles, 0))
        queries_before += tl.sum(counts)
        tiles_before += tl.sum(tiles)
    return sequence, first_query, (tile - first_tile) * ROWS


@triton.jit(do_not_specialize=["sequences", "queries", "keys", "start"])
def page_keys(
    q_lengths_ptr: tl.tensor,
    k_lengths_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    first_pages_ptr: tl.tensor,
    q_counts_ptr: tl.tensor,
    k_counts_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    sequences: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    start: tl.tensor,
    S: tl.constexpr,
    ELEMS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A program takes a sequence, and one more takes the keys that no sequence has."""
    overlap.wait_for_earlier(OVERLAP)
    own, lane = tl.program_id(0), tl.arange(0, ELEMS)
    if k_lengths_ptr is None:
        q_count = tl.where(queries <= MAX_KEYS, queries, 0)
        k_count = tl.where(keys <= MAX_KEYS, keys, 0)
        before = own * k_count
    else:
        q_count = count(q_lengths_ptr, own, sequences)
        k_count = count(k_lengths_ptr, own, sequences)
        before = 0
        for first in range(0, own, ELEMS):
            before += tl.sum(count(k_lengths_ptr, first + lane, own))
    is_sequence = own < sequences
    if starts_ptr is not None:
        start += tl.load(starts_ptr + own, is_sequence, FILL)
    offset = start & (TILE_KEYS - 1)
    first_page = before // S + 2 * own - offset // S
    fits = is_sequence & (before + k_count <= keys)

    tl.store(first_pages_ptr + own, first_page, is_sequence)
    tl.store(q_counts_ptr + own, q_count, is_sequence)
    tl.store(k_counts_ptr + own, tl.where(fits, k_count, 0), is_sequence)
    tl.store(offsets_ptr + own, offset, is_sequence)
    own_keys = tl.where(is_sequence, tl.minimum(k_count, keys - before), keys - before)
    for first in range(0, own_keys, ELEMS):
        slot = tl.where(fits, first_page * S + offset + first + lane, -1)
        tl.store(slots_ptr + before + first + lane, slot, first + lane < own_keys)


@plans("page_keys")
def plan(request: Request, work: Workspace, launch: Launch) -> None:
    buffers, given = request.buffers, request.attributes
    either = buffers.get("q_lengths", buffers.get("k_lengths"))
    launch(
        page_keys,
        given["sequences"] + 1,
        *(either, buffers.get("k_lengths", either), buffers.get("starts")),
        *(buffers[name] for name in ("slots", "first_pages", "q_counts", "k_counts", "offsets")),
        *(given[name] for name in ("sequences", "queries", "keys", "start")),
        S=given["page_size"],
        ELEMS=nn_tuning.PAGE_KEYS_ELEMS,
    )
