"""The public matmul, for every kind of weight."""

import itertools
from typing import Any

from samebits import arrays
from samebits.arrays import Array, Extent, dtypes, striding
from samebits.backend import Backend, Buffers, Request
from samebits.errors import ArgumentError
from samebits.ops import folded, operands, shortcuts, stacked
from samebits.ops.call import Call
from samebits.ops.fold import FoldedActivations, FoldedWeight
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

    A weight from `prepare(w, fold=True)` has the folded arithmetic, and takes floats or the result
    of `fold_activations`.
    """
    key = shortcuts.key(x, bias, dtype, backend) if out is None else None
    if isinstance(w, PreparedWeight) and (known := w._shortcuts.get(key)):
        return known(operands.present(x=x, bias=bias))
    if isinstance(w, FoldedWeight):
        return folded.matmul(x, w, bias, dtype, backend, out, key)
    if isinstance(x, FoldedActivations):
        raise ArgumentError("x is folded, and w is not; prepare it with fold=True, or pass floats")

    backend, weight_buffers = operands.weight(w, backend)
    check_weight(w)
    others = operands.adopted(bias=bias, out=out)
    bias, is_quantized = others.get("bias"), isinstance(x, QuantizedTensor)
    described: dict[str, Any] = {"w": w.layout}
    if is_quantized:
        _check_quantized_x(x, w)
        x_buffers, x_dtype, described["x"] = operands.prefixed("x", x.planes), x.dtype, x.layout
    else:
        x = arrays.adopt(x, "x")
        x_buffers, described["x"] = {"x": x}, arrays.extent(x)
        x_dtype = dtypes.float_name(x.dtype, "the dtype of x")
    if bias is not None:
        described["bias"] = arrays.extent(bias)

    call = Call(backend, {**x_buffers, **operands.prefixed("w", weight_buffers), **others})
    is_stack, dtype = len(w.shape) > 2, operands.result_dtype(dtype, x_dtype, out)
    request = call.request(
        "matmul", stacked.one_matrix(described) if is_stack else described, dtype=dtype
    )
    extent = request.operands["out"]
    if is_stack:
        extent = Extent(stacked.result_shape(tuple(x.shape), w.shape), extent.dtype)
    target = operands.checked_out(out, extent)
    call.require(request)
    quantize = None if is_quantized else x_request(call, x, w)

    prepared = w if isinstance(w, PreparedWeight) else prepare_on(call, w, share=True)
    if key is not None and (known := shortcuts.make(call, request, x, prepared, bias)):
        shortcuts.keep(prepared, key, known)
        return known(operands.present(x=x, bias=bias))
    planes = quantize_x(call, quantize, x, prepared) if quantize else call.dense_all(x.planes)
    bias = None if bias is None else call.dense(bias)
    inputs = {**operands.prefixed("x", planes), **operands.present(bias=bias)}
    read = itertools.chain(inputs.values(), *(part.values() for part in prepared._parts))
    result = call.target(extent, target, read)
    if is_stack:
        layout = quantize.layout if quantize else x.layout
        stacked.multiply(call, request, (layout, dict(planes)), prepared, bias, result)
    else:
        matrix = striding.reshape(result, striding.as_matrix(extent.shape))
        call.run(request, {**prepared._parts[0], **inputs}, {"out": matrix})
    result = call.deliver(result, target, operands.home(x_buffers))
    return result if out is None else out


def x_request(call: Call, x: Array, w: _Weight) -> Request:
    """The request that quantizes x for this weight. Raises unless the backend supports it."""
    request = call.request("quantize", {"x": arrays.extent(x)}, format=w.layout.encoding.activation)
    call.require(request)
    return request


def quantize_x(call: Call, request: Request, x: Array, w: PreparedWeight) -> Buffers:
    matrix = call.matrix(x)
    if w._groups is not None and w._groups.moves_columns:
        ordered = call.alloc(arrays.extent(matrix))
        call.copy(matrix, ordered, w._parts[0]["columns"])
        matrix = ordered
    planes = call.alloc_all(request.layout.planes)
    call.run(request, {"x": matrix}, planes)
    return planes


def _check_quantized_x(x: QuantizedTensor, w: _Weight) -> None:
    needed = w.layout.encoding.activation
    if x.layout.encoding is not needed:
        raise ArgumentError(
            f"x is {x.layout.encoding}; a {w.layout.encoding} weight needs floats or {needed}"
        )
    operands.check_columns_stay(w)
