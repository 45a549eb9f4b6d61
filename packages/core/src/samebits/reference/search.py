"""The searches of ggml's K-quants and I-quants (quantize.search).

Arrays have a sub-block's elements along their last axis, and a block's sub-blocks before that.
"""

from collections.abc import Callable, Iterable

import numpy as np

from samebits import spec
from samebits.arrays import HostArray
from samebits.formats.encoding import Encoding
from samebits.reference import floats
from samebits.reference.floats import ONE, ZERO

_TENTH = np.float32(spec.TENTH)
# A search makes hundreds of passes over its input, so it takes what the CPU's cache holds.
_CHUNK_ELEMS = 1 << 16


def encode(encoding: Encoding, encoder: spec.Searching, blocks: HostArray) -> dict[str, HostArray]:
    """The fields of `blocks`, with the scale and the minimum not yet rounded."""
    size, sub_size = blocks.shape[-1], encoding.sub_block_elems or 1
    x = floats.floored(blocks, encoding.element_floor).reshape(-1, size // sub_size, sub_size)
    search = _SEARCHES[encoder.family]
    chunks = np.array_split(x, x.size // _CHUNK_ELEMS + 1)
    # With the elements outermost in memory, a sum in order is a sum of whole planes.
    found = [search(encoding, encoder, np.asfortranarray(chunk)) for chunk in chunks]
    fields = {name: np.concatenate([each[name] for each in found]) for name in found[0]}
    return {
        name: values.reshape(*blocks.shape[:-1], values.shape[1] * values.shape[2])
        for name, values in fields.items()
    }


def peak(values: HostArray, axis: int = -1) -> HostArray:
    """The first value of the largest magnitude."""
    return np.take_along_axis(values, np.abs(values).argmax(axis, keepdims=True), axis)


def _f(values: HostArray) -> HostArray:
    """The F() of quantize.search_floors."""
    return floats.floored(values, spec.load().arithmetic.search_product_floor)


def _sum(values: HostArray) -> HostArray:
    total = values[..., :1].copy(order="F")
    for index in range(1, values.shape[-1]):
        total += values[..., index : index + 1]
    return total


def _round(values: HostArray, lowest: int, highest: int) -> HostArray:
    return np.rint(np.clip(values, np.float32(lowest), np.float32(highest)))


def _stored(encoding: Encoding, name: str, values: HostArray) -> HostArray:
    return floats.round_to(np.ascontiguousarray(values), encoding.fields[name].dtype)


def _best(trials: Iterable[tuple[HostArray, HostArray, HostArray]]) -> tuple[HostArray, HostArray]:
    """The best trial's inverse scale, and its s. Each is an inverse scale, A and B."""
    (best_inverse, a, b), *others = trials
    s = a / b
    best = s * a
    for inverse, a, b in others:
        better = _f(a * a) > _f(best * b)
        best_inverse, s = np.where(better, inverse, best_inverse), np.where(better, a / b, s)
        best = np.where(better, s * a, best)
    return best_inverse, s


def _levels(encoding: Encoding, values: HostArray) -> HostArray:
    return _round(values, -encoding.zero_code, encoding.largest_code - encoding.zero_code)


def _peak_trial(
    encoding: Encoding, x: HostArray, top: HostArray, tenth: int
) -> tuple[HostArray, HostArray, HostArray]:
    inverse = -(np.float32(encoding.zero_code) + _TENTH * np.float32(tenth)) / top
    q, weights = _levels(encoding, inverse * x), x * x
    return inverse, _sum(weights * x * q), _sum(weights * q * q)


def _peak_search(
    encoding: Encoding, encoder: spec.SearchEncoder, x: HostArray
) -> dict[str, HostArray]:
    top, tenths = peak(x), filter(None, range(encoder.first_tenth, encoder.last_tenth + 1))
    inverse, s = _best(_peak_trial(encoding, x, top, tenth) for tenth in (0, *tenths))
    return _by_peak(encoding, x, s, _levels(encoding, inverse * x))


def _code_search(
    encoding: Encoding, encoder: spec.CodeSearchEncoder, x: HostArray
) -> dict[str, HostArray]:
    inverse, a, b = _peak_trial(encoding, x, peak(x), 0)
    levels = _levels(encoding, inverse * x)
    for index in list(range(x.shape[-1])) * encoder.rounds:
        own, q = x[..., index : index + 1], levels[..., index : index + 1]
        w = own * own
        rest_a, rest_b = a - w * own * q, b - w * q * q
        new = _levels(encoding, own * rest_b / rest_a)
        new_a, new_b = rest_a + w * own * new, rest_b + w * new * new
        better = (rest_a > ZERO) & (new != q) & (new_b > ZERO)
        better &= _f(_f(new_a * new_a) * b) > _f(_f(a * a) * new_b)
        q[...], a, b = (np.where(better, *pair) for pair in ((new, q), (new_a, a), (new_b, b)))
    return _by_peak(encoding, x, np.where(b > ZERO, a / b, ZERO), levels)


def _by_peak(
    encoding: Encoding, x: HostArray, s: HostArray, best_levels: HostArray
) -> dict[str, HostArray]:
    """The fields, from each sub-block's s and the levels of its best trial."""
    is_zeros = ~x.any(axis=-1, keepdims=True)
    s = np.where(is_zeros, ZERO, s)
    largest = peak(s, axis=-2)
    multiplier = np.float32(encoding.sub_scale_range[0]) / largest
    scale = np.where(largest == ZERO, ZERO, ONE / multiplier)
    sub_scale = np.where(largest == ZERO, ZERO, _round(multiplier * s, *encoding.sub_scale_range))
    step = _stored(encoding, "scale", scale) * sub_scale
    levels = np.where(step == ZERO, best_levels, _levels(encoding, x / step))
    sub_scale += np.where(largest == ZERO, 0, encoding.format.decoder.sub_scale_offset)
    code = np.where(is_zeros, ZERO, levels + np.float32(encoding.zero_code))
    return {"code": code, "scale": scale, "sub_scale": sub_scale}


def _table_search(
    encoding: Encoding, encoder: spec.TableSearchEncoder, x: HostArray
) -> dict[str, HostArray]:
    table, top, weights = np.array(encoding.format.decoder.table, np.float32), peak(x), x * x

    edges = (table[:-1] + table[1:]) / 2

    def nearest(values: HostArray) -> HostArray:
        return np.asarray(sum((values >= edge).view(np.uint8) for edge in edges))

    def trial(inverse: HostArray) -> tuple[HostArray, HostArray, HostArray]:
        q = table[nearest(inverse * x)]
        return inverse, _sum(weights * q * x), _sum(weights * q * q)

    def reciprocal(values: HostArray) -> HostArray:
        return np.where(values == ZERO, ZERO, ONE / values)

    others = ((np.float32(t) + table[0]) / top for t in range(-encoder.steps, encoder.steps + 1))
    s = np.where(top == ZERO, ZERO, _best(map(trial, (ONE / (-top / table[0]), *others)))[1])
    fields = {"scale": s}
    if "sub_scale" in encoding.fields:
        scale = peak(s, axis=-2) / np.float32(encoding.sub_scale_range[0])
        multiples = _round(reciprocal(scale) * s, *encoding.sub_scale_range)
        offset, s = np.float32(encoding.format.decoder.sub_scale_offset), scale * multiples
        fields = {"scale": scale, "sub_scale": multiples + offset}
    return fields | {"code": nearest(reciprocal(s) * x)}


def _range_search(
    encoding: Encoding, encoder: spec.SearchEncoder, x: HostArray
) -> dict[str, HostArray]:
    top, floor = encoding.largest_code, spec.load().arithmetic.search_floor
    w, is_squared = np.abs(x), encoder.error == "squared"
    if is_squared:
        w = np.sqrt(_sum(x * x) / np.float32(x.shape[-1])) + w
    sum_w, sum_x = _sum(w), _sum(w * x)
    low, high = np.minimum(x.min(-1, keepdims=True), ZERO), x.max(-1, keepdims=True)

    def has_range(low: HostArray) -> HostArray:
        return np.abs(high - low) >= np.float32(floor)

    def error(q: HostArray, s: HostArray, low: HostArray) -> HostArray:
        e = floats.floored(s * q + low - x, floor)
        return _sum(w * (e * e if is_squared else np.abs(e)))

    inverse = np.where(has_range(low), np.float32(top) / (high - low), ZERO)
    s = np.where(has_range(low), ONE / inverse, ZERO)
    best_q = _round(inverse * (x - low), 0, top)
    best = error(best_q, s, low)
    for trial in range(encoder.last_tenth - encoder.first_tenth + 1):
        numerator = np.float32(encoder.first_trial) + _TENTH * np.float32(trial)
        q = _round((numerator + np.float32(top)) / (high - low) * (x - low), 0, top)
        wq = w * q
        sum_q, sum_qq, sum_qx = _sum(wq), _sum(wq * q), _sum(wq * x)
        determinant = sum_w * sum_qq - sum_q * sum_q
        new_s = _f(_f(_f(sum_w * sum_qx) - _f(sum_x * sum_q)) / determinant)
        new_low = _f(_f(_f(sum_qq * sum_x) - _f(sum_q * sum_qx)) / determinant)
        new_s = np.where(new_low > ZERO, _f(sum_qx / sum_qq), new_s)
        new_low = np.minimum(new_low, ZERO)
        new = error(q, new_s, new_low)
        better = has_range(low) & (determinant > ZERO) & (new < best)
        pairs = ((q, best_q), (new, best), (new_s, s), (new_low, low))
        best_q, best, s, low = (np.where(better, fresh, old) for fresh, old in pairs)

    fields, factors, most = {}, {}, encoding.sub_scale_range[1]
    for name, values in (("scale", s), ("minimum", -low)):
        largest = values.max(-2, keepdims=True)
        multiples = _round(np.float32(most) / largest * values, 0, most)
        fields[name] = np.where(largest > ZERO, largest / np.float32(most), ZERO)
        fields[f"sub_{name}"] = np.where(largest > ZERO, multiples, ZERO)
        factors[name] = _stored(encoding, name, fields[name]) * fields[f"sub_{name}"]
    code = _round((x + factors["minimum"]) / factors["scale"], 0, top)
    return fields | {"code": np.where(factors["scale"] == ZERO, best_q, code)}


_SEARCHES: dict[str, Callable[..., dict[str, HostArray]]] = {
    "peak_search": _peak_search,
    "range_search": _range_search,
    "code_search": _code_search,
    "table_search": _table_search,
}
