"""slice_sums."""

from numbers import Integral
from typing import Any

from samebits import arrays, spec
from samebits.arrays import Array, Extent, dtypes
from samebits.arrays.striding import reshape
from samebits.backend import Backend, Task
from samebits.errors import ArgumentError, ShapeError
from samebits.formats.layout import Layout
from samebits.formats.slicing import Cut, check_cuttable
from samebits.ops import operands
from samebits.ops.call import Call
from samebits.ops.matmul import checked_shape, quantize_x
from samebits.ops.prepare import check_weight, prepare_on
from samebits.ops.tensor import PreparedWeight, QuantizedTensor

# Kernels find a slice's first column in 32 bits.
_LONGEST_K = 2**30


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
    check_weight(w)
    check_cuttable(w.layout)
    cut, (n, columns) = _cut(k, slices), w.shape
    if columns != len(cut.columns):
        raise ShapeError(
            f"w has shape {w.shape}; {slices} of k = {k} has {len(cut.columns)} columns"
        )
    x = arrays.adopt(x, "x")
    x_dtype, x_shape = dtypes.float_name(x.dtype, "the dtype of x"), checked_shape(x, w)

    call = Call(backend, {"x": x, **operands.prefixed("w", weight_buffers)})
    activation = Layout.of(w.layout.encoding.activation, x_shape)
    quantize = Task("quantize", activation, call.place, x_dtype)
    task = Task("slice_sums", w.layout, call.place, "float32", activation, cut)
    call.require(task, quantize)

    prepared = w if isinstance(w, PreparedWeight) else prepare_on(call, w, share=True)
    planes = operands.prefixed("x", quantize_x(call, quantize, x, prepared))
    result = call.alloc(Extent((*x_shape[:-1], len(slices), n), "float32"))
    out = reshape(result, (activation.matrix[0], len(slices), n))
    call.run(task, {**prepared._parts[0], **planes}, {"out": out})
    return call.deliver(result, None, arrays.place(x))


def _cut(k: Any, slices: Any) -> Cut:
    if not isinstance(k, Integral) or isinstance(k, bool) or not 0 <= int(k) <= _LONGEST_K:
        raise ArgumentError(f"k is {k!r}; expected an integer from 0 to {_LONGEST_K}")
    count = spec.load().matmul.slices
    if not (
        isinstance(slices, range) and slices.step == 1 and 0 <= slices.start < slices.stop <= count
    ):
        raise ArgumentError(f"slices is {slices!r}; expected consecutive ones of {range(count)}")
    return Cut(int(k), slices)
