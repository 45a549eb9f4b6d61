"""The searches of the K-quants and I-quants (quantize.search), on a row per sub-block.

Every product and sum here is a step of the spec, in the spec's order.
"""

import triton
import triton.language as tl

from samebits import spec
from samebits_triton.kernels import floats

_ARITHMETIC = spec.load().arithmetic
FLOOR = tl.constexpr(_ARITHMETIC.search_floor)
PRODUCT_FLOOR = tl.constexpr(_ARITHMETIC.search_product_floor)
CEILING = tl.constexpr(_ARITHMETIC.search_ceiling)
TENTH = tl.constexpr(spec.TENTH)


@triton.jit
def floored(value: tl.tensor, BELOW: tl.constexpr) -> tl.tensor:
    return tl.where(tl.abs(value) < BELOW, 0.0, value)


@triton.jit
def _f(value: tl.tensor) -> tl.tensor:
    """The F() of quantize.search_floors."""
    return tl.where(tl.abs(value) < PRODUCT_FLOOR, 0.0, value)


@triton.jit
def rounded(value: tl.tensor, LOWEST: tl.constexpr, HIGHEST: tl.constexpr) -> tl.tensor:
    """The round() of quantize.search, as a float."""
    clamped = tl.minimum(tl.maximum(value, 1.0 * LOWEST), 1.0 * HIGHEST)
    return (clamped + floats.ROUNDER) - floats.ROUNDER


@triton.jit
def peak_of(values: tl.tensor) -> tl.tensor:
    """Each row's first value of the largest magnitude."""
    if values.shape[1] == 1:
        return tl.reshape(values, (values.shape[0],))
    else:
        # Neighbours meet in pairs, where a reduction could swap them.
        first, second = tl.split(tl.reshape(values, (values.shape[0], values.shape[1] // 2, 2)))
        return peak_of(tl.where(tl.abs(second) > tl.abs(first), second, first))


@triton.jit
def add_in_order(total: tl.tensor, values: tl.tensor) -> tl.tensor:
    """`tl.sum` adds in a tree. Halving the rows down to single columns only renames registers."""
    ROWS: tl.constexpr = values.shape[0]
    if values.shape[1] == 1:
        return total + tl.reshape(values, (ROWS,))
    else:
        halves = tl.reshape(values, (ROWS, 2, values.shape[1] // 2))
        first, second = tl.split(tl.permute(halves, (0, 2, 1)))
        return add_in_order(add_in_order(total, first), second)


@triton.jit
def _sum(values: tl.tensor, SCANS_IN_ORDER: tl.constexpr) -> tl.tensor:
    """The interpreter's running sum is in order too, and takes it a hundredth of the steps."""
    if SCANS_IN_ORDER:
        last = tl.full((values.shape[0], 1), values.shape[1] - 1, tl.int32)
        return tl.reshape(tl.gather(tl.cumsum(values, 1), last, 1), (values.shape[0],))
    else:
        return add_in_order(tl.zeros((values.shape[0],), tl.float32), values)


@triton.jit
def levels(x: tl.tensor, inverse: tl.tensor, origin: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    scaled = inverse[:, None] * (x - origin[:, None])
    return rounded(scaled, -FORMAT.offset, FORMAT.largest_code - FORMAT.offset)


@triton.jit
def nearest_entry(values: tl.tensor, FORMAT: tl.constexpr) -> tl.tuple:
    """The code and the level of the table's nearest entry. A tie goes up."""
    code = tl.zeros_like(values)
    level = code + FORMAT.levels[0]
    for i in tl.static_range(1, len(FORMAT.levels)):
        above = values >= (FORMAT.levels[i - 1] + FORMAT.levels[i]) / 2
        code, level = tl.where(above, 1.0 * i, code), tl.where(above, FORMAT.levels[i], level)
    return code, level


@triton.jit
def _inverse(peak: tl.tensor, turn: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """The inverse scale of a trial."""
    turns = tl.zeros(peak.shape, tl.int32) + turn
    if FORMAT.family == "table_search":
        first = floats.divide(1.0, floats.divide(-peak, FORMAT.levels[0]))
        step = (turns - (FORMAT.table_steps + 1)).to(tl.float32)
        return tl.where(turns == 0, first, floats.divide(step + FORMAT.levels[0], peak))
    else:
        BELOW: tl.constexpr = FORMAT.trials_below
        tenth = tl.where(turns == 0, 0, turns - BELOW - (turns <= BELOW).to(tl.int32))
        return floats.divide((tenth.to(tl.float32) * TENTH + FORMAT.offset) * -1.0, peak)


@triton.jit
def _trial(
    x: tl.tensor, inverse: tl.tensor, FORMAT: tl.constexpr, SCANS_IN_ORDER: tl.constexpr
) -> tl.tuple:
    """A trial's levels, A and B. The families multiply A's factors in different orders."""
    w = x * x
    if FORMAT.family == "table_search":
        _, q = nearest_entry(inverse[:, None] * x, FORMAT)
        terms = w * q * x
    else:
        q = levels(x, inverse, tl.zeros_like(inverse), FORMAT)
        terms = w * x * q
    return q, _sum(terms, SCANS_IN_ORDER), _sum(w * q * q, SCANS_IN_ORDER)


@triton.jit
def best_trial(
    x: tl.tensor, peak: tl.tensor, FORMAT: tl.constexpr, SCANS_IN_ORDER: tl.constexpr
) -> tl.tuple:
    """The best scale and inverse of peak_search or table_search. Both are 0 if the peak is 0."""
    TENTHS: tl.constexpr = FORMAT.trials_below + FORMAT.trials_above
    OTHERS: tl.constexpr = 2 * FORMAT.table_steps + 1 if FORMAT.family == "table_search" else TENTHS
    zero = tl.zeros_like(peak)
    scale, best_inverse, best = zero, zero, zero
    for turn in range(1 + OTHERS):
        inverse = _inverse(peak, turn, FORMAT)
        _q, a, b = _trial(x, inverse, FORMAT, SCANS_IN_ORDER)
        is_first = tl.zeros(peak.shape, tl.int32) + turn == 0
        better = (is_first | (_f(a * a) > _f(best * b))) & (peak != 0.0)
        scale = tl.where(better, floats.divide(a, b), scale)
        best_inverse = tl.where(better, inverse, best_inverse)
        best = tl.where(better, scale * a, best)
    return scale, best_inverse


@triton.jit
def code_search(
    x: tl.tensor, peak: tl.tensor, FORMAT: tl.constexpr, SCANS_IN_ORDER: tl.constexpr
) -> tl.tuple:
    """The scale and the levels, after each element has had its turns to move."""
    TOP: tl.constexpr = FORMAT.largest_code - FORMAT.offset
    column = tl.arange(0, x.shape[1])[None, :]
    found, a, b = _trial(x, _inverse(peak, 0, FORMAT), FORMAT, SCANS_IN_ORDER)
    for turn in range(FORMAT.search_rounds * x.shape[1]):
        chosen = column == tl.cast(turn, tl.int32) % x.shape[1]
        # All terms but one are 0, so the order of these sums does not matter.
        own, q = tl.sum(tl.where(chosen, x, 0.0), 1), tl.sum(tl.where(chosen, found, 0.0), 1)
        w = own * own
        rest_a, rest_b = a - w * own * q, b - w * q * q
        new = rounded(floats.divide(own * rest_b, rest_a), -FORMAT.offset, TOP)
        new_a, new_b = rest_a + w * own * new, rest_b + w * new * new
        better = (rest_a > 0.0) & (new != q) & (new_b > 0.0)
        better &= _f(_f(new_a * new_a) * b) > _f(_f(a * a) * new_b)
        found = tl.where(chosen & better[:, None], new[:, None], found)
        a, b = tl.where(better, new_a, a), tl.where(better, new_b, b)
    return tl.where(b > 0.0, floats.divide(a, b), 0.0), found


@triton.jit
def _error(
    x: tl.tensor, w: tl.tensor, fit: tl.tuple, FORMAT: tl.constexpr, SCANS_IN_ORDER: tl.constexpr
) -> tl.tensor:
    q, scale, low = fit
    e = floored(scale[:, None] * q + low[:, None] - x, FLOOR)
    return _sum(w * (tl.abs(e) if FORMAT.absolute_error else e * e), SCANS_IN_ORDER)


@triton.jit
def range_search(x: tl.tensor, FORMAT: tl.constexpr, SCANS_IN_ORDER: tl.constexpr) -> tl.tuple:
    """The best trial's scale and low, and its codes."""
    TOP: tl.constexpr = FORMAT.largest_code
    w = tl.abs(x)
    if not FORMAT.absolute_error:
        w += tl.sqrt_rn(floats.divide(_sum(x * x, SCANS_IN_ORDER), x.shape[1]))[:, None]
    sum_w, sum_x = _sum(w, SCANS_IN_ORDER), _sum(w * x, SCANS_IN_ORDER)
    low, high = tl.minimum(tl.min(x, 1), 0.0), tl.max(x, 1)
    has_range = high - low >= FLOOR
    best_inverse, origin = tl.where(has_range, floats.divide(TOP, high - low), 0.0), low
    scale = tl.where(has_range, floats.divide(1.0, best_inverse), 0.0)
    best = _error(
        x, w, (levels(x, best_inverse, origin, FORMAT), scale, low), FORMAT, SCANS_IN_ORDER
    )
    for turn in range(FORMAT.trials_below + FORMAT.trials_above + 1):
        numerator = (tl.cast(turn, tl.float32) * TENTH + FORMAT.first_trial) + TOP
        inverse = floats.divide(numerator, high - low)
        q = levels(x, inverse, low, FORMAT)
        wq = w * q
        sum_q, sum_qq = _sum(wq, SCANS_IN_ORDER), _sum(wq * q, SCANS_IN_ORDER)
        sum_qx = _sum(wq * x, SCANS_IN_ORDER)
        determinant = sum_w * sum_qq - sum_q * sum_q
        new_scale = _f(floats.divide(_f(_f(sum_w * sum_qx) - _f(sum_x * sum_q)), determinant))
        new_low = _f(floats.divide(_f(_f(sum_qq * sum_x) - _f(sum_q * sum_qx)), determinant))
        new_scale = tl.where(new_low > 0.0, _f(floats.divide(sum_qx, sum_qq)), new_scale)
        new_low = tl.minimum(new_low, 0.0)
        error = _error(x, w, (q, new_scale, new_low), FORMAT, SCANS_IN_ORDER)
        better = (tl.abs(high - low) >= FLOOR) & (determinant > 0.0) & (error < best)
        best_inverse, origin = (
            tl.where(better, inverse, best_inverse),
            tl.where(better, low, origin),
        )
        scale, low = tl.where(better, new_scale, scale), tl.where(better, new_low, low)
        best = tl.where(better, error, best)
    return scale, low, levels(x, best_inverse, origin, FORMAT)
