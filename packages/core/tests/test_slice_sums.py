import numpy as np
import pytest

import samebits as sb
from samebits import spec
from samebits.formats.slicing import Cut
from samebits.ops import cutting

RANDOM = np.random.default_rng(0)
WEIGHTS = [(name, {}) for name, format in spec.load().formats.items() if format.matmul]
WEIGHTS += [("nf4", {"nested": True})]


def floats(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def test_the_sums_of_two_cuts_add_up_to_the_matmul():
    k = 19 * 256 + 45
    x, w, total = floats(2, 3, k), sb.quantize(floats(5, k), "int4_group"), np.float32(0)
    for slices, start, stop in ((range(3), 0, 7 * 256), (range(3, 8), 7 * 256, k)):
        assert Cut(k, slices).columns == range(start, stop)
        share = cutting.take_columns(w, range(start, stop))
        sums = sb.slice_sums(x[..., start:stop], share, k=k, slices=slices)
        assert (sums.shape, sums.dtype) == ((2, 3, len(slices), 5), np.float32)
        for index in range(len(slices)):
            total = total + sums[..., index, :]
    assert total.tobytes() == sb.matmul(x, w).tobytes()


@pytest.mark.parametrize(("format", "params"), WEIGHTS)
def test_a_cut_decodes_as_it_did_in_the_whole(format, params):
    w = sb.quantize(floats(40, 1024), format, **params)
    whole = sb.dequantize(w)
    for rows in (range(3, 9), range(16, 40), range(40, 40)):
        assert sb.dequantize(cutting.take_rows(w, rows)).tobytes() == whole[rows].tobytes()
    if w.layout.encoding.product.sum == "blocks":
        cut = cutting.take_columns(w, range(256, 768))
        assert sb.dequantize(cut).tobytes() == whole[:, 256:768].tobytes()


def test_a_g_idx_that_moves_nothing_can_be_cut():
    plain = sb.quantize(floats(3, 512), "int4_group")
    planes = {**plain.planes, "g_idx": np.arange(512, dtype=np.int32) // 128}
    w = sb.QuantizedTensor.from_planes("int4_group", plain.shape, planes)
    cut = cutting.take_columns(w, range(256, 512))
    assert sb.dequantize(cut).tobytes() == sb.dequantize(plain)[:, 256:].tobytes()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k": -1}, "k is -1"),
        ({"k": 2048.0}, "k is 2048.0"),
        ({"k": 4096}, "has 512 columns"),
        ({"slices": (0, 1)}, "slices is"),
        ({"slices": range(0)}, "slices is"),
        ({"slices": range(8, 9)}, "slices is"),
        ({"slices": range(0, 2, 2)}, "slices is"),
        ({"x": floats(1, 255)}, "end in 256"),
        ({"w": sb.quantize(floats(2, 3, 256), "q8_0")}, "only a matrix"),
    ],
)
def test_bad_arguments_are_named(change, message):
    good = {"x": floats(1, 256), "w": sb.quantize(floats(3, 256), "q8_0"), "k": 2048}
    with pytest.raises(sb.ArgumentError, match=message):
        sb.slice_sums(**{**good, "slices": range(1), **change})
