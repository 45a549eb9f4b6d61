"""The two kinds of layer that hold quantized weights."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from samebits import arrays, nn
from samebits.arrays import Array, HostArray, dtypes
from samebits.backend import Backend
from samebits.formats.layout import Layout
from samebits.ops import fused
from samebits.ops.call import Call
from samebits.ops.matmul import matmul
from samebits.ops.quantize import dequantize
from samebits.ops.tensor import PreparedWeight, QuantizedTensor


def rounded(values: HostArray, dtype: str) -> HostArray:
    """Rounded once, since f32 holds every float that a file can have."""
    if arrays.dtype(values) == dtype:
        return values
    with np.errstate(all="ignore"):
        return values.astype(np.float32).astype(dtypes.numpy_dtype(dtype))


class Embeddings:
    """The table stays on the host, and only the rows that are looked up go to the device."""

    def __init__(self, table: QuantizedTensor | HostArray, dtype: str) -> None:
        """A quantized table must have byte rows."""
        self._table, self._dtype = table, dtype

    def rows(self, ids: HostArray) -> dict[str, HostArray]:
        if isinstance(self._table, QuantizedTensor):
            return {name: plane[ids] for name, plane in self._table.planes.items()}
        return {"floats": rounded(self._table[ids], self._dtype)}

    def decode(self, rows: dict[str, Array], backend: Backend) -> Array:
        """Floats, from what `rows` gave, once that is on the device."""
        if not isinstance(table := self._table, QuantizedTensor):
            return rows["floats"]
        shape = next(iter(rows.values())).shape[0], table.shape[1]
        w = QuantizedTensor(Layout.of(table.layout.encoding, shape), self._dtype, rows)
        return dequantize(w, backend=backend)


class Product(NamedTuple):
    """One matmul, for one layer or for several whose rows have been joined."""

    weight: PreparedWeight
    widths: Sequence[int]
    bias: Array | None
    lora: tuple[Array, Array] | None


class Norm(NamedTuple):
    weight: Array
    eps: float


class Linears:
    """Layers that take the same input, such as Q, K and V. Their results may be views."""

    def __init__(self, products: Sequence[Product], call: Call, dtype: str) -> None:
        self._products, self._call, self._backend = products, call, call.backend
        self._dtype = dtype
        # An adapter needs the floats, which a fused matmul never stores.
        self._fuses = all(fused.takes(each.weight) and each.lora is None for each in products)

    def __call__(self, x: Array) -> list[Array]:
        """Each layer's result."""
        return self._apart([self._multiply(x, each) for each in self._products])

    def normed(self, x: Array, change: Array | None, norm: Norm) -> tuple[Array, list[Array]]:
        """x + change, and the results for the norm of that."""
        if change is not None and self._fuses:
            made = self._fused("normed_matmul", x=x, change=change, **norm._asdict())
            return made[0]["sum"], self._apart([each["out"] for each in made])
        x = x if change is None else nn.add(x, change, backend=self._backend)
        return x, self(nn.rms_norm(x, *norm, backend=self._backend))

    def gated(self, gate: Array, up: Array) -> list[Array]:
        """The results for silu_mul(gate, up)."""
        if self._fuses:
            return self._apart([each["out"] for each in self._fused("gated_matmul", x=gate, up=up)])
        return self(nn.silu_mul(gate, up, backend=self._backend))

    def joining(self, count: int) -> "Linears":
        """The same, but with one result for the first so many layers, if they share a matmul."""
        first, *rest = self._products
        if len(first.widths) >= count:
            first = first._replace(widths=[sum(first.widths[:count]), *first.widths[count:]])
        return Linears([first, *rest], self._call, self._dtype)

    def _fused(self, op: str, **arguments: Any) -> list[dict[str, Array]]:
        return [
            fused.fused_matmul(op, self._call, each.weight, bias=each.bias, **arguments)
            for each in self._products
        ]

    def _multiply(self, x: Array, product: Product) -> Array:
        y = matmul(x, product.weight, product.bias, dtype=self._dtype)
        if product.lora is None:
            return y
        for weight in product.lora:
            x = nn.linear(x, weight, backend=self._backend)
        return nn.add(y, x, backend=self._backend)

    def _apart(self, results: Sequence[Array]) -> list[Array]:
        return [
            part
            for y, product in zip(results, self._products, strict=True)
            for part in split(y, product.widths)
        ]


def split(x: Array, sizes: Sequence[int]) -> list[Array]:
    """Views of x, cut along its second dimension."""
    (rows, _, *rest), steps = x.shape, arrays.strides(x)
    starts = itertools.accumulate(sizes, initial=0)
    return [
        arrays.view(x, (rows, size, *rest), steps, start * steps[1])
        for size, start in zip(sizes, starts, strict=False)
    ]
