"""The model: Llama's graph, which Mistral, Qwen2 and Qwen3 share. spec/model.yaml states it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from samebits import arrays, nn
from samebits.arrays import Array, striding
from samebits.backend import Backend
from samebits.model.config import Config
from samebits.model.layers import Embeddings, Linears
from samebits.ops import recording


class Batch(NamedTuple):
    """Some tokens of each of several sequences, end to end, on the device."""

    rows: dict[str, Array]
    """Each token's row of the embeddings, as it is stored."""
    positions: Array
    slots: Array
    page_table: Array
    q_lengths: Array
    k_lengths: Array
    rotary_table: Array


class Block(NamedTuple):
    attention_norm: Array
    qkv: Linears
    q_norm: Array | None
    k_norm: Array | None
    window: int | None
    output: Linears
    mlp_norm: Array
    gate_up: Linears
    down: Linears


@dataclass(frozen=True)
class Transformer:
    config: Config
    backend: Backend
    embeddings: Embeddings
    blocks: Sequence[Block]
    norm: Array
    head: Linears

    def hidden(self, batch: Batch, caches: Sequence[Array], x: Array) -> None:
        """Fills x with each token's last hidden state, and the caches with its keys and values."""
        before = self.embeddings.decode(batch.rows, self.backend)
        for block, cache in zip(self.blocks, caches, strict=True):
            attended = self._attention(
                block, self._norm(before, block.attention_norm), batch, cache
            )
            middle = nn.add(before, attended, backend=self.backend)
            change = self._mlp(block, self._norm(middle, block.mlp_norm))
            before = nn.add(middle, change, backend=self.backend, out=x)
            recording.recycle()  # Only x outlives a block.

    def logits(self, x: Array) -> Array:
        (logits,) = self.head(self._norm(x, self.norm))
        return logits

    def _attention(self, block: Block, x: Array, batch: Batch, cache: Array) -> Array:
        q, k, v = map(self._heads, block.qkv(x))
        if self.config.norms_heads:
            q, k = self._norm(q, block.q_norm), self._norm(k, block.k_norm)
        turn = batch.positions, batch.rotary_table, self.config.interleaved
        q, k = (nn.rotary(each, *turn, backend=self.backend) for each in (q, k))
        nn.write_cache(cache, k, v, batch.slots, backend=self.backend)
        sequences = batch.page_table, batch.q_lengths, batch.k_lengths
        y = nn.paged_attention(q, cache, *sequences, window=block.window, backend=self.backend)
        (y,) = block.output(striding.reshape(y, (y.shape[0], y.shape[1] * y.shape[2])))
        return y

    def _mlp(self, block: Block, x: Array) -> Array:
        gate, up = block.gate_up(x)
        (y,) = block.down(nn.silu_mul(gate, up, backend=self.backend))
        return y

    def _norm(self, x: Array, weight: Array) -> Array:
        return nn.rms_norm(x, weight, self.config.eps, backend=self.backend)

    def _heads(self, x: Array) -> Array:
        (tokens, width), size = x.shape, self.config.head_size
        return arrays.view(x, (tokens, width // size, size), (arrays.strides(x)[0], size, 1))
