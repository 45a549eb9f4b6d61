"""sample, without sorting. A program takes ROWS rows, and passes over them several times.

The tokens that a filter keeps are those whose logit is above a cut, and the first so many that tie
with it. The cut is found a few bits at a time, by a pass that measures what each candidate keeps.
"""

import triton
import triton.language as tl

from samebits import spec
from samebits.arrays import dtypes, striding
from samebits.backend import Request, Workspace
from samebits.backend.collected import plans
from samebits.backend.scalars import Sampling
from samebits.formats.layout import ceil_div
from samebits_triton import nn_tuning
from samebits_triton.kernels import elementary, floats, overlap
from samebits_triton.launch import Launch

_CONSTANTS = spec.load().constants("sample")
LEAST_POWER = tl.constexpr(float(_CONSTANTS.least_power))
UNIT = tl.constexpr(float(_CONSTANTS.unit))
SHARE_BITS = tl.constexpr(_CONSTANTS.share_bits)
WHOLE_SHARE = tl.constexpr(1 << _CONSTANTS.share_bits)
PHILOX_ROUNDS = tl.constexpr(_CONSTANTS.philox_rounds)
PHILOX_FACTORS = tl.constexpr((_CONSTANTS.philox_factor_0, _CONSTANTS.philox_factor_1))
PHILOX_STEPS = tl.constexpr((_CONSTANTS.philox_step_0, _CONSTANTS.philox_step_1))
FILL = tl.constexpr(spec.load().operations["sample"].operands["logits"].fill)
WORD = tl.constexpr(0xFFFFFFFF)
NO_TOKEN = tl.constexpr(-1)
UNROLL = tl.constexpr(nn_tuning.SAMPLE_UNROLL)
DIGIT_BITS = tl.constexpr(nn_tuning.SAMPLE_DIGIT_BITS)
DIGITS = tl.constexpr(1 << nn_tuning.SAMPLE_DIGIT_BITS)
# The low bits that are 0 in every f32 that came from such a dtype.
_ZERO_BITS = {"float32": 0, "float16": 13, "bfloat16": 16}


@triton.jit
def _keys(rows: tl.tensor, token: tl.tensor, v: tl.tensor) -> tl.tensor:
    """Integers that order as sample.order ranks the logits, with every NaN above +inf.

    The fill has no weight, and ranks after every token.
    """
    bits = floats.bits_of(floats.upcast(tl.load(rows + token, token < v, FILL)))
    magnitude = tl.where(bits & floats.EXPONENT == 0, 0, bits & floats.MAGNITUDE)
    return tl.where((bits < 0) & (magnitude <= floats.EXPONENT), -magnitude, magnitude)


@triton.jit
def _logit(key: tl.tensor) -> tl.tensor:
    magnitude = floats.from_bits(tl.abs(key))
    return tl.where(key < 0, -magnitude, magnitude)


@triton.jit
def _weights(key: tl.tensor, top: tl.tensor, factor: tl.tensor) -> tl.tensor:
    """sample.weights."""
    z = (_logit(key) - _logit(top)) * factor
    return elementary.integer_exp2(tl.maximum(z, LEAST_POWER), UNIT)


@triton.jit
def _first_in_rank(rows: tl.tensor, v: tl.tensor, ELEMS: tl.constexpr) -> tl.tuple:
    """The key and the id of the token that ranks first."""
    lane = tl.arange(0, ELEMS)[None, None, :]
    best = _keys(rows, lane, v)
    best_first = tl.zeros_like(best)
    for first in tl.range(ELEMS, v, ELEMS, loop_unroll_factor=UNROLL):
        key = _keys(rows, first + lane, v)
        best, best_first = tl.maximum(key, best), tl.where(key > best, first, best_first)
    top = tl.max(best, 2, keep_dims=True)
    return top, tl.min(tl.where(best == top, best_first + lane, v), 2, keep_dims=True)


@triton.jit
def _measure(
    rows: tl.tensor,
    v: tl.tensor,
    least: tl.tensor,
    top: tl.tensor,
    factor: tl.tensor,
    ELEMS: tl.constexpr,
) -> tl.tensor:
    """The weight of the tokens whose key is at least `least` or, without a factor, their number."""
    sums = tl.zeros((least.shape[0], least.shape[1], ELEMS), tl.int32)
    if factor is not None:
        sums = sums.to(tl.int64)
    for first in tl.range(0, v, ELEMS, num_stages=3):
        key = _keys(rows, first + tl.arange(0, ELEMS)[None, None, :], v)
        sums += tl.where(key >= least, 1 if factor is None else _weights(key, top, factor), 0)
    return tl.sum(sums, 2, keep_dims=True).to(tl.int64)


@triton.jit
def _find_cut(
    rows: tl.tensor,
    v: tl.tensor,
    needed: tl.tensor,
    top: tl.tensor,
    factor: tl.tensor,
    ELEMS: tl.constexpr,
    ZERO_BITS: tl.constexpr,
) -> tl.tuple:
    """The largest key from which the tokens measure `needed`, and the measure of those above it."""
    cut, above = tl.full(top.shape, -(2**31), tl.int32), tl.zeros(top.shape, tl.int64)
    digit = tl.arange(0, DIGITS)[None, :, None]
    for done in range(0, 32 - ZERO_BITS, DIGIT_BITS):
        candidate = cut + (digit << (32 - done - DIGIT_BITS.value))
        measure = _measure(rows, v, candidate, top, factor, ELEMS)
        cut = tl.max(tl.where(measure >= needed, candidate, cut), 1, keep_dims=True)
        # The lowest candidate that ever fails is the key after the cut, and measures the most.
        above = tl.max(tl.where(measure >= needed, above, measure), 1, keep_dims=True)
    return cut, above


@triton.jit
def _philox(seed: tl.tensor, position: tl.tensor) -> tl.tensor:
    """The u of sample.draw. Each word is the low half of a uint64."""
    seed, a = seed.to(tl.uint64, bitcast=True), position.to(tl.uint32, bitcast=True).to(tl.uint64)
    low_key, high_key = seed & WORD, seed >> 32
    b, c, d = tl.zeros_like(a), tl.zeros_like(a), tl.zeros_like(a)
    for _ in range(PHILOX_ROUNDS):
        first, second = a * PHILOX_FACTORS[0], c * PHILOX_FACTORS[1]
        a, c = (second >> 32) ^ b ^ low_key, (first >> 32) ^ d ^ high_key
        b, d = second & WORD, first & WORD
        low_key, high_key = (low_key + PHILOX_STEPS[0]) & WORD, (high_key + PHILOX_STEPS[1]) & WORD
    return b << 32 | a


@triton.jit(do_not_specialize=["m", "factor_bits", "top_k", "share"])
def sample(
    logits_ptr: tl.tensor,
    seeds_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    out_ptr: tl.tensor,
    m: tl.tensor,
    v: tl.tensor,
    factor_bits: tl.tensor,
    top_k: tl.tensor,
    share: tl.tensor,
    GREEDY: tl.constexpr,
    ROWS: tl.constexpr,
    ELEMS: tl.constexpr,
    ZERO_BITS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The axes are the rows, a search's candidates, and the tokens."""
    overlap.wait_for_earlier(OVERLAP)
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None, None]
    # The last row stands in for those past it, so that only the store needs their mask.
    read_row = tl.minimum(row, m - 1)
    rows, factor = logits_ptr + read_row * v, floats.from_bits(factor_bits)
    top, chosen = _first_in_rank(rows, v, ELEMS)

    if not GREEDY:
        # sample.filters. Leaving out -inf, or any token that has no weight, changes no draw.
        cut, ties = tl.full(top.shape, -floats.EXPONENT, tl.int32), tl.zeros(top.shape, tl.int64)
        if top_k < v:
            cut, above = _find_cut(rows, v, top_k, top, None, ELEMS, ZERO_BITS)
            ties = top_k - above
        tie_weight = _weights(cut, top, factor)
        total = _measure(rows, v, cut + 1, top, factor, ELEMS) + ties * tie_weight
        if share < WHOLE_SHARE:
            # In two parts, since the whole product has 75 bits.
            low = total & (WHOLE_SHARE - 1)
            needed = tl.maximum((total >> SHARE_BITS) * share + (low * share >> SHARE_BITS), 1)
            cut, above = _find_cut(rows, v, needed, top, factor, ELEMS, ZERO_BITS)
            tie_weight = tl.maximum(_weights(cut, top, factor), 1)  # It is 0 only in a bad row.
            ties = tl.cdiv(needed - above, tie_weight)
            total = above + ties * tie_weight

        # sample.draw. The result is the number of tokens at which the running sum is at most r.
        u = _philox(tl.load(seeds_ptr + read_row), tl.load(positions_ptr + read_row))
        r = tl.umulhi(u, total.to(tl.uint64)).to(tl.int64)
        chosen = tl.zeros_like(chosen)
        for first in tl.range(0, v, ELEMS, num_stages=3):
            key = _keys(rows, first + tl.arange(0, ELEMS)[None, None, :], v)
            is_tie = (key == cut).to(tl.int32)
            kept = (key > cut) | ((key == cut) & (tl.cumsum(is_tie, 2) <= ties))
            weights = tl.where(kept, _weights(key, top, factor), 0)
            chosen += tl.sum((tl.cumsum(weights, 2) <= r).to(tl.int32), 2, keep_dims=True)
            r -= tl.sum(weights, 2, keep_dims=True)
            ties -= tl.sum(is_tie, 2, keep_dims=True)
    tl.store(out_ptr + row, tl.where(tl.abs(top) < floats.EXPONENT, chosen, NO_TOKEN), row < m)


@plans("sample")
def plan(request: Request, work: Workspace, launch: Launch) -> None:
    logits = request.buffers["logits"]
    m, v = striding.as_matrix(logits.shape)
    how = Sampling.of(v, **request.attributes)
    tile = nn_tuning.row_tile(nn_tuning.SAMPLE_TILE, m, v, launch.interpreted)
    launch(
        sample,
        ceil_div(m, tile.rows),
        *(request.buffers[name] for name in ("logits", "seeds", "positions", "out")),
        *(m, v, dtypes.f32_bits(how.factor), how.top_k, how.share),
        GREEDY=how.is_greedy,
        ROWS=tile.rows,
        ELEMS=tile.elems,
        ZERO_BITS=_ZERO_BITS[logits.dtype],
        num_warps=tile.warps,
    )
