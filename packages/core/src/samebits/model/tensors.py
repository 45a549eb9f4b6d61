"""A checkpoint's tensors under llama.cpp's names: those that its model needs, and no others."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from samebits.backend import Backend
from samebits.errors import ArgumentError, FileError
from samebits.files import consistency, jsons, quantize, schemes
from samebits.files.checkpoint import Checkpoint, Entry
from samebits.files.gguf.config import DIVISORS
from samebits.files.schemes import GGUF
from samebits.formats.encoding import Encoding
from samebits.model.config import Config

EMBEDDINGS, HEAD = "token_embd.weight", "output.weight"
USUAL_FORMAT = "q8_0"
# From transformers' names, some of which follow `model.layers.N.`.
_NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{each}_proj": f"attn_{each}" for each in "qkv"},
    **{f"self_attn.{each}_norm": f"attn_{each}_norm" for each in "qk"},
    **{f"mlp.{each}_proj": f"ffn_{each}" for each in ("gate", "up", "down")},
    "self_attn.o_proj": "attn_output",
}
_NAME = re.compile(r"(?:model\.)?(?:layers\.([0-9]+)\.)?(.*)\.(weight|bias)")


def renamed(name: str) -> str:
    """llama.cpp's name for a tensor of transformers. Any other name stays."""
    if (match := _NAME.fullmatch(name)) is None or match[2] not in _NAMES:
        return name
    return f"{f'blk.{match[1]}.' if match[1] else ''}{_NAMES[match[2]]}.{match[3]}"


def shapes(config: Config) -> dict[str, tuple[int, ...]]:
    hidden, inner = config.hidden, config.inner
    queries, keys = config.heads * config.head_size, config.key_heads * config.head_size
    block: dict[str, tuple[int, ...]] = {
        "attn_norm": (hidden,),
        "attn_output": (hidden, queries),
        "attn_q": (queries, hidden),
        "attn_k": (keys, hidden),
        "attn_v": (keys, hidden),
        "ffn_norm": (hidden,),
        "ffn_down": (hidden, inner),
        "ffn_gate": (inner, hidden),
        "ffn_up": (inner, hidden),
    }
    if config.norms_heads:
        block |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), (config.head_size,))
    own = {f"{name}.weight": shape for name, shape in block.items()}
    own |= {f"{name}.bias": block[name][:1] for name in config.biased}
    return {
        **dict.fromkeys((EMBEDDINGS, HEAD), (config.vocabulary, hidden)),
        "output_norm.weight": (hidden,),
        **{f"blk.{i}.{name}": own[name] for i in range(len(config.windows)) for name in own},
    }


def needed(checkpoint: Checkpoint, config: Config) -> dict[str, Entry]:
    """Each keeps its stored name as `former_name`. A tied model may lack the head."""
    wanted, found = shapes(config), dict[str, Entry]()
    for stored, entry in checkpoint._entries.items():
        name, cause = renamed(stored), None
        if name not in wanted:
            is_computed = name == DIVISORS or name.endswith("rotary_emb.inv_freq")
            if is_computed or consistency.changes_nothing(stored, entry):
                continue
            cause = "the model that its config describes would not apply it, and so would be wrong"
        elif name in found:
            cause = f"{found[name].former_name} is the same tensor of the model"
        elif entry.shape != wanted[name]:
            cause = f"its shape is {entry.shape}, and the config needs {wanted[name]}"
        elif not (entry.is_float or entry.encoding):
            cause = f"it is {entry.dtype}; expected floats or a quantized tensor"
        if cause:
            raise FileError(entry.file, stored, cause)
        found[name] = dataclasses.replace(entry, former_name=stored)
    if config.tied and EMBEDDINGS not in found and HEAD in found:
        found[EMBEDDINGS] = found.pop(HEAD)  # safetensors keeps either name of a shared tensor.
    for name in (
        name for name in wanted if name not in found and not (name == HEAD and config.tied)
    ):
        raise FileError(checkpoint._path, name, "the model needs it, and the checkpoint lacks it")
    return found


def quantized(
    checkpoint: Checkpoint,
    config: Config,
    format: str | None,
    params: Mapping[str, Any],
    backend: Backend,
) -> dict[str, Entry]:
    """model.formats. Each tensor is quantized when it is read."""
    entries = needed(checkpoint, config)
    matrices = [name for name, entry in entries.items() if len(entry.shape) == 2]
    packed = next((entry for entry in entries.values() if entry.encoding), None)
    if format is None and params:
        raise ArgumentError(f"{next(iter(params))} is no option of Model, and no format is given")
    if format is not None and packed:
        cause = f"it is {packed.format} already, so it takes no format"
        raise FileError(packed.file, packed.former_name, cause)
    if not packed:
        format = USUAL_FORMAT if format is None else format
        stays = checkpoint.layout == GGUF and jsons.word(format) in schemes.formats(GGUF)
        format, layout = quantize.resolve(format, GGUF if stays else None)
        # A mix goes by these. A Mistral's GGUF calls itself a Llama.
        family = config.family.replace("mistral", "llama")
        keys = {
            "general.architecture": family,
            f"{family}.attention.head_count": config.heads,
            f"{family}.attention.head_count_kv": config.key_heads,
        }
        names = [name for name in matrices if layout == GGUF or name.startswith("blk.")]
        chosen = quantize.choose(checkpoint._derive(entries, layout, keys), names, format, params)
        entries |= {name: _encoded(entries[name], each, backend) for name, each in chosen.items()}
    entries.setdefault(HEAD, entries[EMBEDDINGS])
    for name in (name for name in (*matrices, HEAD) if name != EMBEDDINGS):
        if entries[name].encoding is None:
            entries[name] = _encoded(entries[name], Encoding.of(USUAL_FORMAT, {}), backend)
    return entries


def _encoded(entry: Entry, encoding: Encoding, backend: Backend) -> Entry:
    # No file is written, and GGUF is the layout for which no scale or zero point is adjusted.
    made = quantize.quantized(entry, encoding, GGUF, backend)
    return dataclasses.replace(made, former_name=entry.former_name)
