"""The public side of folded weights: stacks, bands of rows, tensors and refusals."""

import numpy as np
import pytest
import torch

import samebits as sb
from samebits.folding import weight

RNG = np.random.default_rng(0)
ENCODINGS = [
    ("int4_group", {}), ("nf4", {"nested": True}), ("q6_k", {}), ("fp8_block", {}),
    ("int8_tensorwise", {}),
]  # fmt: skip


def floats(*shape):
    return RNG.standard_normal(shape, np.float32)


def same_planes(a, b):
    return all(np.array_equal(sb.to_host(a).planes[n], sb.to_host(b).planes[n]) for n in a.planes)


@pytest.mark.parametrize(("format", "params"), ENCODINGS)
def test_an_entry_of_a_stack_is_that_matrix_folded(format, params):
    w, x = sb.quantize(floats(2, 3, 64, 256), format, **params), floats(5, 256)
    p = sb.prepare(w, fold=True)
    assert p[1][2].folded
    assert np.array_equal(sb.matmul(x, p[1][2]), sb.matmul(x, sb.prepare(w[1][2], fold=True)))
    assert np.array_equal(sb.matmul(x, p)[1, 2], sb.matmul(x, p[1][2]))
    assert same_planes(sb.unprepare(p[1][2]), w[1][2])
    assert same_planes(sb.unprepare(p[1]), w[1])


def test_an_entry_keeps_the_padding_of_its_rows():
    w = sb.quantize(floats(2, 3, 7), "int4_group")
    w.planes["codes"][1, 2, -1] |= 0xA0
    assert same_planes(sb.unprepare(sb.prepare(w, fold=True)[1]), w[1])


@pytest.mark.parametrize(("format", "params"), [*ENCODINGS, ("fp4", {"block_size": 512})])
def test_bands_change_nothing(format, params, monkeypatch):
    k = 256 if format == "q6_k" else 301
    w, x = sb.quantize(floats(2, 135, k), format, **params), floats(3, k)
    whole = sb.matmul(x, sb.prepare(w, fold=True))
    monkeypatch.setattr(weight, "_CHUNK_ELEMS", 1)
    p = sb.prepare(w, fold=True)
    assert np.array_equal(sb.matmul(x, p), whole)
    assert same_planes(sb.unprepare(p), w)


def test_a_folded_weight_shares_no_memory():
    w, x = sb.quantize(floats(16, 128), "nf4", nested=True), floats(128)
    p = sb.prepare(w, fold=True)
    before, stored = sb.matmul(x, p), sb.unprepare(p)
    for each in (w, sb.unprepare(p)):
        for plane in each.planes.values():
            plane[...] = 0
    assert np.array_equal(sb.matmul(x, p), before)
    assert same_planes(sb.unprepare(p), stored)


def test_tensors_give_tensors():
    w, x = sb.quantize(torch.randn(3, 16, 128), "nf4"), torch.randn(4, 128, dtype=torch.bfloat16)
    p, experts = sb.prepare(w, fold=True), torch.tensor([[2], [0], [2], [1]], dtype=torch.int32)
    y = sb.grouped_matmul(sb.fold_activations(x), p, experts, torch.ones(16))
    assert torch.equal(y[1, 0], sb.matmul(x[1], p[0], torch.ones(16)))
    assert isinstance(sb.unprepare(p).planes["codes"], torch.Tensor)


def test_the_result_may_overwrite_x():
    p, x = sb.prepare(sb.quantize(floats(128, 128), "q8_0"), fold=True), floats(3, 128)
    expected = sb.matmul(x, p)
    assert sb.matmul(x, p, out=x) is x
    assert np.array_equal(x, expected)


W, X = sb.quantize(floats(2, 16, 128), "nf4"), floats(3, 128)
P, ROUTES = sb.prepare(W, fold=True), np.zeros((3, 2), np.int32)
MISLABELLED = sb.FoldedActivations((4, 128), "float32", sb.fold_activations(X).planes)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: sb.matmul(sb.quantize(X, "q8_act"), P[0]), sb.ArgumentError, "fold_activations"),
        (lambda: sb.matmul(sb.fold_activations(X), W[0]), sb.ArgumentError, "fold=True"),
        (lambda: sb.matmul(sb.fold_activations(X[:, :127]), P[0]), sb.ShapeError, "128"),
        (lambda: sb.matmul(MISLABELLED, P[0]), sb.ShapeError, "planes"),
        (lambda: sb.matmul(X.astype(int), P[0]), sb.DTypeError, "int64"),
        (lambda: sb.matmul(X, P[0], X[0]), sb.ShapeError, "bias"),
        (lambda: sb.matmul(X, sb.quantize(X, "fp8_block")), sb.UnsupportedError, "fold=True"),
        (lambda: sb.prepare(W, fold="no"), sb.ArgumentError, "True or False"),
        (lambda: sb.slice_sums(X, P[0], k=128, slices=range(8)), sb.UnsupportedError, "folded"),
        (lambda: sb.grouped_matmul(X, sb.prepare(W), ROUTES), sb.DTypeError, "fold=True"),
        (lambda: sb.grouped_matmul(X, P[0], ROUTES), sb.ShapeError, "stack"),
        (lambda: sb.grouped_matmul(X, P, ROUTES.astype(int)), sb.DTypeError, "int32"),
        (lambda: sb.grouped_matmul(X, P, ROUTES[:, 0]), sb.ShapeError, "experts"),
        (lambda: sb.grouped_matmul(floats(6, 128), P, ROUTES), sb.ShapeError, r"\(3, 2, 128\)"),
        (lambda: sb.grouped_matmul(X, P, ROUTES, X), sb.ShapeError, "bias"),
    ],
)
def test_bad_calls_are_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()
