"""Calls that must be refused before any kernel runs."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import samebits as sb
from samebits import ArgumentError, ShapeError, spec
from samebits.arrays import HostArray, Shape
from samebits.backend import Backend, Encoding
from samebits_conformance.case import Case, Refusal
from samebits_conformance.cases import building as b

_Attempt = Callable[[Backend], object]


def cases(format: spec.Format) -> Iterator[Case]:
    usual = b.default(format)
    k = 2 * b.block_of(usual)

    def refusal(op: str, name: str, error: type[sb.Error], text: str, attempt: _Attempt) -> Case:
        return Case(f"{op}:{format.name}:refused:{name}", lambda _: Refusal(error, text, attempt))

    def ones(*shape: int, **fields: int) -> sb.QuantizedTensor:
        return b.ones(usual, shape or (3, k), **fields)

    def grouped(index: HostArray) -> sb.QuantizedTensor:
        return b.with_groups(ones(), index)

    def quantize(*shape: int) -> _Attempt:
        return lambda on: sb.quantize(_floats(*shape), format.name, backend=on)

    def matmul(x: Shape, w: Callable[[], Any] = ones, bias: object = None) -> _Attempt:
        return lambda on: sb.matmul(_floats(*x), w(), bias, backend=on)

    def matmul_quantized(x: Encoding, w: Callable[[], Any] = ones) -> _Attempt:
        return lambda on: sb.matmul(b.ones(x, (1, k)), w(), backend=on)

    def ragged(_: Backend) -> object:
        return sb.QuantizedTensor.from_planes(format.name, (3, k - 1), ones().planes)

    def cut(on: Backend) -> object:
        x, w = _floats(1, k - 2), _uncuttable(usual, k - 2)
        return sb.slice_sums(x, w, k=k - 2, slices=range(7, 8), backend=on)

    plane = format.fields["scale"].plane
    yield refusal("dequantize", "short_plane", ShapeError, plane, lambda _: _short(ones(), plane))
    if format.blocks.tail == "refused":
        multiple = f"multiple of {usual.block_elems}"
        yield refusal("dequantize", "ragged", ShapeError, multiple, ragged)
        if format.encoder is not None:
            yield refusal("quantize", "ragged", ShapeError, multiple, quantize(3, k - 1))
    if format.blocks.rows > 1:
        yield refusal("quantize", "vector", ShapeError, "two dimensions", quantize(k))
    if "zero_point" in format.fields:
        yield refusal(
            "dequantize", "zero_point", ArgumentError, "holds 16", lambda _: ones(zero_point=16)
        )
    if "group" in format.fields:
        halves = np.arange(k) // b.block_of(usual)
        yield refusal(
            "dequantize", "missing_group", ArgumentError, "holds 2", lambda _: grouped(halves + 1)
        )
        unequal = matmul((1, k), lambda: grouped(np.arange(k) > 0))
        yield refusal("matmul", "unequal_groups", ArgumentError, "g_idx", unequal)
        moved = matmul_quantized(usual.activation, lambda: grouped(1 - halves))
        yield refusal("matmul", "moved_columns", ArgumentError, "g_idx", moved)
    if format.matmul is None:
        return

    yield refusal("matmul", "width", ShapeError, f"end in {k}", matmul((1, 3)))
    yield refusal("matmul", "bias", ShapeError, "bias", matmul((1, k), bias=_floats(2)))
    stack = matmul((3, 1, k), lambda: ones(2, 3, k))
    yield refusal("matmul", "stack", ShapeError, "broadcast", stack)
    others = b.encodings(spec.load().formats[spec.load().matmul.block_activation])
    other = matmul_quantized(next(each for each in others if each is not usual.activation))
    yield refusal("matmul", "activation", ArgumentError, str(usual.activation), other)
    if format.matmul.sum == "whole_row" or format.blocks.span == "flat" or "group" in format.fields:
        yield refusal("matmul", "cut", sb.UnsupportedError, "cannot be cut along K", cut)
    if format.matmul.sum == "whole_row":
        limit = spec.load().matmul.whole_row_max_k
        long_row = matmul((1, limit + 1), lambda: ones(1, limit + 1))
        yield refusal("matmul", "long_row", ShapeError, str(limit), long_row)


def _floats(*shape: int) -> object:
    return np.ones(shape, np.float32)


def _uncuttable(encoding: Encoding, k: int) -> sb.QuantizedTensor:
    w = b.ones(encoding, (3, k))
    has_groups = "group" in encoding.format.fields
    return b.with_groups(w, np.arange(k) // b.block_of(encoding)) if has_groups else w


def _short(w: sb.QuantizedTensor, plane: str) -> object:
    planes = {**w.planes, plane: w.planes[plane].ravel()[:-1]}
    return sb.QuantizedTensor.from_planes(w.format, w.shape, planes, **w.params)
