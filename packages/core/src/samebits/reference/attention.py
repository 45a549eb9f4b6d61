"""paged_attention, write_cache and page_keys."""

from typing import NamedTuple

import numpy as np

from samebits import spec
from samebits.arrays import HostArray
from samebits.backend import Buffers, Request, scalars
from samebits.backend.collected import plans
from samebits.reference import floats

# So that the scores of a long prompt need little memory at a time.
_QUERIES_AT_ONCE = 256


class Entries(NamedTuple):
    """The arrays of a cache, indexed by page, slot and head, or of some keys, by key and head."""

    high: HostArray
    low: HostArray
    values: HostArray
    dk: HostArray
    dv: HostArray


def entries(cache: HostArray) -> Entries:
    """Views of write_cache.layout."""
    (pages, heads, size, width), d = cache.shape, (cache.shape[3] - 8) // 3
    flat = cache.reshape(pages, heads, size * width)
    high, low, values = (flat[..., i * size * d :][..., : size * d].view(np.int8) for i in range(3))
    steps = flat[..., 3 * size * d :].view(np.float32)
    return Entries(
        high.reshape(pages, heads, size, d).transpose(0, 2, 1, 3),
        low.reshape(pages, heads, size, d).transpose(0, 2, 1, 3),
        values.reshape(pages, heads, d, size).transpose(0, 3, 1, 2),
        steps[..., :size].transpose(0, 2, 1),
        steps[..., size:].transpose(0, 2, 1),
    )


def _quantized(x: HostArray, fraction: int) -> tuple[HostArray, HostArray, HostArray]:
    """write_cache.codes: each head's codes, its step, and whether it counts as finite."""
    constants, values = spec.load().constants("paged_attention"), floats.read(x)
    amax = np.abs(values).max(axis=-1)
    finite = amax < np.float32(constants.amax_ceiling)
    step = floats.floored(
        np.where(finite, amax, floats.ZERO) / np.float32(constants.limit), constants.factor_floor
    )
    codes = np.rint(values * (np.float32(constants.limit * fraction) / amax)[..., None])
    return np.where(step[..., None] > 0, codes, floats.ZERO).astype(np.int32), step, finite


def _bytes(codes: HostArray) -> tuple[HostArray, HostArray]:
    high = (codes + 128) >> 8
    return high, codes - 256 * high


@plans("write_cache")
def write_cache(cache: HostArray, k: HostArray, v: HostArray, slots: HostArray) -> None:
    inside = (slots >= 0) & (slots < cache.shape[0] * cache.shape[2])
    keys, dk, k_finite = _quantized(k[inside], 256)
    values, dv, v_finite = _quantized(v[inside], 1)
    finite = k_finite & v_finite
    dv = floats.write(np.where(finite, dv, floats.NAN), "float32")
    new = *_bytes(keys * finite[..., None]), values * finite[..., None], dk * finite, dv
    for into, each in zip(entries(cache), new, strict=True):
        into[np.divmod(slots[inside], cache.shape[2])] = each


def _counts(lengths: HostArray) -> HostArray:
    most = spec.load().constants("paged_attention").max_keys
    return np.where((lengths >= 0) & (lengths <= most), lengths, 0)


@plans("page_keys")
def page_keys(request: Request, inputs: Buffers) -> dict[str, HostArray]:
    given, tile = request.attributes, spec.load().constants("paged_attention").tile_keys
    either = inputs.get("q_lengths", inputs.get("k_lengths"))
    q_counts = _counts(np.array([given["queries"]]) if either is None else either)
    k_counts = _counts(
        np.array([given["keys"]]) if either is None else inputs.get("k_lengths", either)
    )
    before, size = k_counts.cumsum() - k_counts, given["page_size"]
    k_counts = np.where(before + k_counts <= given["keys"], k_counts, 0)
    offsets = (
        inputs.get("starts", np.zeros_like(k_counts)).astype(np.int64) + given["start"]
    ) % tile
    first_pages = before // size + 2 * np.arange(len(before)) - offsets // size
    slots = np.full(given["keys"], -1)
    for first, count, slot in zip(before, k_counts, first_pages * size + offsets, strict=True):
        slots[first : first + count] = slot + np.arange(count)
    found = slots, first_pages, q_counts, k_counts, offsets
    return dict(zip(spec.load().operations["page_keys"].results, found, strict=True))


@plans("paged_attention")
def paged_attention(
    q: HostArray,
    cache: HostArray,
    page_table: HostArray,
    q_lengths: HostArray,
    k_lengths: HostArray,
    starts: HostArray | None,
    scale: float | None,
    window: int | None,
    consecutive: bool,
) -> HostArray:
    out, first, seen = np.zeros(q.shape, np.float32), 0, scalars.window_keys(window)
    starts = np.zeros_like(k_lengths) if starts is None else starts
    numbers = (_counts(each).tolist() for each in (q_lengths, k_lengths, starts))
    for pages, queries, keys, start in zip(page_table, *numbers, strict=True):
        end = min(first + queries, len(q))
        for row in range(first, end, _QUERIES_AT_ONCE):
            rows = np.arange(row, min(row + _QUERIES_AT_ONCE, end))
            last = start + keys - queries + rows - first
            spans = np.maximum(last - seen + 1, start), last
            out[rows] = _attend(q[rows], spans, entries(cache), pages, consecutive, scale)
        first += queries
    return floats.write(out, q.dtype.name)


def _keys_at(cache: Entries, pages: HostArray, consecutive: bool, positions: HostArray) -> Entries:
    """attention.pages."""
    index, slot = np.divmod(positions, cache.dk.shape[1])
    page = pages[0] + index if consecutive else np.append(pages, -1)[np.minimum(index, len(pages))]
    there = (page >= 0) & (page < len(cache.dk))
    found = Entries(*(np.zeros((len(positions), *each.shape[2:]), np.float32) for each in cache))
    for into, each in zip(found, cache, strict=True):
        into[there] = each[page[there], slot[there]]
    found.dv[~there] = floats.NAN
    return found


def _attend(
    q: HostArray,
    spans: tuple[HostArray, HostArray],
    cache: Entries,
    pages: HostArray,
    consecutive: bool,
    scale: float | None,
) -> HostArray:
    """`spans` are the first and the last position that each query sees."""
    constants, (count, heads, d) = spec.load().constants("paged_attention"), q.shape
    groups, size = cache.dk.shape[2], constants.tile_keys

    def by_group(each: HostArray) -> HostArray:
        """[group, query, head of the group, any rest]"""
        return each.reshape(count, groups, heads // groups, -1).transpose(1, 0, 2, 3)

    codes, dq, finite = _quantized(q, 256)
    dq = floats.floored(dq * np.float32(scalars.score_factor(scale, d)), constants.factor_floor)
    high, low = (by_group(each.astype(np.float32)) for each in _bytes(codes))
    dq, lowest, highest = by_group(dq), spans[0][:, None, None], spans[1][:, None, None]
    total, weight = np.zeros(high.shape, np.float32), np.zeros(dq.shape, np.float32)
    largest = np.full(dq.shape, -np.inf, np.float32)

    def decay(power: HostArray) -> HostArray:
        kept = power >= constants.least_decay
        return np.ldexp(kept.astype(np.float32), np.where(kept, power, 0).astype(np.int32))

    for first in range(int(lowest.min()) // size * size, int(highest.max()) + 1, size):
        positions = np.arange(first, first + size)
        visible = (positions >= lowest) & (positions <= highest)
        m, p_sum, top, pv = _tile(
            high, low, dq, _keys_at(cache, pages, consecutive, positions), visible
        )
        new, seen = np.maximum(largest, m), visible.any(axis=-1, keepdims=True)
        a, b = decay(largest - new), decay(m - new)
        factor = floats.floored(
            top * np.float32(256 / constants.weight_unit) * b, constants.term_floor
        )
        total = np.where(seen, total * a + pv * factor, total)
        weight, largest = np.where(seen, weight * a + p_sum * b, weight), new
    y = floats.floored(total, constants.term_floor) * (np.float32(constants.sum_unit) / weight)
    return np.where(by_group(finite), y, floats.NAN).transpose(1, 0, 2, 3).reshape(q.shape)


def _tile(
    high: HostArray, low: HostArray, dq: HostArray, keys: Entries, visible: HostArray
) -> tuple[HostArray, HostArray, HostArray, HostArray]:
    """attention.score and attention.tile: m, l, top and pv. `top` is NaN if a visible dv is."""
    constants = spec.load().constants("paged_attention")

    def product(a: HostArray, b: HostArray) -> HostArray:
        """A matmul of integers that BLAS adds exactly in their dtype, in whatever order."""
        flat = a.reshape(len(a), -1, a.shape[-1]) @ b.astype(a.dtype)
        return flat.reshape(*a.shape[:-1], -1).astype(np.int32)

    kh, kl = (each.transpose(1, 2, 0) for each in (keys.high, keys.low))
    dk, dv = (each.T[:, None, None] for each in (keys.dk, keys.dv))
    dots = product(high, kh) + ((product(high, kl) + product(low, kh)) >> 8)
    s = np.where(visible, (dots.astype(np.float32) * dk) * dq, np.float32(-np.inf))
    m = np.ceil(s.max(axis=-1, keepdims=True))
    polynomial = constants.polynomial_0, constants.polynomial_1, constants.polynomial_2, 1.0
    p = floats.exp2(np.fmax(s - m, np.float32(constants.least_power)), polynomial)
    p_sum = (np.rint(p * np.float32(constants.sum_unit)) * visible).sum(axis=-1, keepdims=True)
    u = np.where(visible, p * dv, floats.ZERO)
    most = u.max(axis=-1, keepdims=True)
    top = np.where(most > 0, (most.view(np.int32) & 0x7F800000).view(np.float32), most)
    weights = np.where(most > 0, np.rint(u / top * np.float32(constants.weight_unit)), floats.ZERO)
    pv = (product(weights.astype(np.float64), keys.values.transpose(1, 0, 2)) + 128) >> 8
    return m, p_sum, top, pv.astype(np.float32)
