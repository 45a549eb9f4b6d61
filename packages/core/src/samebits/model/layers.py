"""The two kinds of layer that hold quantized weights."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from samebits import arrays, nn
from samebits.arrays import Array, HostArray, dtypes
from samebits.backend import Backend
from samebits.formats.layout import Layout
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


class Linears:
    """Layers that take the same input, such as Q, K and V."""

    def __init__(self, products: Sequence[Product], call: Call, dtype: str) -> None:
        self._products, self._backend, self._dtype = products, call.backend, dtype

    def __call__(self, x: Array) -> list[Array]:
        """Each layer's result. It may be a view of a wider array."""
        results = []
        for weight, widths, bias, lora in self._products:
            y = matmul(x, weight, bias, dtype=self._dtype)
            if lora is not None:
                y = nn.add(y, self._adapter(x, *lora), backend=self._backend)
            for index, width in enumerate(widths):
                steps, start = (sum(widths), 1), sum(widths[:index])
                results.append(arrays.view(y, (x.shape[0], width), steps, start))
        return results

    def _adapter(self, x: Array, a: Array, b: Array) -> Array:
        return nn.linear(nn.linear(x, a, backend=self._backend), b, backend=self._backend)
