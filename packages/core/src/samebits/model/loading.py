"""Puts a model's weights on a device, a few tensors at a time."""

import functools
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from samebits.arrays import Array, HostArray
from samebits.errors import OutlierError
from samebits.files import chunks
from samebits.files.checkpoint import Entry, Progress
from samebits.files.faults import blame
from samebits.folding.weight import Folded
from samebits.formats.encoding import Encoding
from samebits.formats.slicing import has_byte_rows
from samebits.model import layers, tensors
from samebits.model.adapter import Lora
from samebits.model.config import Config
from samebits.model.transformer import Block, Transformer
from samebits.ops import fold
from samebits.ops.call import Call
from samebits.ops.prepare import check_weight, prepare_on
from samebits.ops.quantize import dequantize
from samebits.ops.tensor import QuantizedTensor


class _Layer(NamedTuple):
    """On the host."""

    w: QuantizedTensor
    tiles: Folded | None
    bias: HostArray | None
    lora: Lora | None

    def can_precede(self, other: "_Layer") -> bool:
        plain = all(each.tiles is not None and each.lora is None for each in (self, other))
        return (
            plain and (self.bias is None) == (other.bias is None) and fold.can_join(self.w, other.w)
        )


class Loader:
    def __init__(
        self,
        entries: Mapping[str, Entry],
        adapters: Mapping[str, Lora],
        call: Call,
        dtype: str,
        folds: bool,
    ) -> None:
        self._entries, self._adapters, self._call = entries, adapters, call
        self._dtype, self._folds = dtype, folds
        self._unfolded: list[str] = []
        # A tied head is the entry that was read just before, and may have taken long to quantize.
        self._read_last = functools.lru_cache(1)(lambda read: read())

    def transformer(self, config: Config, progress: Progress | None) -> Transformer:
        blocks, count = [], len(config.windows)
        for index, window in enumerate(config.windows):
            if progress is not None:
                progress(index, count, f"block {index}")
            blocks.append(self._block(f"blk.{index}.", window, config))
        embeddings, head = self._embeddings(), self._linears("output", dtype="float32")
        norm = self._norm("output_norm", config)
        if self._unfolded:
            warnings.warn(
                f"{len(self._unfolded)} weights have outliers and are not folded, such as "
                f"{self._unfolded[0]}",
                stacklevel=4,
            )
        return Transformer(config, self._call.backend, embeddings, blocks, norm, head)

    def _block(self, prefix: str, window: int | None, config: Config) -> Block:
        def linears(*names: str) -> layers.Linears:
            return self._linears(*(prefix + name for name in names), dtype=self._dtype)

        def norm(name: str) -> layers.Norm:
            return self._norm(prefix + name, config)

        qkv = linears("attn_q", "attn_k", "attn_v")
        return Block(
            attention_norm=norm("attn_norm"),
            qkv=qkv if config.norms_heads else qkv.joining(2),
            head_norms=(norm("attn_q_norm"), norm("attn_k_norm")) if config.norms_heads else None,
            window=window,
            output=linears("attn_output"),
            mlp_norm=norm("ffn_norm"),
            gate_up=linears("ffn_gate", "ffn_up"),
            down=linears("ffn_down"),
        )

    def _read(self, name: str) -> Any:
        entry = self._entries[name]
        with blame(entry.file, entry.former_name):
            return self._read_last(entry.read)

    def _floats(self, name: str) -> HostArray | None:
        if name not in self._entries:
            return None
        if isinstance(value := self._read(name), QuantizedTensor):
            return dequantize(value, self._dtype, backend=self._call.backend)
        return layers.rounded(value, self._dtype)

    def _norm(self, name: str, config: Config) -> layers.Norm:
        return layers.Norm(self._on_device(self._floats(f"{name}.weight")), config.eps)

    def _on_device(self, values: HostArray | None) -> Array | None:
        return None if values is None else self._call.clone(values)

    def _embeddings(self) -> layers.Embeddings:
        table = self._read(tensors.EMBEDDINGS)
        if isinstance(table, QuantizedTensor) and not has_byte_rows(table.layout):
            table = self._floats(tensors.EMBEDDINGS)
        return layers.Embeddings(table, self._dtype)

    def _linears(self, *names: str, dtype: str) -> layers.Linears:
        groups: list[list[_Layer]] = []
        for layer in map(self._layer, names):
            if groups and groups[-1][-1].can_precede(layer):
                groups[-1].append(layer)
            else:
                groups.append([layer])
        return layers.Linears([self._product(group) for group in groups], self._call, dtype)

    def _layer(self, name: str) -> _Layer:
        """Reads a layer, and folds it as the rule model.folding says."""
        entry, w, tiles = self._entries[f"{name}.weight"], self._read(f"{name}.weight"), None
        has_matmul = w.layout.encoding.format.matmul is not None
        with blame(entry.file, entry.former_name):
            check_weight(w, fold=self._folds or not has_matmul)
            try:
                if self._folds or not has_matmul:
                    tiles = fold.fold_on_host(self._call, w, check=True)
            except OutlierError:
                self._unfolded.append(str(entry.former_name))
            if tiles is None and not has_matmul:
                floats = dequantize(w, "float32", backend=self._call.backend)
                w = chunks.encode(floats, Encoding.of(tensors.USUAL_FORMAT, {}), self._call.backend)
        return _Layer(w, tiles, self._floats(f"{name}.bias"), self._adapters.get(f"{name}.weight"))

    def _product(self, group: list[_Layer]) -> layers.Product:
        first, widths = group[0], [each.w.shape[0] for each in group]
        if tiles := [each.tiles for each in group if each.tiles is not None]:
            weight: Any = fold.join(self._call, first.w, sum(widths), tiles)
        else:
            weight = prepare_on(self._call, first.w, share=False)
        biases = [each.bias for each in group if each.bias is not None]
        bias = self._on_device(np.concatenate(biases) if biases else None)
        lora = first.lora and (self._on_device(first.lora.a), self._on_device(first.lora.b))
        return layers.Product(weight, widths, bias, lora)
