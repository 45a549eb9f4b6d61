"""The matmul (spec/operations/matmul.yaml)."""

import itertools
from collections.abc import Iterator

import numpy as np

from samebits.arrays import HostArray
from samebits.backend import Buffers, Cut, Request
from samebits.backend.collected import plans
from samebits.formats.layout import Layout
from samebits.reference import floats
from samebits.reference.decode import sub_block_factor
from samebits.reference.fields import Fields, unpack


@plans("matmul")
def matmul(request: Request, inputs: Buffers) -> HostArray:
    dtype = request.attributes["dtype"]
    weight, x = _operands(request, inputs)
    bias = floats.read(inputs["bias"]) if "bias" in inputs else None

    if request.layout.encoding.product.sum == "whole_row":
        y = floats.round_to(_whole_row(request.layout, weight, x), dtype)
        return floats.write(y if bias is None else y + floats.round_to(bias, dtype), dtype)

    if "columns" in inputs:
        weight = {**weight, "code": weight["code"][:, inputs["columns"]]}
    terms = Terms(request.layout, weight, x)
    total = np.zeros(terms.shape, np.float32)
    for start, stop in itertools.pairwise(Cut.whole(request.layout.shape[1]).edges):
        total = total + slice_sum(terms, start, stop)
    return floats.write(total if bias is None else total + bias, dtype)


@plans("slice_sums")
def slice_sums(request: Request, inputs: Buffers) -> HostArray:
    assert request.cut is not None
    terms = Terms(request.layout, *_operands(request, inputs))
    sums = [slice_sum(terms, start, stop) for start, stop in itertools.pairwise(request.cut.edges)]
    return floats.write(np.stack(sums, axis=1), "float32")


def _operands(request: Request, inputs: Buffers) -> tuple[Fields, Fields]:
    x = {name: inputs[f"x.{name}"] for name in request.activation.planes}
    return unpack(request.layout, inputs), unpack(request.activation, x)


def slice_sum(terms: "Terms", start: int, stop: int) -> HostArray:
    total = np.zeros(terms.shape, np.float32)
    for dot, factor, correction in terms.between(start, stop):
        total = total + (dot * factor - correction)
    return total


class Terms:
    """The terms of a product summed by blocks (matmul.term), for all of M by N at once."""

    def __init__(self, layout: Layout, weight: Fields, x: Fields) -> None:
        encoding, (n, k) = layout.encoding, layout.shape
        assert encoding.sub_block_elems is not None and encoding.activation.block_elems is not None
        self.shape = (len(x["code"]), n)
        self._k = k
        self._weight_block = encoding.sub_block_elems
        self._x_block = encoding.activation.block_elems

        code = weight["code"][:, : layout.line_elems].reshape(n, k)
        table = encoding.integer_table
        self._qw = np.array(table, np.int8)[code] if table else code.astype(np.int8)
        self._qw -= np.int8(encoding.format.decoder.offset)
        dw = sub_block_factor(layout, weight, "scale") * np.float32(encoding.product_factor)
        self._dw = floats.read_factor(dw).ravel()
        self._zero_point = weight["zero_point"].ravel() if "zero_point" in weight else None
        has_minimum = "minimum" in weight
        self._mw = sub_block_factor(layout, weight, "minimum").ravel() if has_minimum else None
        # Where each row starts, in elements from the start of the first weight block.
        row_pitch = k if encoding.format.blocks.span == "flat" else dw.shape[1] * self._weight_block
        self._row_start = np.arange(n) * row_pitch

        self._qx = x["code"]
        self._dx = floats.read_factor(floats.read(x["scale"]))
        self._sum = floats.read_factor(floats.read(x["sum"]))

    def between(self, start: int, stop: int) -> Iterator[tuple[HostArray, HostArray, HostArray]]:
        """For each term of these columns, in order: its integer sum, dw * dx, and mw * sum."""
        for first in range(start, stop, self._x_block):
            columns = np.arange(first, min(first + self._x_block, self._k))
            block, offset = np.divmod(self._row_start + first, self._weight_block)
            in_first_block = offset[:, None] + (columns - first) < self._weight_block
            yield self._term(columns, block, in_first_block)
            if not in_first_block.all():  # matmul.overlap
                yield self._term(columns, block + ~in_first_block[:, -1], ~in_first_block)

    def _term(
        self, columns: HostArray, block: HostArray, inside: HostArray
    ) -> tuple[HostArray, HostArray, HostArray]:
        span, x_block = slice(columns[0], columns[-1] + 1), columns[0] // self._x_block
        qw = self._qw[:, span].astype(np.float32)
        if self._zero_point is not None:
            qw = qw - self._zero_point[block, None].astype(np.float32)
        # Integers below 2^24 add exactly in f32, in whatever order BLAS takes them.
        dot = self._qx[:, span].astype(np.float32) @ (qw * inside).T
        factor = self._dw[block] * self._dx[:, x_block, None]
        factor = np.where(inside.any(axis=1), factor, floats.ZERO)
        if self._mw is None:
            return dot, factor, np.zeros((), np.float32)
        return dot, factor, self._mw[block] * self._sum[:, x_block, None]


def _whole_row(layout: Layout, weight: Fields, x: Fields) -> HostArray:
    """matmul.whole_row_output, before its rounding."""
    # Integers below 2^53 add exactly in f64. The cast to int32 makes a zero sum +0.
    qw = weight["code"].reshape(layout.shape).astype(np.float64)
    acc = (x["code"].astype(np.float64) @ qw.T).astype(np.int32)
    x_absmax = floats.read_factor(floats.read(x["scale"]))
    weight_absmax = floats.read_factor(floats.read(weight["scale"])).T
    c = np.float32(layout.encoding.product_factor)
    y: HostArray = weight_absmax * (x_absmax * (acc.astype(np.float32) * c))
    return y
