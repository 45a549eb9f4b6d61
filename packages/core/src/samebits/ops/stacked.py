"""matmul with a stack of weights: one task for each matrix of the result (matmul.stacks)."""

import math

import numpy as np

from samebits import arrays
from samebits.arrays import Array, Extent, striding
from samebits.backend import Task
from samebits.errors import ShapeError
from samebits.formats import stacks
from samebits.ops import operands
from samebits.ops.call import Call
from samebits.ops.tensor import PreparedWeight

_Shape = tuple[int, ...]


def result_shape(x: _Shape, w: _Shape) -> _Shape:
    try:
        return (*np.broadcast_shapes(x[:-2], w[:-2]), *x[-2:-1], w[-2])
    except ValueError:
        raise ShapeError(
            f"x has shape {x}; w of shape {w} needs its leading dimensions to "
            f"broadcast with {w[:-2]}"
        ) from None


def multiply(
    call: Call, task: Task, x: stacks.Part, w: PreparedWeight, bias: Array | None, result: Array
) -> None:
    """All operands are dense, and on the device."""
    if 0 in result.shape:
        return
    assert task.activation is not None and task.dtype is not None
    m, n, count = task.activation.matrix[0], w.shape[-2], math.prod(w.shape[:-2])
    xs = [operands.prefixed("x", planes) for _, planes in stacks.matrices(*x)]
    biases = None if bias is None else arrays.view(bias, (count, n), (n * (len(bias.shape) > 1), 1))
    whole = None
    if not stacks.is_separable(w.layout):
        # The one weight has the rows of all matrices, and each product keeps its own columns.
        whole = call.alloc(Extent((m, count * n), task.dtype))
        biases = None if biases is None else striding.reshape(call.dense(biases), (count * n,))

    numbers = (np.arange(math.prod(s[:-2])).reshape(s[:-2]) for s in (x[0].shape, w.shape))
    for index, (i, j) in enumerate(np.broadcast(*numbers)):
        out = arrays.view(result, (m, n), (n, 1), index * m * n)
        if whole is None:
            own = (
                None
                if biases is None
                else arrays.view(biases, (n,), (1,), int(j) * arrays.strides(biases)[0])
            )
            call.run(task, {**w._parts[j], **xs[i], **operands.present(bias=own)}, {"out": out})
        else:
            call.run(
                task, {**w._parts[0], **xs[i], **operands.present(bias=biases)}, {"out": whole}
            )
            arrays.copy(arrays.view(whole, (m, n), (count * n, 1), int(j) * n), out)
