"""Refuses to rewrite a checkpoint as another model than the one that it is.

`load` does not ask this, since any tensors may be saved with any config, and must open again.
"""

import re
from collections.abc import Mapping
from typing import Any

from samebits.errors import FileError
from samebits.files import activations
from samebits.files.checkpoint import Checkpoint, Entry
from samebits.files.schemes.awq import Awq
from samebits.ops.quantize import dequantize

# Families whose blocks are a Llama's, so that the config gives every shape.
_LLAMAS = ("llama", "mistral", "qwen2", "qwen3")
_BLOCK = re.compile(
    r"(?:model|language_model(?:\.model)?|model\.language_model)\.layers\.([0-9]{1,9})\."
)
_SIZES = (
    *("num_hidden_layers", "vocab_size", "hidden_size", "intermediate_size"),
    *("num_attention_heads", "num_key_value_heads", "head_dim"),
)
# Neutral values, by a name's last part. AutoGPTQ stores a bias of zeros for a layer that has none.
_NEUTRAL = {"bias": 0, "scales": 1, "input_zero_point": 0}


def changes_nothing(name: str, entry: Entry) -> bool:
    """Whether a model that has no place for this tensor is still the one that was stored."""
    neutral = _NEUTRAL.get(name.rpartition(".")[2])
    if neutral is None:
        return bool(activations.scales([name]))
    values = entry.read() if entry.encoding is None else dequantize(entry.read(), "float32")
    return bool((values == neutral).all())


def check_layout_change(source: Checkpoint, layout: str) -> None:
    """AWQ divides some activations by stored scales, and only its own loaders know that."""
    if source.layout == Awq.name != layout:
        for name, entry in source._entries.items():
            if name.endswith(".scales") and entry.is_float and (entry.read() != 1).any():
                cause = f"it scales an activation, which no loader of the layout {layout} would do"
                raise FileError(entry.file, name, cause)


def check_config(source: Checkpoint, *, complete: bool = False) -> None:
    """Raises if the config contradicts the tensors. With `complete`, none may be missing."""
    text = source.metadata.get("text_config")
    config = text if isinstance(text, dict) and not complete else source.metadata
    blocks = {int(match[1]) for match in map(_BLOCK.match, source) if match}
    count, is_llama = config.get("num_hidden_layers"), config.get("model_type") in _LLAMAS
    for key in _SIZES if is_llama else ():
        if (value := config.get(key)) is not None and (type(value) is not int or value < 1):
            cause = f"its config's {key} is {value!r:.40}; expected a positive integer"
            raise FileError(source._path, None, cause)
    if type(count) is int and (blocks or complete):
        found = max(blocks, default=-1) + 1
        # Other families store more, such as DeepSeek's block that predicts a second token.
        if found < count or (is_llama and found > count):
            cause = f"its config has {count} layers, and its tensors {found}"
            raise FileError(source._path, None, cause)
    for name, shape in _llama_shapes(config).items() if is_llama and config is not text else ():
        entry = source._entries.get(name)
        if entry is None and complete:
            raise FileError(source._path, name, "the model needs it, and the checkpoint lacks it")
        if entry is not None and entry.shape != shape:
            cause = f"its shape is {entry.shape}, and the config needs {shape}"
            raise FileError(entry.file, name, cause)


def head_size(config: Mapping[str, Any]) -> int:
    """transformers' default for Qwen3 does not follow from the other sizes."""
    usual = config["hidden_size"] // config["num_attention_heads"]
    return int(config.get("head_dim") or (128 if config["model_type"] == "qwen3" else usual))


def rope_parameters(config: Mapping[str, Any]) -> dict[str, Any]:
    """The rotary settings, from any of their spellings, with the defaults of transformers."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    rope = {key: value for key, value in dict(given).items() if value is not None}
    rope.setdefault("rope_type", rope.pop("type", "default"))
    rope.setdefault("rope_theta", config.get("rope_theta", 10000))
    if rope["rope_type"] in ("llama3", "yarn"):
        rope.setdefault("original_max_position_embeddings", config["max_position_embeddings"])
    if rope.get("partial_rotary_factor") == 1:
        del rope["partial_rotary_factor"]
    return rope


def _llama_shapes(config: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    if any(config.get(key) is None for key in _SIZES[:5]):
        return {}
    layers, vocabulary, hidden, inner, heads = (config[key] for key in _SIZES[:5])
    head = head_size(config)
    queries, keys = heads * head, (config.get("num_key_value_heads") or heads) * head
    block = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    shapes = {"model.embed_tokens": (vocabulary, hidden), "model.norm": (hidden,)}
    if not config.get("tie_word_embeddings"):
        shapes["lm_head"] = (vocabulary, hidden)
    for index in range(min(layers, 2**12)):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in block.items()}
    return {f"{name}.weight": shape for name, shape in shapes.items()}
