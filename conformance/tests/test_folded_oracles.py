"""Holds the folded reference to the spec's rules, written out for each element, and to float64."""

import fnmatch

import numpy as np
import pytest

import samebits as sb
from samebits import spec
from samebits.backend import Encoding
from samebits.ops.folded import integer_sums
from samebits.reference import fields
from samebits_conformance import all_cases, execute

F = np.float32
FOLDING = [name for name, format in spec.load().formats.items() if format.folds and format.encoder]
WITH_MATRICES = [
    name
    for family in ("shape", "widths", "groups", "absent_levels", "cancelling")
    for name in fnmatch.filter(all_cases(), f"folded_matmul:*:{family}:*")
]


def decoded(w, **replaced):
    """The weight's floats with some fields replaced, which is how each term is got here."""
    values = fields.unpack(w.layout, w.planes)
    values |= {n: np.full_like(values[n], v) for n, v in replaced.items() if n in values}
    planes = {n: p.reshape(w.planes[n].shape) for n, p in fields.pack(w.layout, values).items()}
    return sb.dequantize(sb.QuantizedTensor(w.layout, "float32", planes, w._groups))


def by_the_rules(w):
    """w8 and Dw, without tiles."""
    encoding, (n, k) = w.layout.encoding, w.shape
    decoder = encoding.format.decoder
    integers = not decoder.table or encoding.format.table_scale
    stored = fields.unpack(w.layout, w.planes)
    code = stored["code"][:, : w.layout.line_elems].reshape(n, k).astype(int)
    table = np.array(encoding.integer_table if integers else decoder.table)
    qw = table[code] if decoder.table else code - decoder.offset
    if "zero_point" in stored:
        qw = qw - stored["zero_point"][:, stored.get("group", np.arange(k) // encoding.block_elems)]
    one = decoder.table.index(1.0) if decoder.table else 1 + decoder.offset
    mw = -decoded(w, code=0) if "minimum" in stored else F(0)
    dw = decoded(w, code=one, zero_point=0, minimum=0)
    dw = dw * (F(1) / F(encoding.format.table_scale or 1))
    if decoder.divisor:
        dw = stored["scale"].reshape(-1, 1) * (F(1) / F(decoder.divisor))
    least = F(decoder.divisor or (encoding.format.fold and encoding.format.fold.least_level) or 0)
    terms = np.abs(qw.astype(F) * dw - mw), np.abs(mw) / F(64), least * np.abs(dw) * (qw != 0)
    amax = np.max(np.broadcast_arrays(*terms), axis=(0, 2))[:, None]
    with np.errstate(divide="ignore"):
        factor = np.where(amax > 0, F(32512 if integers else 127) / amax, F(0))
    if "row_scale" in stored:
        factor, dw = factor * stored["row_scale"], decoded(w, code=one, row_scale=1) * F(0.5)
    if integers:
        r, c = (np.rint(each * factor).astype(np.int64) for each in (dw, -mw))
        w8 = (qw * r + c + 128) >> 8
    else:
        w8 = np.rint(qw * np.clip(dw * factor, -65024, 65024).astype(np.float16)).astype(np.int64)
    return w8 if w._groups is None else w8[:, w._groups.columns], (amax / F(127)).ravel()


@pytest.mark.parametrize("name", WITH_MATRICES)
def test_the_tiles_fold_as_the_rules_say(name):
    problem = all_cases()[name].build()
    w, x = problem.w, np.atleast_2d(problem.x).astype(F)
    w8, row_steps = by_the_rules(w)
    assert np.abs(w8).max() <= 127
    planes = sb.fold_activations(x if w._groups is None else x[:, w._groups.columns]).planes
    scaled = planes["codes"].astype(np.int64) * planes["multipliers"].repeat(128, axis=1)
    sums = scaled[:, : w.shape[1]] @ w8.T
    expected = sums.astype(F) * (planes["steps"][:, None] * row_steps)
    assert np.array_equal(sb.matmul(x, sb.prepare(w, fold=True, check_outliers=False)), expected)


@pytest.mark.parametrize("name", fnmatch.filter(all_cases(), "*_matmul:*narrow*"))
def test_the_cases_for_narrow_tiles_have_them(name):
    w = sb.prepare(all_cases()[name].build().w, fold=True, check_outliers=False)
    assert sb.backend.Tiling.of(w.layout, w._buffers["tiles"]).narrow


@pytest.mark.parametrize("format", FOLDING)
@pytest.mark.parametrize("k", [512, 14336])
def test_the_result_is_near_float64(format, k):
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((4, k), F), sb.quantize(rng.standard_normal((48, k), F), format)
    exact = x.astype(np.float64) @ sb.dequantize(w).astype(np.float64).T
    error = sb.matmul(x, sb.prepare(w, fold=True)) - exact
    assert np.linalg.norm(error) < 0.015 * np.linalg.norm(exact)


@pytest.mark.parametrize(
    "name", [n for n in fnmatch.filter(all_cases(), "fold_activations:*") if "empty" not in n]
)
def test_no_weight_can_overflow_the_sum(name):
    planes = execute.expected(all_cases()[name].build())
    codes, multipliers = np.abs(planes["codes"].astype(np.int64)), planes["multipliers"]
    assert codes.max() <= 127
    assert (multipliers % 2 == 1).all()
    assert (127 * codes * multipliers.repeat(128, axis=-1)).sum(axis=-1).max() < 2**31


def test_an_outlier_of_x_leaves_the_other_blocks_their_precision():
    x = np.random.default_rng(1).standard_normal(4096, F)
    x[5] = 1000
    planes = sb.fold_activations(x).planes
    back = planes["codes"] * planes["multipliers"].repeat(128) * planes["steps"]
    assert np.linalg.norm((back - x)[128:]) < 0.008 * np.linalg.norm(x[128:])


@pytest.mark.parametrize("format", ["int4_group", "nf4"])
def test_one_accumulator_comes_near_the_edge_and_never_crosses_it(format):
    (name,) = fnmatch.filter(all_cases(), f"folded_matmul:{format}:*64x64x8192")
    problem = all_cases()[name].build()
    x, (w8, _) = sb.fold_activations(problem.x), by_the_rules(problem.w)
    multipliers, total, largest = x.planes["multipliers"].tolist(), 0, 0
    for block in range(64):
        columns = slice(128 * block, 128 * block + 128)
        wide = total + x.planes["codes"][:, columns].astype(np.int64) @ w8[:, columns].T
        largest = max(largest, np.abs(wide).max())
        ratio = [m[block] * pow([*m, 1][block + 1], -1, 2**32) % 2**32 for m in multipliers]
        total = (wide.astype(np.uint32) * np.array(ratio, np.uint32)[:, None]).view(np.int32)
    assert np.array_equal(total, integer_sums(x, sb.prepare(problem.w, fold=True)))
    assert 0.98 * 2**31 < largest < 2**31


def test_minus_128_rescales_its_row():
    codes = np.array([[-128, 127, 64, 1], [-127, 127, 64, 1]], np.int8)
    w = sb.QuantizedTensor.from_planes(
        "int8_rowwise", (2, 4), {"codes": codes, "absmax": np.ones(2, F)}
    )
    x = sb.fold_activations(np.eye(4, dtype=F))
    sums = integer_sums(x, sb.prepare(w, fold=True)) // (127 * x.planes["multipliers"])
    assert sums.T.tolist() == [[-127, 126, 64, 1], [-127, 127, 64, 1]]


def test_the_outlier_test_is_exact_and_of_each_matrix():
    def stack(peak):
        scales = np.ones((2, 4, 4), np.float16)
        scales[0], scales[1, 2, 3] = 1000, peak
        planes = {"codes": np.full((2, 4, 64), 0x11, np.uint8), "scales": scales}
        planes["zeros"] = np.zeros((2, 4, 4), np.uint8)
        return sb.QuantizedTensor.from_planes("int4_group", (2, 4, 128), planes, block_size=32)

    assert sb.prepare(stack(96), fold=True).folded
    with pytest.raises(sb.OutlierError, match=r"matrix 1 of w .* row 2"):
        sb.prepare(stack(96.0625), fold=True)
    assert sb.prepare(stack(5000), fold=True, check_outliers=False).folded


def test_rows_of_very_different_sizes_are_no_outliers():
    floats = np.random.default_rng(2).standard_normal((64, 256), F)
    floats[:40] *= 1e-3
    assert sb.prepare(sb.quantize(floats, "nf4"), fold=True).folded
    floats[50, 7] = 1000
    with pytest.raises(sb.OutlierError, match="row 50"):
        sb.prepare(sb.quantize(floats, "nf4"), fold=True)


def test_formats_that_fold_alike_share_their_kernels():
    rules = (Encoding.of("mxfp4", {"scale_rule": rule}) for rule in ("floor", "ceil"))
    assert len({sb.backend.Tiling.of(sb.backend.Layout.of(each, (16, 128))) for each in rules}) == 1
