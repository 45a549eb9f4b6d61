"""matmul."""

from typing import Any

from samebits import arrays, dtypes, strides
from samebits.api import operands
from samebits.api.call import Call
from samebits.api.prepare import check_weight, prepare_on
from samebits.arrays import Array
from samebits.backend import Backend, Buffers, Task
from samebits.errors import ArgumentError, ShapeError
from samebits.layout import Layout
from samebits.tensor import PreparedWeight, QuantizedTensor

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
    repacked on every call.
    """
    backend, weight_buffers = operands.weight(w, backend)
    check_weight(w)
    x_buffers: Buffers
    if isinstance(x, QuantizedTensor):
        _check_quantized_x(x, w)
        x_buffers, x_dtype = operands.prefixed("x", x.planes), x.dtype
    else:
        x = arrays.adopt(x, "x")
        x_buffers, x_dtype = {"x": x}, dtypes.float_name(x.dtype, "the dtype of x")
    (n, k), x_shape = w.shape, tuple(x.shape)
    if x_shape[-1:] != (k,):
        raise ShapeError(f"x has shape {x_shape}; w of shape {w.shape} needs it to end in {k}")
    bias = None if bias is None else _check_bias(bias, n)
    extent, target = operands.float_result((*x_shape[:-1], n), dtype, x_dtype, out)

    others = operands.present(bias=bias, out=target)
    call = Call(backend, {**x_buffers, **operands.prefixed("w", weight_buffers), **others})
    activation = Layout.of(w.layout.encoding.activation, x_shape)
    task = Task("matmul", w.layout, call.place, extent.dtype, activation)
    quantize = Task("quantize", activation, call.place, x_dtype)
    call.require(*([task] if isinstance(x, QuantizedTensor) else [task, quantize]))

    prepared = w if isinstance(w, PreparedWeight) else prepare_on(call, w, share=True)
    inputs = dict(prepared._buffers)
    if isinstance(x, QuantizedTensor):
        inputs |= call.dense_all(x_buffers)
    else:
        inputs |= operands.prefixed("x", _quantize_x(call, quantize, x, prepared))
    if bias is not None:
        inputs["bias"] = call.dense(bias)
    result = call.target(extent, target, inputs.values())
    call.run(task, inputs, {"out": strides.reshape(result, (activation.matrix[0], n))})
    result = call.deliver(result, target, operands.home(x_buffers))
    return result if out is None else out


def _quantize_x(call: Call, task: Task, x: Array, w: PreparedWeight) -> Buffers:
    matrix = call.matrix(x, task)
    if w._groups is not None and w._groups.moves_columns:
        ordered = call.alloc(arrays.extent(matrix))
        arrays.copy(matrix, ordered, w._buffers["columns"])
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


def _check_bias(bias: Any, n: int) -> Array:
    bias = arrays.adopt(bias, "bias")
    dtypes.float_name(bias.dtype, "the dtype of bias")
    if tuple(bias.shape) != (n,):
        raise ShapeError(f"bias has shape {tuple(bias.shape)}; expected ({n},)")
    return bias
