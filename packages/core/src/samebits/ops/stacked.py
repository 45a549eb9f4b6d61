"""matmul with a stack of weights: one run for each matrix of the result (matmul.stacks)."""

import math
from typing import Any

import numpy as np

from samebits import arrays
from samebits.arrays import Array, Extent, dtypes, striding
from samebits.backend import Request
from samebits.errors import ShapeError
from samebits.formats import stacks
from samebits.formats.layout import Layout
from samebits.ops import operands
from samebits.ops.call import Call
from samebits.ops.tensor import PreparedWeight

_Shape = tuple[int, ...]


def one_input(described: dict[str, Any]) -> dict[str, Any]:
    """The x and the bias of each run."""
    w, x, bias = described["w"], described["x"], described.get("bias")
    is_floats = isinstance(x, Extent)
    each_x = Extent(x.shape[-2:], x.dtype) if is_floats else Layout.of(x.encoding, x.shape[-2:])
    if bias is None:
        return {"x": each_x}
    dtypes.float_name(bias.dtype, "the dtype of bias")
    if bias.shape not in (allowed := dict.fromkeys([w.shape[-2:-1], w.shape[:-1]])):
        raise ShapeError(f"bias has shape {bias.shape}; expected {' or '.join(map(str, allowed))}")
    return {"x": each_x, "bias": Extent(w.shape[-2:-1], bias.dtype)}


def one_matrix(described: dict[str, Any]) -> dict[str, Any]:
    """The operands of each run, whose weight may have the rows of all matrices."""
    each = {"w": stacks.weight_layout(described["w"]), **one_input(described)}
    if "bias" in each:
        each["bias"] = Extent(each["w"].shape[:1], each["bias"].dtype)
    return each


def result_shape(x: _Shape, w: _Shape) -> _Shape:
    try:
        return (*np.broadcast_shapes(x[:-2], w[:-2]), *x[-2:-1], w[-2])
    except ValueError:
        raise ShapeError(
            f"x has shape {x}; w of shape {w} needs its leading dimensions to "
            f"broadcast with {w[:-2]}"
        ) from None


def multiply(
    call: Call,
    request: Request,
    x: stacks.Part,
    w: PreparedWeight,
    bias: Array | None,
    result: Array,
) -> None:
    """All operands are dense, and on the device."""
    if 0 in result.shape:
        return
    m, n, count = request.activation.matrix[0], w.shape[-2], math.prod(w.shape[:-2])
    xs = [operands.prefixed("x", planes) for _, planes in stacks.matrices(*x)]
    biases = None if bias is None else arrays.view(bias, (count, n), (n * (len(bias.shape) > 1), 1))
    whole = None
    if not stacks.is_separable(w.layout):
        # The one weight has the rows of all matrices, and each product keeps its own columns.
        whole = call.alloc(Extent((m, count * n), arrays.dtype(result)))
        biases = None if biases is None else striding.reshape(call.dense(biases), (count * n,))

    numbers = (np.arange(math.prod(s[:-2])).reshape(s[:-2]) for s in (x[0].shape, w.shape))
    for index, (i, j) in enumerate(np.broadcast(*numbers)):
        out = arrays.view(result, (m, n), (n, 1), index * m * n)
        if whole is None:
            own = None
            if biases is not None:
                own = arrays.view(biases, (n,), (1,), int(j) * arrays.strides(biases)[0])
            call.run(request, {**w._parts[j], **xs[i], **operands.present(bias=own)}, {"out": out})
        else:
            call.run(
                request, {**w._parts[0], **xs[i], **operands.present(bias=biases)}, {"out": whole}
            )
            call.copy(arrays.view(whole, (m, n), (count * n, 1), int(j) * n), out)
