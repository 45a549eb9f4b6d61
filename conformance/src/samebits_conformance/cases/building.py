"""What the families of cases build their operands from."""

import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

import samebits as sb
from samebits import spec
from samebits.arrays import HostArray, Shape, dtypes
from samebits.backend import Encoding, Layout
from samebits.formats.layout import ceil_div
from samebits.reference import fields
from samebits.reference.floats import to_ue8m0
from samebits_conformance.source import Source, as_bits, cast

# Cases for formats whose block is a whole row or tensor are sized as if it were this.
NOMINAL_BLOCK = 64
HUGE_ELEMS = 2**31 + 2**20


def default(format: spec.Format) -> Encoding:
    return Encoding.of(format.name, {})


def encodings(format: spec.Format) -> list[Encoding]:
    """Every choice of the format's parameters. Switches have cases of their own."""
    params = {name: p.choices for name, p in format.params.items() if p.default is not False}
    choices = itertools.product(*params.values())
    return [Encoding.of(format.name, dict(zip(params, c, strict=True))) for c in choices]


def decodings(format: spec.Format) -> list[Encoding]:
    """The encodings that a decoder tells apart: one scale rule stands for all."""
    rule = default(format).params.get("scale_rule")
    return [each for each in encodings(format) if each.params.get("scale_rule") == rule]


def rows_as_blocks(encoding: Encoding, shape: Shape) -> Shape:
    """A matrix's shape, changed if need be so that no two of its rows share a block."""
    return (shape[0], 1, shape[1]) if encoding.format.blocks.rows > 1 else shape


def special_scales(encoding: Encoding) -> dict[str, HostArray]:
    """For each field that is read as a float, its special values."""
    if encoding.format.decoder.scale == "ue8m0":
        return {"scale": np.arange(256, dtype=np.uint8)}
    if encoding.format.decoder.scale == "e4m3":
        return {"scale": np.arange(256, dtype=np.uint8), "row_scale": special_floats("float32")}
    floats = {name: f.dtype for name, f in encoding.fields.items() if f.dtype in dtypes.FLOATS}
    special = {name: special_floats(dtype) for name, dtype in floats.items()}
    if encoding.format.decoder.scale_floor_log2 is not None:
        own = cast(around(encoding.scale_floor), floats["scale"])
        special["scale"] = np.concatenate([special["scale"], own, -own])
    return special


def block_of(encoding: Encoding) -> int:
    return encoding.block_elems or NOMINAL_BLOCK


def widths(encoding: Encoding, wanted: Iterable[int]) -> list[int]:
    """The widths, rounded up to whole blocks for a format that takes no others."""
    return sorted({width(encoding, each) for each in wanted})


def width(encoding: Encoding, wanted: int) -> int:
    if encoding.format.blocks.tail != "refused":
        return wanted
    return ceil_div(wanted, block_of(encoding)) * block_of(encoding)


def dtype_in_turn(index: int) -> str:
    return dtypes.FLOATS[index % len(dtypes.FLOATS)]


def around(value: float) -> list[float]:
    """An f32 and its two neighbours."""
    bits = np.array([value] * 3, np.float32).view(np.int32) + np.array([-1, 0, 1], np.int32)
    return [float(each) for each in bits.view(np.float32)]


def special_floats(dtype: str) -> HostArray:
    """Zeros, subnormals, both sides of every floor and ceiling, the largest values, inf and NaN."""
    arithmetic, matmul = spec.load().arithmetic, spec.load().matmul
    edges = [2.0**-126, 2.0**-24, 2.0**-14, 65504.0, 2.0**120, 2.0**127, 1.0]
    edges += [arithmetic.block_floor, arithmetic.scale_floor, arithmetic.reciprocal_ceiling]
    edges += [matmul.factor_floor, 127 * matmul.factor_floor, 120 * matmul.factor_floor]
    values = [0.0, 1e-45, 1e-38, 3e-6, 3.38e38, float(np.finfo(np.float32).max), np.inf, np.nan]
    values += [near for edge in edges for near in (*around(edge), 0.99 * edge)]
    return cast([*values, *(-value for value in values)], dtype)


def tensor_of(encoding: Encoding, shape: Shape, values: Mapping[str, Any]) -> sb.QuantizedTensor:
    """A tensor from its fields. Each is repeated as often as needed; one left out is 0.

    A ue8m0 or E4M3 scale is a number, unless it is a uint8.
    """
    layout = Layout.of(encoding, shape)
    full = {}
    for name, field in encoding.fields.items():
        given = np.asarray(values.get(name, 0))
        if name == "scale" and encoding.format.decoder.scale == "ue8m0" and given.dtype != np.uint8:
            given = to_ue8m0(np.atleast_1d(given).astype(np.float32))
        if name == "scale" and encoding.format.decoder.scale == "e4m3" and given.dtype != np.uint8:
            given = np.where(np.isfinite(given), np.minimum(given, spec.E4M3.largest), given)
            given = given.astype(dtypes.numpy_dtype("float8_e4m3fn")).view(np.uint8)
        given = given.astype(dtypes.numpy_dtype(field.dtype), copy=False)
        count = math.prod(layout.field_shape(name))
        repeated = np.tile(given.ravel(), ceil_div(count, max(given.size, 1)))[:count]
        full[name] = repeated.reshape(layout.field_shape(name))
    planes = {
        name: plane.reshape(layout.planes[name].shape)
        for name, plane in fields.pack(layout, full).items()
    }
    return sb.QuantizedTensor.from_planes(encoding.format.name, shape, planes, **encoding.params)


def random_tensor(
    source: Source, encoding: Encoding, shape: Shape, **overrides: Any
) -> sb.QuantizedTensor:
    """Any codes, in the padding too, under ordinary scales."""
    layout, values = Layout.of(encoding, shape), {}
    for name, field in encoding.fields.items():
        count = (math.prod(layout.field_shape(name)),)
        if field.dtype in dtypes.FLOATS:
            values[name] = source.scales(count, field.dtype)
        elif name == "scale" and encoding.format.decoder.scale == "ue8m0":
            values[name] = source.scales(count, "float32")
        elif name == "scale" and encoding.format.decoder.scale == "e4m3":
            values[name] = (source.integers(count, 0x60) + 0x1F).astype(np.uint8)
        else:
            bits = encoding.fields["code"].bits if name == "zero_point" else field.bits
            values[name] = source.integers(count, 1 << bits)
    return tensor_of(encoding, shape, values | overrides)


def ones(encoding: Encoding, shape: Shape, **overrides: Any) -> sb.QuantizedTensor:
    """Planes that hold exact ones."""
    decoder = encoding.format.decoder
    code = (
        decoder.table.index(spec.F32(1.0))
        if decoder.table
        else decoder.divisor or 1 + decoder.offset
    )
    return tensor_of(
        encoding,
        shape,
        {"code": code, "scale": 1, "row_scale": 1, "sub_scale": 1 + decoder.sub_scale_offset}
        | overrides,
    )


def with_groups(w: sb.QuantizedTensor, index: HostArray) -> sb.QuantizedTensor:
    planes = {**w.planes, w.layout.encoding.format.fields["group"].plane: index.astype(np.int32)}
    return sb.QuantizedTensor.from_planes(w.format, w.shape, planes, **w.params)


def grouped(source: Source, encoding: Encoding, shape: Shape, order: str) -> sb.QuantizedTensor:
    """A random tensor with a g_idx that is `ascending`, `shuffled` or has `unequal` groups."""
    index = np.arange(shape[-1]) // block_of(encoding)
    if order == "shuffled":
        index = index[source.permutation(shape[-1])]
    if order == "unequal":
        index = source.integers(index.shape, index[-1] + 1)
    return with_groups(random_tensor(source, encoding, shape), index)


def with_nan_scales(source: Source, encoding: Encoding, shape: Shape) -> sb.QuantizedTensor:
    """Half the scales are NaN with some payload, which a move through arithmetic would lose."""
    scales = {}
    for name, field in encoding.fields.items():
        if field.dtype in dtypes.FLOATS:
            scales[name] = source.bits((63,), field.dtype)
            as_bits(scales[name])[::2] |= as_bits(cast(np.inf, field.dtype))
    return random_tensor(source, encoding, shape, **scales)


def as_result(values: Any, dtype: str) -> HostArray:
    """The values as an operation would write them: each NaN has the spec's bits."""
    result = cast(values, dtype)
    as_bits(result)[np.isnan(values)] = spec.load().arithmetic.nan(dtype)
    return result


def among_nan(row: HostArray, result: HostArray, rows: int) -> tuple[HostArray, HostArray]:
    """An x that has `row` first and last among rows of NaN, and what each row gives alone."""
    x = cast(np.full((rows, len(row)), np.nan), "float32")
    known = as_result(np.full((rows, len(result)), np.nan), "float32")
    x[[0, -1]], known[[0, -1]] = row, result
    return x, known


def for_view(values: HostArray, view: str) -> HostArray:
    """The values, changed so that `view` can hold them: the rows of an expanded one are equal."""
    return np.repeat(values[:1], len(values), axis=0) if view == "expanded" else values
