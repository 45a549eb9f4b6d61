"""The partial sums of a matmul that is split along K, as tensor parallelism needs them."""

from typing import Any

from samebits import arrays, spec
from samebits.arrays import Array
from samebits.arrays.striding import reshape
from samebits.backend import Backend, Cut
from samebits.errors import ArgumentError, ShapeError, UnsupportedError
from samebits.formats.slicing import check_cuttable
from samebits.ops import operands
from samebits.ops.call import Call
from samebits.ops.matmul import quantize_x, x_request
from samebits.ops.prepare import check_weight, prepare_on
from samebits.ops.tensor import PreparedWeight, QuantizedTensor


def slice_sums(
    x: Any,
    w: QuantizedTensor | PreparedWeight,
    *,
    k: int,
    slices: range,
    backend: str | Backend | None = None,
) -> Array:
    """The unadded sums of some `slices` of a matmul over `k` columns, as f32 [..., slices, N].

    The floats x and the matrix w have only the columns of those slices. Adding all slices' sums
    in order, and then the bias, gives the bits of `matmul`.
    """
    backend, weight_buffers = operands.weight(w, backend)
    if isinstance(w, PreparedWeight) and w.folded:
        raise UnsupportedError("w is folded, and a folded matmul has one integer sum and no slices")
    check_weight(w)
    check_cuttable(w.layout)
    _check_cut(k, slices)
    x = arrays.adopt(x, "x")
    call = Call(backend, {"x": x, **operands.prefixed("w", weight_buffers)})
    request = call.request("slice_sums", {"w": w.layout, "x": arrays.extent(x)}, k=k, slices=slices)
    if (columns := len(Cut(**request.attributes).columns)) != w.shape[1]:
        raise ShapeError(f"w has shape {w.shape}; {slices} of k = {k} has {columns} columns")
    call.require(request)
    quantize = x_request(call, x, w)

    prepared = w if isinstance(w, PreparedWeight) else prepare_on(call, w, share=True)
    planes = operands.prefixed("x", quantize_x(call, quantize, x, prepared))
    result = call.alloc(request.operands["out"])
    out = reshape(result, (quantize.layout.matrix[0], len(slices), w.shape[0]))
    call.run(request, {**prepared._parts[0], **planes}, {"out": out})
    return call.deliver(result, None, arrays.place(x))


def _check_cut(k: Any, slices: Any) -> None:
    if isinstance(k, bool):
        raise ArgumentError(f"k is {k!r}; expected an integer")
    count = spec.load().matmul.slices
    if not (
        isinstance(slices, range) and slices.step == 1 and 0 <= slices.start < slices.stop <= count
    ):
        raise ArgumentError(f"slices is {slices!r}; expected consecutive ones of {range(count)}")
