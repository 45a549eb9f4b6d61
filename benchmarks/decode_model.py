"""A Llama with generated weights, and one step of greedy decoding that a CUDA graph can hold."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from samebits.torch import Linear

LLAMA_3_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
TINY = dict(zip(LLAMA_3_8B, (64, 128, 256, 2, 4, 2), strict=True))
DTYPE = torch.bfloat16
# A 4-bit weight's own error is about a tenth.
_LARGEST_ERROR = 0.2
# Finite, so that no attention kernel meets a tile of nothing but infinities.
_MASKED = -30000.0


def build(contender: str, sizes: dict[str, int], device: torch.device) -> Any:
    """Every contender gets the same floats, a block at a time. The head stays bf16."""
    config = transformers.LlamaConfig(**sizes, tie_word_embeddings=False)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=DTYPE)
    body, generator = model.model, torch.Generator(device).manual_seed(0)
    model.requires_grad_(False)
    body.rotary_emb = type(body.rotary_emb)(config).to(device)
    for part in (body.embed_tokens, body.norm, model.lm_head, *body.layers):
        for weight in part.to_empty(device=device).parameters():
            if weight.ndim == 1:
                weight.fill_(1)
            else:
                weight.normal_(0, config.initializer_range, generator=generator)
        for name, layer in list(part.named_modules()):
            if name and isinstance(layer, nn.Linear):
                part.set_submodule(name, _checked(_convert(contender, layer), layer))
    return model.eval()


def _convert(contender: str, layer: nn.Linear) -> nn.Module:
    if contender == "bf16":
        return layer
    if contender == "bitsandbytes":
        bnb = importlib.import_module("bitsandbytes").nn
        settings = {"quant_type": "nf4", "compress_statistics": False}
        sizes = layer.in_features, layer.out_features
        new = bnb.Linear4bit(*sizes, False, DTYPE, device="meta", **settings)
        new.weight = bnb.Params4bit(layer.weight.data, **settings).to(layer.weight.device)
        return new
    format, _, backend = contender.partition(":")
    return Linear.from_linear(layer, format, backend=backend or None)


def _checked(new: nn.Module, old: nn.Linear) -> nn.Module:
    x = torch.randn_like(old.weight[:1])
    exact = old(x).float()
    error = float((new(x) - exact).norm() / exact.norm())
    if not error < _LARGEST_ERROR:
        raise RuntimeError(f"a layer is off by {error:.2f}, so the model is not timed")
    return new


class Decoder:
    """transformers' forward pass on its static cache. Attention reads all of that, at any position.

    All state is on the device, so that a graph of `step` goes on from token to token.
    """

    def __init__(self, model: Any, batch: int, length: int) -> None:
        self._model, device = model, model.lm_head.weight.device
        self._places = torch.arange(length, device=device)
        self._first = torch.arange(batch, device=device)[:, None]
        self._tokens, self._position = self._first.clone(), torch.zeros_like(self._first[:1])
        self._cache = self._new_cache(batch, length)

    def restart(self) -> None:
        self._tokens.copy_(self._first)
        self._position.zero_()
        self._clear_cache()

    def step(self) -> Tensor:
        """The logits, a row for each sequence."""
        mask = (self._places > self._position[0]).to(DTYPE) * _MASKED
        logits = self._logits(mask.repeat(len(self._tokens), 1, 1, 1))
        self._tokens.copy_(logits.argmax(-1, keepdim=True))
        self._position.add_(1)
        return logits

    def _new_cache(self, batch: int, length: int) -> Any:
        return transformers.StaticCache(config=self._model.config, max_cache_len=length)

    def _clear_cache(self) -> None:
        self._cache.reset()

    def _logits(self, mask: Tensor) -> Tensor:
        inputs = {"attention_mask": mask, "position_ids": self._position}
        return self._model(self._tokens, past_key_values=self._cache, **inputs).logits[:, 0]


class FusedDecoder(Decoder):
    """The same linear layers, with the norms, rotary and activation between them compiled."""

    def _new_cache(self, batch: int, length: int) -> Tensor:
        config = self._model.config
        shape = (config.num_hidden_layers, 2, batch, config.num_key_value_heads, length)
        return self._places.new_zeros((*shape, config.head_dim), dtype=DTYPE)

    def _clear_cache(self) -> None:
        self._cache.zero_()

    def _logits(self, mask: Tensor) -> Tensor:
        body, epsilon = self._model.model, self._model.config.rms_norm_eps
        add_and_norm, rotate, gate = map(_compiled, (_add_and_norm, _rotate, _gate))
        change = body.embed_tokens(self._tokens[:, 0])
        total = torch.zeros_like(change)
        cos, sin = body.rotary_emb(total, self._position)
        mask = mask.repeat(1, 1, body.layers[0].self_attn.num_key_value_groups, 1)
        for block, cache in zip(body.layers, self._cache, strict=True):
            attention, mlp = block.self_attn, block.mlp
            total, x = add_and_norm(total, change, block.input_layernorm.weight, epsilon)
            q, new = rotate(attention.q_proj(x), attention.k_proj(x), attention.v_proj(x), cos, sin)
            cache.index_copy_(3, self._position[0], new)
            mixed = nn.functional.scaled_dot_product_attention(q, cache[0], cache[1], mask)
            change = attention.o_proj(mixed.flatten(1))
            total, x = add_and_norm(total, change, block.post_attention_layernorm.weight, epsilon)
            change = mlp.down_proj(gate(mlp.gate_proj(x), mlp.up_proj(x)))
        return self._model.lm_head(add_and_norm(total, change, body.norm.weight, epsilon)[1])


@functools.cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Without tuning, which could give two contenders different kernels."""
    options: dict[str, Any] = {"triton.autotune_pointwise": False}
    return torch.compile(function, dynamic=False, options=options)


def _add_and_norm(total: Tensor, change: Tensor, weight: Tensor, epsilon: float) -> Any:
    total = total + change
    wide = total.float()
    normal = wide * (wide.square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return total, weight * normal.to(DTYPE)


def _rotate(q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor) -> Any:
    """The heads that share a key become its queries, so that the cache need not be repeated."""
    size = cos.shape[-1]
    q, k, v = (each.reshape(len(each), v.shape[1] // size, -1, size) for each in (q, k, v))
    sin = torch.where(torch.arange(size, device=sin.device) < size // 2, -sin, sin)
    q, k = (each * cos + each.roll(size // 2, -1) * sin for each in (q, k))
    return q, torch.stack([k, v])


def _gate(gate: Tensor, up: Tensor) -> Tensor:
    return nn.functional.silu(gate) * up


DECODERS = {"stock": Decoder, "fused": FusedDecoder}
