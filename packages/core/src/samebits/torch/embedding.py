"""A table of embeddings that stays packed, as a GGUF has it."""

import json

import torch
from torch import Tensor, nn

import samebits as sb
from samebits.formats.layout import Layout
from samebits.torch import ops, placeholder
from samebits.torch.held import as_tensor


def take_rows(w: sb.QuantizedTensor, rows: Tensor) -> sb.QuantizedTensor:
    planes = {name: as_tensor(plane)[rows] for name, plane in w.planes.items()}
    return sb.QuantizedTensor(
        Layout.of(w.layout.encoding, (len(rows), w.shape[1])), w.dtype, planes
    )


class Embedding(nn.Embedding):
    """It decodes only the rows that are asked for. `w` must have byte rows."""

    _like: Tensor
    _tied_to: str | None = None
    """As for `Linear`."""
    padding_idx = max_norm = None
    norm_type, scale_grad_by_freq, sparse = 2.0, False, False

    def __init__(
        self, w: sb.QuantizedTensor, dtype: torch.dtype, padding_idx: int | None = None
    ) -> None:
        nn.Module.__init__(self)
        self.padding_idx = padding_idx
        self.num_embeddings, self.embedding_dim = w.shape
        self.format, self._params = w.format, json.dumps(dict(w.params))
        self._planes = {name: f"{w.format}_{name}" for name in w.planes}
        for name, key in self._planes.items():
            self.register_buffer(key, as_tensor(w.planes[name]))
        self.register_buffer("_like", torch.empty(0, dtype=dtype), persistent=False)

    @property
    def weight(self) -> Tensor:
        shape = self.num_embeddings, self.embedding_dim
        return placeholder.of(self, shape, self._like.dtype, self._like.device)

    @weight.setter
    def weight(self, value: Tensor) -> None:
        placeholder.check_own(self, value)

    def quantized_weight(self) -> sb.QuantizedTensor:
        planes = {name: self.get_buffer(key).clone() for name, key in self._planes.items()}
        shape, params = (self.num_embeddings, self.embedding_dim), json.loads(self._params)
        return sb.QuantizedTensor.from_planes(self.format, shape, planes, **params)

    def _floats(self, dtype: torch.dtype) -> Tensor:
        return as_tensor(sb.dequantize(self.quantized_weight(), dtype))

    def forward(self, input: Tensor) -> Tensor:
        planes = [
            getattr(self, key).index_select(0, input.flatten()) for key in self._planes.values()
        ]
        shape = [input.numel(), self.embedding_dim]
        rows = ops.dequantize(planes, shape, self._like.dtype, self.format, self._params)
        return rows.unflatten(0, input.shape) if input.ndim else rows[0]

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, {self.format}"
