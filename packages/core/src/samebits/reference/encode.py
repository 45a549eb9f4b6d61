"""Floats to fields: one function per family of encoders.

Each takes blocks along the last axis, with their amax, and gives the fields of an ordinary block
and of a zero block. `encode` adds what all families share.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from samebits import spec
from samebits.arrays import HostArray, dtypes
from samebits.backend import Buffers, Request
from samebits.backend.collected import plans
from samebits.formats import codebook
from samebits.formats.encoding import Encoding
from samebits.formats.layout import Layout
from samebits.reference import floats, search
from samebits.reference.blocks import cut, join
from samebits.reference.fields import pack
from samebits.reference.floats import NAN, ONE, ZERO


class _Encoded(NamedTuple):
    fields: dict[str, HostArray]
    zero_block: Mapping[str, float | HostArray]
    also_zero: HostArray | bool = False


@plans("quantize")
def quantize(request: Request, buffers: Buffers) -> dict[str, HostArray]:
    return pack(request.layout, encode(request.layout, buffers["x"]))


def encode(layout: Layout, x: HostArray) -> dict[str, HostArray]:
    encoding, encoder = layout.encoding, layout.encoding.format.encoder
    blocks = cut(layout, floats.read(x))
    amax = np.abs(blocks).max(axis=-1, keepdims=True)

    if isinstance(encoder, spec.ScaledMinifloatEncoder):
        return _scaled_minifloat(layout, blocks, amax)
    if isinstance(encoder, spec.CodebookEncoder):
        encoded = _codebook(encoding, encoder, blocks, amax)
    elif isinstance(encoder, spec.NearestEncoder):
        encoded = _nearest(encoding, blocks, amax)
    elif isinstance(encoder, spec.MinifloatEncoder):
        encoded = _minifloat(encoding, encoder, blocks, amax)
    elif isinstance(encoder, spec.SymmetricEncoder):
        encoded = _symmetric(encoding, encoder, blocks, amax)
    elif isinstance(encoder, spec.PeakEncoder):
        encoded = _peak(encoding, blocks)
    elif isinstance(encoder, spec.MinMaxEncoder):
        encoded = _min_max(encoding, blocks)
    elif isinstance(encoder, spec.Searching):
        found = search.encode(encoding, encoder, blocks)
        too_large = amax > np.float32(spec.load().arithmetic.search_ceiling)
        found["scale"] = np.where(too_large, NAN, found["scale"])
        encoded = _Encoded(found, found)  # A search reads a zero block as zeros.
    else:
        assert isinstance(encoder, spec.RangeEncoder)
        encoded = _range(encoding, encoder, blocks)

    is_zero = (amax < np.float32(spec.load().arithmetic.block_floor)) | encoded.also_zero
    non_finite = ~np.isfinite(amax)
    is_ue8m0 = encoding.format.decoder.scale == "ue8m0"
    for name in () if is_ue8m0 else encoded.fields.keys() & {"scale", "minimum"}:
        stored = floats.round_to(encoded.fields[name], encoding.fields[name].dtype)
        non_finite |= ~np.isfinite(stored) & ~is_zero
    fields = {}
    for name, values in encoded.fields.items():
        dtype = encoding.fields[name].dtype
        values = np.where(is_zero, np.asarray(encoded.zero_block[name], values.dtype), values)
        if dtype in dtypes.FLOATS:
            values = floats.write(np.where(non_finite, NAN, values), dtype)
        elif name == "scale" and is_ue8m0:
            values = floats.to_ue8m0(np.where(non_finite, NAN, values))
        else:
            values = np.where(non_finite, values.dtype.type(0), values).astype(dtype)
        if name == "code":
            values = join(layout, values)
        else:
            values = values.reshape(layout.scale_rows, layout.line_blocks * values.shape[-1])
        fields[name] = values[:, : layout.line_values(name)]
    fields["code"][:, layout.line_elems :] = encoding.zero_code
    return fields


def _prescaled(blocks: HostArray, amax: HostArray) -> tuple[HostArray, HostArray]:
    """arithmetic.reciprocal."""
    arithmetic = spec.load().arithmetic
    large = amax > np.float32(arithmetic.reciprocal_ceiling)
    prescale = np.where(large, np.float32(arithmetic.reciprocal_prescale), ONE)
    return blocks * prescale, amax * prescale


def _codebook(
    encoding: Encoding, encoder: spec.CodebookEncoder, blocks: HostArray, amax: HostArray
) -> _Encoded:
    scaled, scaled_amax = _prescaled(blocks, amax)
    normalized = scaled * (ONE / scaled_amax)
    if encoder.sign_code:
        normalized = np.abs(normalized)
    code = np.zeros(blocks.shape, np.uint8)
    for threshold in encoder.thresholds:
        code += normalized > np.float32(threshold)
    if encoder.order:
        code = np.array(encoder.order, np.uint8)[code]
    code += (blocks < ZERO) * np.uint8(encoder.sign_code)
    return _Encoded({"code": code, "scale": amax}, {"code": encoding.zero_code, "scale": 0})


def _nearest(encoding: Encoding, blocks: HostArray, amax: HostArray) -> _Encoded:
    scaled, scaled_amax = _prescaled(blocks, amax)
    thresholds = codebook.midpoints(encoding.format.decoder.table)
    code = np.searchsorted(thresholds, scaled * (ONE / scaled_amax)).astype(np.uint8)
    return _Encoded({"code": code, "scale": amax}, {"code": encoding.zero_code, "scale": 0})


def _minifloat(
    encoding: Encoding, encoder: spec.MinifloatEncoder, blocks: HostArray, amax: HostArray
) -> _Encoded:
    """quantize.minifloat."""
    minifloat = encoding.format.decoder.minifloat
    assert minifloat is not None
    if encoder.rounds_up_above:
        half_significand, exponent = np.frexp(amax)
        bound = np.float32(encoder.rounds_up_above[encoding.params["scale_rule"]])
        exponent += half_significand + half_significand > bound
        scale = np.ldexp(ONE, exponent - 1 - minifloat.largest_log2).astype(np.float32)
    else:
        scale = amax / np.float32(minifloat.largest)
    code = _minifloat_codes(minifloat, blocks / scale)
    return _Encoded({"code": code, "scale": scale}, {"code": 0, "scale": encoder.zero_block_scale})


def _minifloat_codes(minifloat: spec.Minifloat, values: HostArray) -> HostArray:
    code = np.searchsorted(codebook.midpoints(minifloat.magnitudes), np.abs(values))
    return code.astype(np.uint8) + np.signbit(values) * np.uint8(minifloat.sign_code)


def _scaled_minifloat(layout: Layout, blocks: HostArray, amax: HostArray) -> dict[str, HostArray]:
    """quantize.scaled_minifloat."""
    minifloat, top = layout.encoding.format.decoder.minifloat, amax.max(initial=ZERO)
    assert minifloat is not None
    usable = np.isfinite(top) and top >= np.float32(spec.load().arithmetic.block_floor)
    outer = top / np.float32(minifloat.largest * spec.E4M3.largest)
    wanted = amax / np.float32(minifloat.largest) / outer
    scale = _minifloat_codes(spec.E4M3, np.maximum(wanted, np.float32(spec.E4M3.smallest_normal)))
    code = _minifloat_codes(minifloat, blocks * (ONE / outer / floats.from_e4m3(scale)))
    outer = outer if usable else ZERO if np.isfinite(top) else NAN
    return {
        "code": join(layout, code * np.uint8(usable))[:, : layout.line_values("code")],
        "scale": (scale * np.uint8(usable)).reshape(layout.field_shape("scale")),
        "row_scale": floats.write(np.full(layout.field_shape("row_scale"), outer), "float32"),
    }


def _symmetric(
    encoding: Encoding, encoder: spec.SymmetricEncoder, blocks: HostArray, amax: HostArray
) -> _Encoded:
    limit = np.float32(encoder.limit)
    step = amax / limit
    if encoder.multiplier == "limit/amax":
        scaled = blocks * (limit / amax)
    elif encoder.multiplier == "1/step":
        scaled = blocks * (ONE / step)
    else:
        blocks, scaled_amax = _prescaled(blocks, amax)
        scaled = blocks * ((ONE / scaled_amax) * limit)
    code = np.rint(scaled)
    if encoder.ties == "away":
        half = np.float32(0.5)
        code = np.where(np.abs(scaled - code) == half, scaled + np.copysign(half, scaled), code)
    code = np.clip(code, -limit, limit)

    fields = {"code": code, "scale": amax if encoder.stores == "amax" else step}
    if "sum" in encoding.fields:
        fields["sum"] = step * code.astype(np.int32).sum(-1, keepdims=True).astype(np.float32)
    return _Encoded(fields, {"code": 0, "scale": encoder.zero_block_scale, "sum": 0})


def _range(encoding: Encoding, encoder: spec.RangeEncoder, blocks: HostArray) -> _Encoded:
    largest = np.float32(encoding.largest_code)
    low = np.minimum(blocks.min(axis=-1, keepdims=True), ZERO)
    high = np.maximum(blocks.max(axis=-1, keepdims=True), ZERO)
    if symmetric := encoding.params.get("symmetric"):
        low, high = np.minimum(low, -high), np.maximum(high, -low)
    scale = floats.round_to((high - low) / largest, encoding.fields["scale"].dtype)
    zero_point = np.minimum(np.rint(-low / scale), largest)
    if symmetric:
        zero_point[...] = encoder.zero_block_code
    code = np.clip(np.rint(blocks / scale) + zero_point, ZERO, largest)
    return _Encoded(
        {"code": code, "scale": scale, "zero_point": zero_point},
        {"code": encoder.zero_block_code, "scale": 0, "zero_point": encoder.zero_block_code},
        also_zero=scale == ZERO,
    )


def _peak(encoding: Encoding, blocks: HostArray) -> _Encoded:
    offset = np.float32(encoding.zero_code)
    step = search.peak(blocks) / -offset
    code = _truncated(encoding, blocks, step)
    return _Encoded({"code": code, "scale": step}, {"code": encoding.zero_code, "scale": -0.0})


def _min_max(encoding: Encoding, blocks: HostArray) -> _Encoded:
    """quantize.min_max."""
    low = np.take_along_axis(blocks, blocks.argmin(axis=-1, keepdims=True), -1)
    extent = blocks.max(axis=-1, keepdims=True) - low
    is_flat = extent < np.float32(spec.load().arithmetic.block_floor)
    step = np.where(is_flat, ZERO, extent / np.float32(encoding.largest_code))
    code = np.where(is_flat, ZERO, _truncated(encoding, blocks - low, step))
    return _Encoded(
        {"code": code, "scale": step, "minimum": low}, {"code": 0, "scale": 0, "minimum": low}
    )


def _truncated(encoding: Encoding, values: HostArray, step: HostArray) -> HostArray:
    code = np.trunc(values * (ONE / step) + np.float32(encoding.zero_code + 0.5))
    return np.minimum(code, np.float32(encoding.largest_code))
