"""The products of a folded weight."""

import math
from collections.abc import Hashable
from typing import Any

import numpy as np

from samebits import arrays
from samebits.arrays import Array, Extent, dtypes, striding
from samebits.backend import Backend, Buffers, Layout, Request
from samebits.errors import ArgumentError, DTypeError, ShapeError
from samebits.ops import operands, shortcuts, stacked
from samebits.ops.call import Call
from samebits.ops.fold import PLANES, FoldedActivations, FoldedWeight
from samebits.ops.tensor import PreparedWeight, QuantizedTensor

_Backend = str | Backend | None


class _Product:
    """One call's operands, and the way from them to its result."""

    def __init__(self, x: Any, w: FoldedWeight, backend: _Backend, out: Any, **others: Any) -> None:
        backend, weight = operands.weight(w, backend)
        self._w, self._out, self.others = w, out, operands.adopted(**others)
        if isinstance(x, QuantizedTensor):
            raise ArgumentError(
                f"x is {x.layout.encoding}; a folded weight needs floats or fold_activations(x)"
            )
        if isinstance(x, FoldedActivations):
            operands.check_columns_stay(w)
            self.x_buffers, self.x = operands.prefixed("x", x.planes), Extent(x.shape, x.dtype)
        else:
            self.x_buffers = {"x": arrays.adopt(x, "x")}
            self.x = arrays.extent(self.x_buffers["x"])
            dtypes.float_name(self.x.dtype, "the dtype of x")
        given = self.x_buffers | operands.prefixed("w", weight) | self.others
        self.call = Call(backend, given | operands.adopted(out=out))
        self.described: dict[str, Any] = {"w": w.layout, "x": self.x}
        self.described |= {name: arrays.extent(each) for name, each in self.others.items()}

    def dtype(self, given: Any) -> Any:
        return operands.result_dtype(given, self.x.dtype, self._out)

    def start(self, request: Request, extent: Extent) -> tuple[dict[str, Array], Array]:
        """The dense inputs beside the weight, and where the result goes."""
        self._target = operands.checked_out(self._out, extent)
        self.call.require(request)
        inputs, groups = self.x_buffers | self.others, self._w._groups
        if groups is not None and groups.moves_columns:
            matrix, inputs["x"] = self.call.matrix(inputs["x"]), self.call.alloc(self.x)
            ordered = striding.reshape(inputs["x"], tuple(matrix.shape))
            self.call.copy(matrix, ordered, self._w._buffers["columns"])
        inputs = self.call.dense_all(inputs)
        if "x.codes" in inputs:
            self._check_planes(inputs)
        return inputs, self.call.target(extent, self._target, inputs.values())

    def _check_planes(self, inputs: dict[str, Array]) -> None:
        """Kernels trust their extents, and load the codes 16 bytes at a time."""
        wanted = self.call.request("fold_activations", {"x": self.x}).operands
        if any(arrays.extent(inputs[f"x.{name}"]) != wanted[name] for name in PLANES):
            raise ShapeError(
                f"the planes of x are not those of fold_activations for {self.x.shape}"
            )
        if arrays.address(inputs["x.codes"]) % arrays.ALIGNMENT:
            inputs["x.codes"] = self.call.clone(inputs["x.codes"])

    def finish(self, result: Array) -> Array:
        result = self.call.deliver(result, self._target, operands.home(self.x_buffers))
        return result if self._out is None else self._out

    def run(self, request: Request, weight: Buffers) -> Array:
        inputs, result = self.start(request, request.operands["out"])
        self.call.run(request, {**weight, **inputs}, {"out": result})
        return self.finish(result)


def matmul(
    x: Any, w: FoldedWeight, bias: Any, dtype: Any, backend: _Backend, out: Any, key: Hashable
) -> Array:
    """`samebits.matmul` for a folded weight. `key` is the call's `shortcuts.key`."""
    product = _Product(x, w, backend, out, bias=bias)
    if len(w.shape) > 2:
        return _stack(product, w, product.dtype(dtype))
    call = product.call
    request = call.request("folded_matmul", product.described, dtype=product.dtype(dtype))
    call.require(request)
    if key is not None and (known := shortcuts.make(call, request, x, w, bias)):
        shortcuts.keep(w, key, known)
        return known(operands.present(x=x, bias=bias))
    return product.run(request, w._buffers)


def _stack(product: _Product, w: FoldedWeight, dtype: Any) -> Array:
    """matmul.stacks."""
    described = product.described | {"w": Layout.of(w.layout.encoding, w.shape[-2:])}
    described |= stacked.one_input(product.described)
    request = product.call.request("folded_matmul", described, dtype=dtype)
    one, x_stack = request.operands["out"], product.x.shape[:-2]
    extent = Extent(stacked.result_shape(product.x.shape, w.shape), one.dtype)
    inputs, result = product.start(request, extent)
    bias = inputs.pop("bias", None)
    numbers = (np.arange(math.prod(shape)).reshape(shape) for shape in (x_stack, w.shape[:-2]))
    for index, (i, j) in enumerate(np.broadcast(*numbers) if 0 not in extent.shape else ()):
        own = {name: striding.entry(each, len(x_stack), int(i)) for name, each in inputs.items()}
        if bias is not None:
            own["bias"] = striding.entry(bias, len(bias.shape) - 1, int(j))
        out = striding.entry(result, len(extent.shape) - len(one.shape), index)
        product.call.run(request, {**w._parts[j], **product.call.dense_all(own)}, {"out": out})
    return product.finish(result)


def integer_sums(x: Any, w: FoldedWeight, *, backend: _Backend = None) -> Array:
    """The operation folded_sums: the int32 sums of a folded matmul, before they are scaled."""
    product = _Product(x, w, backend, None)
    return product.run(product.call.request("folded_sums", product.described), w._buffers)


def grouped_matmul(
    x: Any,
    w: PreparedWeight,
    experts: Any,
    bias: Any = None,
    dtype: Any = None,
    *,
    backend: _Backend = None,
    out: Any = None,
) -> Array:
    """Multiplies each of M tokens by the T experts that it has chosen.

    w is a folded stack of [E, N, K], and `experts` is int32 [M, T]. x is [M, K], or [M, T, K] with
    a row for each choice, and the result is [M, T, N]. The bias is [E, N] or [N]. An index out of
    range gives NaN. The host reads no index, so a CUDA graph can capture the call.
    """
    if not isinstance(w, FoldedWeight):
        raise DTypeError(f"w is {w!r:.80}; expected a stack from prepare(w, fold=True)")
    if len(w.shape) != 3:
        raise ShapeError(f"w has shape {w.shape}; expected a stack of E matrices of N rows by K")
    product = _Product(x, w, backend, out, experts=arrays.adopt(experts, "experts"), bias=bias)
    shape, routes = product.x.shape, product.described["experts"].shape
    if len(routes) == 2 and shape not in ((routes[0], w.shape[2]), (*routes, w.shape[2])):
        raise ShapeError(
            f"x has shape {shape}; expected {(routes[0], w.shape[2])} or {(*routes, w.shape[2])}"
        )
    described = product.described | {"x": Extent(striding.as_matrix(shape), product.x.dtype)}
    if bias is not None and described["bias"].shape == w.shape[1:2]:
        shared = product.others["bias"]
        product.others["bias"] = arrays.view(shared, w.shape[:2], (0, *arrays.strides(shared)))
        described["bias"] = arrays.extent(product.others["bias"])
    request = product.call.request("grouped_matmul", described, dtype=product.dtype(dtype))
    return product.run(request, w._buffers)
