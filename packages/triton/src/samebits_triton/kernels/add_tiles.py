"""Adds a decode's terms in order (attention.order).

A program takes ELEMS columns of ROWS rows, and TILES tiles at a time. M is a running maximum, so
their factors are found all at once, and only one step for each tile has to wait for the one before.
"""

import triton
import triton.language as tl

from samebits_triton.kernels import attention_terms, floats, overlap
from samebits_triton.kernels.attention_tiles import IN_NO_SEQUENCE, Terms
from samebits_triton.kernels.elementary import INFINITY


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit
def _column(values: tl.tensor, INDEX: tl.constexpr) -> tl.tensor:
    return tl.gather(values, tl.full((values.shape[0], 1), INDEX, tl.int32), 1)


@triton.jit(do_not_specialize=["rows", "capacity"])
def add_tiles(
    terms: Terms,
    out_ptr: tl.tensor,
    rows: tl.tensor,
    capacity: tl.tensor,
    D: tl.constexpr,
    ROWS: tl.constexpr,
    ELEMS: tl.constexpr,
    TILES: tl.constexpr,
    PTX: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    overlap.wait_for_earlier(OVERLAP)
    program, runs = tl.program_id(0), tl.cdiv(D, ELEMS)
    row = (program // runs).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = program % runs * ELEMS + tl.arange(0, ELEMS)
    count, in_head = tl.load(terms.counts + row, row < rows, 0), (column < D)[None, :]
    at_scalars = terms.scalars + row * capacity * 3
    at_pv = terms.pv + (row * capacity * D)[:, None] + column[None, :]

    largest, weight, total = attention_terms.no_tiles(ROWS, ELEMS)
    largest, weight = largest[:, None], weight[:, None]
    for first in range(0, tl.max(count), TILES):
        # A tensor for each tile, so that a thread holds all of its column.
        pv: tl.tuple = ()
        for i in tl.static_range(TILES):
            pv += (tl.load(at_pv + i * D, (i < count - first)[:, None] & in_head, 0.0),)
        at_pv += TILES * D
        tile = tl.arange(0, TILES)[None, :]
        seen, at = first + tile < count[:, None], at_scalars[:, None] + 3 * (first + tile)
        m, earlier = tl.load(at, seen, -INFINITY), tl.load(at - 3, seen & (tile > 0), -INFINITY)
        p_sum, top = tl.load(at + 1, seen, 0.0), tl.load(at + 2, seen, 0.0)
        before = tl.maximum(tl.associative_scan(earlier, 1, _larger), largest)
        after = tl.maximum(before, m)
        a, b, factor = attention_terms.factors(before, after, m, top)
        a, p_sum = tl.where(seen, a, 1.0), p_sum * b
        for i in tl.static_range(TILES):
            decay = _column(a, i)
            weight = attention_terms.accumulate(weight, decay, _column(p_sum, i), PTX)
            total = attention_terms.accumulate(total, decay, pv[i] * _column(factor, i), PTX)
        largest = _column(after, TILES - 1)
    y = attention_terms.result(tl.ravel(weight), total, count != IN_NO_SEQUENCE)
    y = floats.downcast(y, out_ptr.dtype.element_ty, PTX)
    tl.store(out_ptr + row[:, None] * D + column[None, :], y, (row < rows)[:, None] & in_head)
