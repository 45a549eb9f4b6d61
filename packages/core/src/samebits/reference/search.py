"""The K-quants' searches (quantize.peak_search and quantize.range_search).

Arrays have a sub-block's elements along their last axis, and a block's sub-blocks before that.
"""

import numpy as np

from samebits import spec
from samebits.arrays import HostArray
from samebits.formats.encoding import Encoding
from samebits.reference import floats
from samebits.reference.floats import ONE, ZERO

_TENTH = np.float32(spec.TENTH)
# A search makes hundreds of passes over its input, so it takes what the CPU's cache holds.
_CHUNK_ELEMS = 1 << 16


def encode(
    encoding: Encoding, encoder: spec.SearchEncoder, blocks: HostArray
) -> dict[str, HostArray]:
    """The fields of `blocks`, with the scale and the minimum not yet rounded."""
    size, sub_size = blocks.shape[-1], encoding.sub_block_elems or 1
    x = _floored(blocks, spec.load().arithmetic.search_floor).reshape(
        -1, size // sub_size, sub_size
    )
    search = _peak_search if encoder.family == "peak_search" else _range_search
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


def _floored(values: HostArray, floor: float) -> HostArray:
    return np.where(np.abs(values) < np.float32(floor), ZERO, values)


def _f(values: HostArray) -> HostArray:
    """The F() of quantize.search_floors."""
    return _floored(values, spec.load().arithmetic.search_product_floor)


def _sum(values: HostArray) -> HostArray:
    total = values[..., :1].copy(order="F")
    for index in range(1, values.shape[-1]):
        total += values[..., index : index + 1]
    return total


def _round(values: HostArray, lowest: int, highest: int) -> HostArray:
    return np.rint(np.clip(values, np.float32(lowest), np.float32(highest)))


def _stored(encoding: Encoding, name: str, values: HostArray) -> HostArray:
    return floats.round_to(np.ascontiguousarray(values), encoding.fields[name].dtype)


def _peak_search(
    encoding: Encoding, encoder: spec.SearchEncoder, x: HostArray
) -> dict[str, HostArray]:
    offset, top, weights = encoding.zero_code, peak(x), x * x
    levels = (-offset, encoding.largest_code - offset)

    def trial(tenth: int) -> tuple[HostArray, HostArray, HostArray]:
        inverse = -(np.float32(offset) + _TENTH * np.float32(tenth)) / top
        q = _round(inverse * x, *levels)
        return inverse, _sum(weights * x * q), _sum(weights * q * q)

    best_inverse, a, b = trial(0)
    s = a / b
    best = s * a
    for tenth in filter(None, range(encoder.first_tenth, encoder.last_tenth + 1)):
        inverse, a, b = trial(tenth)
        better = _f(a * a) > _f(best * b)
        best_inverse, s = np.where(better, inverse, best_inverse), np.where(better, a / b, s)
        best = np.where(better, s * a, best)
    s = np.where(top == ZERO, ZERO, s)

    largest = peak(s, axis=-2)
    multiplier = np.float32(encoding.sub_scale_range[0]) / largest
    scale = np.where(largest == ZERO, ZERO, ONE / multiplier)
    sub_scale = np.where(largest == ZERO, ZERO, _round(multiplier * s, *encoding.sub_scale_range))
    step = _stored(encoding, "scale", scale) * sub_scale
    code = _round(np.where(step == ZERO, best_inverse * x, x / step), *levels) + np.float32(offset)
    return {"code": np.where(top == ZERO, ZERO, code), "scale": scale, "sub_scale": sub_scale}


def _range_search(
    encoding: Encoding, encoder: spec.SearchEncoder, x: HostArray
) -> dict[str, HostArray]:
    top, floor = encoding.largest_code, spec.load().arithmetic.search_floor
    w = np.sqrt(_sum(x * x) / np.float32(x.shape[-1])) + np.abs(x)
    sum_w, sum_x = _sum(w), _sum(w * x)
    low, high = np.minimum(x.min(-1, keepdims=True), ZERO), x.max(-1, keepdims=True)

    def has_range(low: HostArray) -> HostArray:
        return np.abs(high - low) >= np.float32(floor)

    def error(q: HostArray, s: HostArray, low: HostArray) -> HostArray:
        e = _floored(s * q + low - x, floor)
        return _sum(w * (e * e))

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
