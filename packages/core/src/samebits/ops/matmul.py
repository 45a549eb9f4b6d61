"""matmul."""

import itertools
from collections.abc import Callable
from typing import Any

from samebits import arrays
from samebits.arrays import Array, dtypes, striding
from samebits.backend import Backend, Buffers, Task
from samebits.errors import ArgumentError, ShapeError
from samebits.formats import stacks
from samebits.formats.layout import Layout
from samebits.ops import bound, operands, stacked
from samebits.ops.call import Call
from samebits.ops.prepare import check_weight, prepare_on
from samebits.ops.tensor import PreparedWeight, QuantizedTensor

_Weight = QuantizedTensor | PreparedWeight


def matmul(
    x: Any,
    w: _Weight,
    bias: Any = None,
    *,
    dtype: Any = None,
    backend: str | Backend | None = None,
    out: Any = None,
) -> Array:
    """`x @ W.T + bias`, for x of shape [..., K] and a weight of shape [N, K].

    x is a float array, or one already quantized to the weight's activation format; both give the
    same bits. `dtype` defaults to that of `out`, or else to x's. A weight that is not prepared is
    repacked on every call. The leading dimensions of a stack of weights broadcast against x's, as
    in NumPy's matmul.
    """
    known: Callable[[Any, Any], Array] | None
    key = bound.signature(x, bias, dtype, backend) if out is None else None
    if isinstance(w, PreparedWeight) and (known := w._bound.get(key)):
        return known(x, bias)

    backend, weight_buffers = operands.weight(w, backend)
    check_weight(w)
    x_buffers: Buffers
    if isinstance(x, QuantizedTensor):
        _check_quantized_x(x, w)
        x_buffers, x_dtype = operands.prefixed("x", x.planes), x.dtype
    else:
        x = arrays.adopt(x, "x")
        x_buffers, x_dtype = {"x": x}, dtypes.float_name(x.dtype, "the dtype of x")
    n, x_shape = w.shape[-2], checked_shape(x, w)
    bias = None if bias is None else _check_bias(bias, w)
    is_stack = len(w.shape) > 2
    shape = stacked.result_shape(x_shape, w.shape) if is_stack else (*x_shape[:-1], n)
    extent, target = operands.float_result(shape, dtype, x_dtype, out)

    others = operands.present(bias=bias, out=target)
    call = Call(backend, {**x_buffers, **operands.prefixed("w", weight_buffers), **others})
    activation = Layout.of(w.layout.encoding.activation, x_shape)
    each_x = Layout.of(activation.encoding, x_shape[-2:]) if is_stack else activation
    task = Task("matmul", stacks.weight_layout(w.layout), call.place, extent.dtype, each_x)
    quantize = Task("quantize", activation, call.place, x_dtype)
    call.require(*([task] if isinstance(x, QuantizedTensor) else [task, quantize]))

    prepared = w if isinstance(w, PreparedWeight) else prepare_on(call, w, share=True)
    if key is not None and (known := bound.bind(call, (quantize, task), x, prepared, bias, extent)):
        bound.keep(prepared, key, known)
        return known(x, bias)
    if isinstance(x, QuantizedTensor):
        x_planes: Buffers = call.dense_all(x.planes)
    else:
        x_planes = quantize_x(call, quantize, x, prepared)
    bias = None if bias is None else call.dense(bias)
    inputs = {**operands.prefixed("x", x_planes), **operands.present(bias=bias)}
    read = itertools.chain(inputs.values(), *(part.values() for part in prepared._parts))
    result = call.target(extent, target, read)
    if is_stack:
        stacked.multiply(call, task, (activation, dict(x_planes)), prepared, bias, result)
    else:
        matrix = striding.reshape(result, (activation.matrix[0], n))
        call.run(task, {**prepared._parts[0], **inputs}, {"out": matrix})
    result = call.deliver(result, target, operands.home(x_buffers))
    return result if out is None else out


def checked_shape(x: Any, w: _Weight) -> tuple[int, ...]:
    shape, k = tuple(x.shape), w.shape[-1]
    if shape[-1:] != (k,):
        raise ShapeError(f"x has shape {shape}; w of shape {w.shape} needs it to end in {k}")
    return shape


def quantize_x(call: Call, task: Task, x: Array, w: PreparedWeight) -> Buffers:
    matrix = call.matrix(x, task)
    if w._groups is not None and w._groups.moves_columns:
        ordered = call.alloc(arrays.extent(matrix))
        arrays.copy(matrix, ordered, w._parts[0]["columns"])
        matrix = ordered
    planes = call.alloc_all(task.layout.planes)
    call.run(task, {"x": matrix}, planes)
    return planes


def _check_quantized_x(x: QuantizedTensor, w: _Weight) -> None:
    needed = w.layout.encoding.activation
    if x.layout.encoding is not needed:
        raise ArgumentError(
            f"x is {x.layout.encoding}; a {w.layout.encoding} weight needs floats or {needed}"
        )
    if w._groups is not None and w._groups.moves_columns:
        raise ArgumentError(
            "x is quantized; the g_idx of w reorders the columns first, so it needs floats"
        )


def _check_bias(bias: Any, w: _Weight) -> Array:
    bias = arrays.adopt(bias, "bias")
    dtypes.float_name(bias.dtype, "the dtype of bias")
    allowed = dict.fromkeys([w.shape[-2:-1], w.shape[:-1]])
    if tuple(bias.shape) not in allowed:
        expected = " or ".join(map(str, allowed))
        raise ShapeError(f"bias has shape {tuple(bias.shape)}; expected {expected}")
    return bias
