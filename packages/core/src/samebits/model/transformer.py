"""The model: Llama's graph, which Mistral, Qwen2 and Qwen3 share. spec/model.yaml states it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from samebits import arrays, nn
from samebits.arrays import Array, striding
from samebits.backend import Backend
from samebits.model.config import Config
from samebits.model.layers import Embeddings, Linears, Norm, split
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
    attention_norm: Norm
    qkv: Linears
    """It may give q and k as one array, which is then rotated in one call."""
    head_norms: tuple[Norm, Norm] | None
    window: int | None
    output: Linears
    mlp_norm: Norm
    gate_up: Linears
    down: Linears


@dataclass(frozen=True)
class Transformer:
    config: Config
    backend: Backend
    embeddings: Embeddings
    blocks: Sequence[Block]
    norm: Norm
    head: Linears

    def hidden(self, batch: Batch, caches: Sequence[Array], caches_only: bool = False) -> Array:
        """Gives each token's last hidden state, and puts its keys and values into the caches."""
        # Each half of a block leaves its change of x for the next to add, along with its norm.
        x, change = self.embeddings.decode(batch.rows, self.backend), None
        for block, cache in zip(self.blocks, caches, strict=True):
            x, q = self._fill_cache(block, x, change, batch, cache)
            if caches_only and block is self.blocks[-1]:
                return None
            x, change = self._mlp(block, x, self._attend(block, q, batch, cache))
            recording.recycle()
        return nn.add(x, change, backend=self.backend)

    def logits(self, x: Array) -> Array:
        (logits,) = self.head(nn.rms_norm(x, *self.norm, backend=self.backend))
        return logits

    def _fill_cache(
        self, block: Block, x: Array, change: Array | None, batch: Batch, cache: Array
    ) -> tuple[Array, Array]:
        """Gives x + change, and q."""
        x, qkv = block.qkv.normed(x, change, block.attention_norm)
        *qk, v = map(self._heads, qkv)
        if block.head_norms is not None:
            pairs = zip(qk, block.head_norms, strict=True)
            qk = [nn.rms_norm(each, *norm, backend=self.backend) for each, norm in pairs]
        rotary = batch.positions, batch.rotary_table, self.config.interleaved
        qk = [nn.rotary(each, *rotary, backend=self.backend) for each in qk]
        q, k = qk if len(qk) == 2 else split(qk[0], (self.config.heads, self.config.key_heads))
        nn.write_cache(cache, k, v, batch.slots, backend=self.backend)
        return x, q

    def _attend(self, block: Block, q: Array, batch: Batch, cache: Array) -> Array:
        sequences = batch.page_table, batch.q_lengths, batch.k_lengths
        y = nn.paged_attention(q, cache, *sequences, window=block.window, backend=self.backend)
        (change,) = block.output(striding.reshape(y, (y.shape[0], y.shape[1] * y.shape[2])))
        return change

    def _mlp(self, block: Block, x: Array, change: Array) -> tuple[Array, Array]:
        x, (gate, up) = block.gate_up.normed(x, change, block.mlp_norm)
        (change,) = block.down.gated(gate, up)
        return x, change

    def _heads(self, x: Array) -> Array:
        (tokens, width), size = x.shape, self.config.head_size
        return arrays.view(x, (tokens, width // size, size), (arrays.strides(x)[0], size, 1))
