"""Sorts the pairs of a grouped matmul by expert, on the device. A pair is an entry of `experts`.

A program takes one expert, and the last takes every index that is out of range. It reads all the
pairs twice, to count and then to place its own, so it needs no atomics and no other program.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from samebits.backend import Array, Extent, Request, Workspace
from samebits_triton import tuning
from samebits_triton.kernels import overlap
from samebits_triton.launch import Launch


class Routes(NamedTuple):
    """If the pairs are not sorted, each is a group of its own."""

    experts: Array = None
    order: Array = None
    """The pairs, sorted."""
    groups: Array = None
    """For each tile of pairs: its expert, its start in `order`, and that expert's end there."""


@triton.jit
def _experts(routes: Routes, pair: tl.tensor, pairs: tl.tensor, count: tl.tensor) -> tl.tensor:
    """`count` for an index out of range, and more than that past the last pair."""
    expert = tl.load(routes.experts + pair, pair < pairs, 0)
    return tl.where(
        pair < pairs, tl.where((expert < 0) | (expert > count), count, expert), count + 1
    )


@triton.jit(do_not_specialize=["expert_count"])
def sort_pairs(
    routes: Routes,
    pairs: tl.tensor,
    expert_count: tl.tensor,
    TOKENS: tl.constexpr,
    PAIRS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    overlap.wait_for_earlier(OVERLAP)
    own, lane = tl.program_id(0), tl.arange(0, PAIRS)
    lower, equal = tl.zeros((PAIRS,), tl.int32), tl.zeros((PAIRS,), tl.int32)
    for first in tl.range(0, pairs, PAIRS, num_stages=3):
        expert = _experts(routes, first + lane, pairs, expert_count)
        lower += (expert < own).to(tl.int32)
        equal += (expert == own).to(tl.int32)
    start = tl.sum(lower)
    end = start + tl.sum(equal)

    # The order within an expert changes no result. So each lane's pairs lie together, and one
    # scan serves all iterations.
    place = start + tl.cumsum(equal) - equal
    for first in tl.range(0, pairs, PAIRS, num_stages=3):
        is_own = _experts(routes, first + lane, pairs, expert_count) == own
        tl.store(routes.order + place, first + lane, is_own)
        place += is_own.to(tl.int32)

    # With one spare group for each expert, its first does not depend on how the others round up.
    count = end // TOKENS - start // TOKENS + 1
    for first in range(0, count, PAIRS):
        index = first + lane
        group = routes.groups + 3 * (index.to(tl.int64) + start // TOKENS + own)
        tl.store(group, own, index < count)
        tl.store(group + 1, start + index * TOKENS, index < count)
        tl.store(group + 2, end, index < count)


def sort(request: Request, work: Workspace, launch: Launch, tokens: int) -> Routes:
    """Into groups of at most `tokens` pairs."""
    pairs, count = request.sizes["M"] * request.sizes["T"], request.sizes["E"]
    extents = {
        "order": Extent((pairs,), "int32"),
        "groups": Extent((pairs // tokens + count + 1, 3), "int32"),
    }
    routes = Routes(request.buffers["experts"], **work.take(extents))
    step, warps = tuning.sort_tile(pairs)
    launch(sort_pairs, count + 1, routes, pairs, count, TOKENS=tokens, PAIRS=step, num_warps=warps)
    return routes
