"""A Llama of transformers with generated weights, a step of decoding, and a step of QLoRA."""

import importlib
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from samebits.torch import Linear, joining, reproducible

DTYPE = torch.bfloat16
# A 4-bit weight's own error is about a tenth.
_LARGEST_ERROR = 0.2


def build(contender: str, sizes: dict[str, int], device: torch.device) -> Any:
    """Every contender gets the same floats, a block at a time. All blocks have equal ones."""
    name, _, mode = contender.partition(" ")
    config = transformers.LlamaConfig(**sizes, tie_word_embeddings=False)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=DTYPE)
    body, generator = model.model, torch.Generator(device)
    model.requires_grad_(False)
    model.is_loaded_in_4bit = name == "bitsandbytes"  # peft chooses its wrapper by this.
    body.rotary_emb = type(body.rotary_emb)(config).to(device)
    for index, part in enumerate((body.embed_tokens, body.norm, model.lm_head, *body.layers)):
        generator.manual_seed(min(index, 3))
        for weight in part.to_empty(device=device).parameters():
            if weight.ndim == 1:
                weight.fill_(1)
            else:
                weight.normal_(0, config.initializer_range, generator=generator)
        for path, layer in list(part.named_modules()):
            if path and isinstance(layer, nn.Linear):
                part.set_submodule(path, _checked(_convert(name, layer), layer))
    if mode:
        reproducible.swap(model, name, fold=True)
    joining.update(model)  # As the loaders do.
    return model.eval()


def _convert(name: str, layer: nn.Linear) -> nn.Module:
    if name == "bf16":
        return layer
    if name == "bitsandbytes":
        bnb = importlib.import_module("bitsandbytes").nn
        settings = {"quant_type": "nf4", "compress_statistics": True}
        sizes = layer.in_features, layer.out_features
        new = bnb.Linear4bit(*sizes, False, DTYPE, device="meta", **settings)
        new.weight = bnb.Params4bit(layer.weight.data, **settings).to(layer.weight.device)
        return new
    return Linear.from_linear(layer, "nf4", backend=name, fold=True, nested=True)


def _checked(new: nn.Module, old: nn.Linear) -> nn.Module:
    x = torch.randn_like(old.weight[:1])
    exact = old(x).float()
    error = float((new(x) - exact).norm() / exact.norm())
    if not error < _LARGEST_ERROR:
        raise RuntimeError(f"a layer is off by {error:.2f}, so the model is not timed")
    return new


class Decoder:
    """transformers' forward pass on its static cache.

    All state is on the device, so that a graph of `step` goes on from token to token.
    """

    def __init__(self, model: Any, batch: int, length: int) -> None:
        self._model, self._first = model, torch.arange(batch, device=model.device)[:, None]
        self._tokens = self._first.clone()
        self._cache = transformers.StaticCache(config=model.config, max_cache_len=length)

    def restart(self) -> None:
        self._tokens.copy_(self._first)
        self._cache.reset()

    @torch.no_grad()
    def step(self) -> Tensor:
        """The logits, a row for each sequence."""
        logits = self._model(self._tokens, past_key_values=self._cache).logits[:, 0]
        self._tokens.copy_(logits.argmax(-1, keepdim=True))
        return logits


class Trainer:
    """LoRA of rank 16 on every layer of the blocks, with checkpointing, autocast and AdamW.

    Nothing is left on the model after `end`.
    """

    def __init__(self, model: Any, tokens: int) -> None:
        import peft

        model.gradient_checkpointing_enable({"use_reentrant": False})
        lora = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
        torch.manual_seed(0)
        self._model: Any = peft.get_peft_model(model, lora).train()
        self._ids = torch.randint(model.config.vocab_size, (1, tokens), device=model.device)
        trained = [each for each in self._model.parameters() if each.requires_grad]
        self._optimizer = torch.optim.AdamW(trained, 1e-4, fused=True)

    def step(self) -> Tensor:
        """The loss."""
        with torch.autocast(self._ids.device.type, DTYPE):
            loss = self._model(input_ids=self._ids, labels=self._ids, use_cache=False).loss
        loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        return loss.detach()

    def end(self) -> None:
        model = self._model.unload().eval()
        model.gradient_checkpointing_disable()
        model.disable_input_require_grads()
