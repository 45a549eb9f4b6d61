"""Calls that must be refused before any kernel runs."""

from collections.abc import Callable, Iterator

import numpy as np

import samebits as sb
from samebits import spec
from samebits.backend import Backend, Encoding
from samebits_conformance.case import Case, Refusal
from samebits_conformance.cases import building as b


def cases(format: spec.Format) -> Iterator[Case]:
    usual = b.default(format)
    k = 2 * b.block_of(usual)

    def refusal(
        op: str, name: str, error: type[sb.Error], text: str, attempt: Callable[[Backend], object]
    ) -> Case:
        return Case(f"{op}:{format.name}:refused:{name}", lambda _: Refusal(error, text, attempt))

    def w() -> sb.QuantizedTensor:
        return b.ones(usual, (3, k))

    def matmul(x: object, weight: sb.QuantizedTensor, on: Backend, bias: object = None) -> object:
        return sb.matmul(x, weight, bias, backend=on)

    plane = format.fields["scale"].plane
    yield refusal(
        "dequantize", "short_plane", sb.ShapeError, plane, lambda _: _shortened(w(), plane)
    )
    if format.blocks.tail == "refused":
        multiple = f"multiple of {usual.block_elems}"
        yield refusal(
            "dequantize",
            "ragged",
            sb.ShapeError,
            multiple,
            lambda _: sb.QuantizedTensor.from_planes(format.name, (3, k - 1), w().planes),
        )
        if format.encoder is not None:
            yield refusal(
                "quantize",
                "ragged",
                sb.ShapeError,
                multiple,
                lambda on: sb.quantize(_floats(3, k - 1), format.name, backend=on),
            )
    if format.blocks.rows > 1:
        yield refusal(
            "quantize",
            "vector",
            sb.ShapeError,
            "two dimensions",
            lambda on: sb.quantize(_floats(k), format.name, backend=on),
        )
    if "zero_point" in format.fields:
        yield refusal(
            "dequantize",
            "zero_point",
            sb.ArgumentError,
            "holds 16",
            lambda _: b.ones(usual, (3, k), zero_point=16),
        )
    if "group" in format.fields:
        halves = np.arange(k) // b.block_of(usual)
        yield refusal(
            "dequantize",
            "missing_group",
            sb.ArgumentError,
            "holds 2",
            lambda _: b.with_groups(w(), halves + 1),
        )
        yield refusal(
            "matmul",
            "unequal_groups",
            sb.ArgumentError,
            "g_idx",
            lambda on: matmul(_floats(1, k), b.with_groups(w(), np.arange(k) > 0), on),
        )
        yield refusal(
            "matmul",
            "moved_columns",
            sb.ArgumentError,
            "g_idx",
            lambda on: matmul(b.ones(usual.activation, (1, k)), b.with_groups(w(), 1 - halves), on),
        )
    if format.matmul is None:
        return
    yield refusal(
        "matmul", "width", sb.ShapeError, f"end in {k}", lambda on: matmul(_floats(1, 3), w(), on)
    )
    yield refusal(
        "matmul",
        "bias",
        sb.ShapeError,
        "bias",
        lambda on: matmul(_floats(1, k), w(), on, _floats(2)),
    )
    yield refusal(
        "matmul",
        "stack",
        sb.ShapeError,
        "broadcast",
        lambda on: matmul(_floats(3, 1, k), b.ones(usual, (2, 3, k)), on),
    )
    others = b.encodings(spec.load().formats[spec.load().matmul.block_activation])
    other = next(encoding for encoding in others if encoding is not usual.activation)
    yield refusal(
        "matmul",
        "activation",
        sb.ArgumentError,
        str(usual.activation),
        lambda on: matmul(b.ones(other, (1, k)), w(), on),
    )
    if format.matmul.sum == "whole_row" or format.blocks.span == "flat" or "group" in format.fields:
        yield refusal(
            "matmul",
            "cut",
            sb.UnsupportedError,
            "cannot be cut along K",
            lambda on: sb.slice_sums(
                _floats(1, k - 2),
                _uncuttable(usual, k - 2),
                k=k - 2,
                slices=range(7, 8),
                backend=on,
            ),
        )
    if format.matmul.sum == "whole_row":
        limit = spec.load().matmul.whole_row_max_k
        yield refusal(
            "matmul",
            "long_row",
            sb.ShapeError,
            str(limit),
            lambda on: matmul(_floats(1, limit + 1), b.ones(usual, (1, limit + 1)), on),
        )


def _floats(*shape: int) -> object:
    return np.ones(shape, np.float32)


def _uncuttable(encoding: Encoding, k: int) -> sb.QuantizedTensor:
    w = b.ones(encoding, (3, k))
    has_groups = "group" in encoding.format.fields
    return b.with_groups(w, np.arange(k) // b.block_of(encoding)) if has_groups else w


def _shortened(w: sb.QuantizedTensor, plane: str) -> object:
    planes = {**w.planes, plane: w.planes[plane].ravel()[:-1]}
    return sb.QuantizedTensor.from_planes(w.format, w.shape, planes, **w.params)
