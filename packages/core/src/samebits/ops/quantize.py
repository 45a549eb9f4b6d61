"""quantize and dequantize."""

from typing import Any

from samebits import arrays
from samebits.arrays import Array, dtypes
from samebits.backend import Backend
from samebits.errors import ArgumentError, DTypeError, UnsupportedError
from samebits.formats.encoding import Encoding
from samebits.formats.layout import Layout
from samebits.ops import nesting, operands
from samebits.ops.call import Call
from samebits.ops.prepare import unprepare
from samebits.ops.tensor import PreparedWeight, QuantizedTensor


def quantize(
    x: Any,
    format: str,
    *,
    backend: str | Backend | None = None,
    out: QuantizedTensor | None = None,
    **params: Any,
) -> QuantizedTensor:
    """Quantizes a float32, float16 or bfloat16 array with any strides.

    `params` are the format's, such as `block_size`; with `out`, they default to its own.
    """
    x = arrays.adopt(x, "x")
    dtype = dtypes.float_name(x.dtype, "the dtype of x")
    if out is not None and not isinstance(out, QuantizedTensor):
        raise DTypeError(f"out is a {type(out).__name__}; expected a QuantizedTensor")
    if out is not None and out.format == format:
        params = {**out.params, **params}
    layout = Layout.of(Encoding.of(format, params), tuple(x.shape))
    if layout.encoding.format.encoder is None:
        raise UnsupportedError(f"format is {format!r}, which samebits reads but cannot encode")
    outs = {} if out is None else _check_out_planes(out, layout)

    call = Call(backend, {"x": x, **operands.prefixed("out", outs)})
    if layout.nested is None:
        steps = [call.request("quantize", {"x": arrays.extent(x)}, format=layout.encoding)]
    else:
        steps = nesting.steps(call, arrays.extent(x), layout)
    call.require(*steps)
    matrix = call.matrix(x)
    planes = {
        name: call.target(extent, outs.get(name), [matrix])
        for name, extent in layout.planes.items()
    }
    if layout.nested is None:
        call.run(steps[0], {"x": matrix}, planes)
    else:
        nesting.quantize(call, steps, layout, matrix, planes)
    home = arrays.place(x)
    planes = {name: call.deliver(plane, outs.get(name), home) for name, plane in planes.items()}
    if out is None:
        return QuantizedTensor(layout, dtype, planes)
    out.dtype = dtype
    return out


def _check_out_planes(out: QuantizedTensor, layout: Layout) -> dict[str, Array]:
    if out.layout != layout:
        raise ArgumentError(
            f"out is {out.layout.encoding} of shape {out.shape} with planes {list(out.planes)}; "
            f"expected {layout.encoding} of shape {layout.shape} with planes {list(layout.planes)}"
        )
    if out._shared_planes:
        raise ArgumentError(
            f"out is one entry of a stack, whose other entries use its {out._shared_planes[0]} "
            "too; quantize the whole stack at once"
        )
    return {
        name: operands.check_out(out.planes[name], extent, f"plane {name} of out")
        for name, extent in layout.planes.items()
    }


def dequantize(
    w: QuantizedTensor | PreparedWeight,
    dtype: Any = None,
    *,
    backend: str | Backend | None = None,
    out: Any = None,
) -> Array:
    """Decodes a tensor to floats. `dtype` defaults to that of `out`, or else to `w.dtype`."""
    backend, buffers = operands.weight(w, backend)
    call = Call(backend, {**operands.prefixed("w", buffers), **operands.adopted(out=out)})
    dtype = operands.result_dtype(dtype, w.dtype, out)
    request = call.request("dequantize", {"w": w.layout}, dtype=dtype)
    extent = request.operands["out"]
    target = operands.checked_out(out, extent)
    call.require(request)

    planes = call.dense_all((unprepare(w) if isinstance(w, PreparedWeight) else w).planes)
    result = call.target(extent, target, planes.values())
    call.run(request, planes, {"out": result})
    home = w._home if isinstance(w, PreparedWeight) else operands.home(buffers)
    result = call.deliver(result, target, home)
    return result if out is None else out
