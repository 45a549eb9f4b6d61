"""A program's walk over tiles of keys. A prefill adds their terms, and a decode stores them."""

from typing import NamedTuple

import triton
import triton.language as tl

from samebits import spec
from samebits.backend import Array
from samebits_triton.kernels import attention_terms, floats, paged_cache
from samebits_triton.kernels.attention_terms import RUN, TILE_KEYS
from samebits_triton.kernels.elementary import INFINITY

NO_PAGE = tl.constexpr(spec.load().operations["paged_attention"].operands["page_table"].fill)
IN_NO_SEQUENCE = tl.constexpr(-1)


class Terms(NamedTuple):
    """A decode's workspace. A row has room for `capacity` tiles, from the first that it sees."""

    counts: Array = None
    """For each row: its tiles, 0 if its result is NaN whatever they hold, or IN_NO_SEQUENCE."""
    scalars: Array = None
    """For each row and tile: m, l and top."""
    pv: Array = None


class Rows(NamedTuple):
    qh: tl.tensor
    ql: tl.tensor
    dq: tl.tensor
    lowest: tl.tensor
    highest: tl.tensor
    """The positions of the first and the last key that each row sees."""
    first_term: tl.tensor
    term_count: tl.tensor
    """Each row's part of a decode's workspace."""


class Keys(NamedTuple):
    """One head of one sequence."""

    cache: tl.tensor
    table: tl.tensor
    """Its row of the page table or, with consecutive pages, the number of the first."""
    width: tl.tensor
    pages: tl.tensor
    heads: tl.tensor
    head: tl.tensor


@triton.jit
def _find(keys: Keys, tile: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """attention.pages: each key's page * G + head, its slot, and whether the cache has that page.

    Where a page holds whole tiles, the first and the last are scalars.
    """
    first, key = tile * TILE_KEYS, tl.arange(0, TILE_KEYS)
    if S % TILE_KEYS.value == 0:
        entry, slot = first // S, key + tile % (S // TILE_KEYS.value) * TILE_KEYS
    else:
        entry, slot = (key + first) // S, (key + first) % S
    if keys.table.dtype.is_ptr():
        page = tl.load(keys.table + entry, entry < keys.width, NO_PAGE)
    else:
        page = keys.table + entry  # A sum that wraps is negative, and so is no page either.
    return page.to(tl.int64) * keys.heads + keys.head, slot, (page >= 0) & (page < keys.pages)


@triton.jit
def walk(
    sums: tl.tuple,
    terms: Terms,
    rows: Rows,
    keys: Keys,
    first_tile: tl.tensor,
    end_tile: tl.tensor,
    MASKED: tl.constexpr,
    D: tl.constexpr,
    S: tl.constexpr,
    STAGES: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tuple:
    """Gives M, L and O after these tiles. Unless MASKED, every row sees all of their keys."""
    largest, weight, total = sums
    column = tl.arange(0, total.shape[1])
    in_head = column < D
    for tile in tl.range(first_tile, end_tile, num_stages=STAGES):
        page_head, slot, is_page = _find(keys, tile, S)
        there = tl.broadcast_to(is_page, (TILE_KEYS,))
        at_values = paged_cache.entries(keys.cache, page_head, slot, D, S)[2]
        # Apart from the rest, the starts of the runs are constants that need no registers.
        run, slot = slot & -RUN, (slot & RUN - 1) + attention_terms.key_shifts(total.shape[0])
        at_high, at_low, _, at_dk, at_dv = paged_cache.entries(keys.cache, page_head, slot, D, S)
        in_keys, in_values = in_head[:, None] & there[None, :], there[:, None] & in_head[None, :]
        kh = tl.load(at_high[None, :] + column[:, None] + (run * D)[None, :], in_keys, 0)
        kl = tl.load(at_low[None, :] + column[:, None] + (run * D)[None, :], in_keys, 0)
        s = attention_terms.dots(rows.qh, rows.ql, kh, kl).to(tl.float32)
        s = s * tl.load(at_dk + run, there, 0.0)[None, :] * rows.dq[:, None]

        dv = tl.load(at_dv + run, there, 0.0)
        if S % TILE_KEYS.value != 0:
            dv = floats.nan_unless(there, dv)
        lowest = rows.lowest - tile * TILE_KEYS if MASKED else None
        highest = rows.highest - tile * TILE_KEYS if MASKED else None
        m, p_sum, top, weights = attention_terms.softmax(s, dv, lowest, highest, PTX)
        if S % TILE_KEYS.value == 0:
            top = floats.nan_unless(is_page | (m == -INFINITY), top)

        # Loaded only now, so that without a pipeline they take the shared memory of the keys.
        at_values = at_values[:, None] + (column & RUN - 1)[None, :] * S
        values = tl.load(at_values + (column & -RUN)[None, :] * S, in_values, 0)
        pv = attention_terms.weigh(weights, values, PTX)
        if terms.pv is None:
            largest, weight, total = attention_terms.add(
                largest, weight, total, m, p_sum, top, pv, PTX
            )
        else:
            index = tile - rows.lowest // TILE_KEYS
            seen, at = (index >= 0) & (index < rows.term_count), rows.first_term + index
            tl.store(terms.scalars + 3 * at, m, seen)
            tl.store(terms.scalars + 3 * at + 1, p_sum, seen)
            tl.store(terms.scalars + 3 * at + 2, top, seen)
            at_pv = terms.pv + at[:, None] * D + column
            tl.store(at_pv, pv - floats.ROUNDER, seen[:, None] & in_head[None, :])
    return largest, weight, total
