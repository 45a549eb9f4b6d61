"""Weights with leading dimensions, as a user of stacked experts meets them."""

import numpy as np
import pytest
import torch

import samebits as sb
from samebits import spec

FORMATS = spec.load().formats
WEIGHTS = [(name, {}) for name, format in FORMATS.items() if format.matmul]
WEIGHTS += [("nf4", {"nested": True})]


def floats(*shape):
    return np.random.default_rng(len(shape)).standard_normal(shape).astype(np.float32)


@pytest.mark.parametrize(("format", "params"), [*WEIGHTS, ("fp8_block", {}), ("dynamic8", {})])
def test_an_entry_is_a_view_that_decodes_to_its_part_of_the_stack(format, params):
    w = sb.quantize(floats(2, 3, 64, 256), format, **params)
    decoded = sb.dequantize(w)
    assert sb.dequantize(w[-1][1]).tobytes() == decoded[1, 1].tobytes()
    assert [sb.dequantize(entry).tobytes() for entry in w] == [part.tobytes() for part in decoded]
    assert all(np.shares_memory(w[1].planes[name], plane) for name, plane in w.planes.items())


@pytest.mark.parametrize(("format", "params"), WEIGHTS)
def test_each_matrix_of_x_meets_its_own_weight(format, params):
    w, x, bias = (
        sb.quantize(floats(3, 64, 256), format, **params),
        floats(2, 3, 4, 256),
        floats(3, 64),
    )
    p = sb.prepare(w)
    y = sb.matmul(x, p, bias)
    assert y.shape == (2, 3, 4, 64) and y.tobytes() == sb.matmul(x, w, bias).tobytes()
    for e in range(3):
        for entry in (w[e], p[e]):
            assert y[:, e].tobytes() == sb.matmul(x[:, e], entry, bias[e]).tobytes()


@pytest.mark.parametrize("x_shape", [(64,), (4, 64), (1, 4, 64), (5, 1, 1, 4, 64), (0, 64)])
@pytest.mark.parametrize("stack", [(3,), (2, 3), (0,)])
def test_shapes_broadcast_as_in_numpy(x_shape, stack):
    x, w = floats(*x_shape), sb.quantize(floats(*stack, 7, 64), "q8_0")
    expected = x @ sb.dequantize(w).swapaxes(-1, -2)
    np.testing.assert_allclose(sb.matmul(x, w), expected, atol=0.3, strict=True)


def test_matrices_that_share_a_block_multiply_but_cannot_be_taken_apart():
    values, x = floats(3, 5, 50), floats(3, 2, 50)
    w, rows = sb.quantize(values, "nf4"), sb.quantize(values.reshape(15, 50), "nf4")
    expected = np.stack([sb.matmul(x[e], rows)[:, 5 * e : 5 * e + 5] for e in range(3)])
    assert sb.matmul(x, w).tobytes() == expected.tobytes()
    for each in (w, sb.prepare(w)):
        with pytest.raises(sb.ShapeError, match="multiple of 64 elements"):
            each[0]


def test_a_prepared_entry_gives_back_its_planes_in_their_library():
    w = sb.quantize(torch.from_numpy(floats(2, 3, 5, 64)), "int4_group", block_size=32)
    again = sb.unprepare(sb.prepare(w)[1])
    assert again.shape == (3, 5, 64)
    assert all(torch.equal(plane, w.planes[name][1]) for name, plane in again.planes.items())


def test_bad_indices_and_biases_are_refused():
    w = sb.quantize(floats(3, 5, 64), "q8_0")
    with pytest.raises(sb.ArgumentError, match="index is 3; the stack has 3"):
        w[3]
    with pytest.raises(sb.DTypeError, match="expected an integer"):
        w[:2]
    with pytest.raises(sb.ShapeError, match="only a stack"):
        w[0][0]
    with pytest.raises(sb.ShapeError, match=r"expected \(5,\) or \(3, 5\)"):
        sb.matmul(floats(1, 64), w, floats(5, 3))


@pytest.mark.parametrize(("format", "params"), [("int8_tensorwise", {}), ("nf4", {"nested": True})])
def test_an_entry_cannot_overwrite_a_scale_that_the_others_use(format, params):
    x = floats(2, 1, 128, 128)
    w = sb.quantize(x, format, **params)
    before = sb.dequantize(w).tobytes()
    for values, entry in ((9 * x[1], w[1]), (9 * x[1, 0], w[1][0])):
        with pytest.raises(sb.ArgumentError, match="whole stack"):
            sb.quantize(values, format, out=entry)
    assert sb.dequantize(w).tobytes() == before


def test_a_stack_can_be_filled_entry_by_entry():
    x = floats(3, 64, 128)
    w = sb.QuantizedTensor.empty("nf4", x.shape)
    for values, entry in zip(x, w, strict=True):
        sb.quantize(values, "nf4", out=entry)
    assert sb.dequantize(w).tobytes() == sb.dequantize(sb.quantize(x, "nf4")).tobytes()
