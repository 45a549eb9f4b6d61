"""A GGUF's keys as a config of transformers, and its tensors under that model's names."""

import dataclasses
from typing import Any

import numpy as np
import torch

import samebits as sb
from samebits.files.checkpoint import Entry
from samebits.files.faults import need
from samebits.torch.embedding import take_rows
from samebits.torch.held import as_tensor
from samebits.torch.renaming import Entries, described

# Each has the same name in llama.cpp and in transformers.
_FAMILIES = ("llama", "qwen2", "qwen3")
_SIZES = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
}
_TOKENS = {"bos_token_id": "bos", "eos_token_id": "eos", "pad_token_id": "padding"}
_EMBEDDINGS, _DIVISORS = "token_embd.weight", "rope_freqs.weight"
_LLAMA_3 = {
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def config(checkpoint: sb.Checkpoint) -> dict[str, Any]:
    family = str(checkpoint.metadata.get("general.architecture"))
    if family not in _FAMILIES or any("_exps" in name for name in checkpoint):
        cause = f"load_model opens a GGUF only of {', '.join(_FAMILIES)} without experts"
        raise sb.FileError(checkpoint._path, None, f"its architecture is {family}; {cause}")
    try:
        return _settings(checkpoint, family)
    except KeyError as error:
        raise sb.FileError(checkpoint._path, None, f"it lacks {error}") from None
    except (TypeError, ValueError, IndexError, ZeroDivisionError) as error:
        raise sb.FileError(checkpoint._path, None, f"its keys make no model: {error}") from error


def _settings(checkpoint: sb.Checkpoint, family: str) -> dict[str, Any]:
    keys = {key.removeprefix(f"{family}."): value for key, value in checkpoint.metadata.items()}
    sizes = {name: int(keys[key]) for name, key in _SIZES.items()}
    if sizes["num_hidden_layers"] > len(checkpoint):
        raise ValueError(f"{len(checkpoint)} tensors cannot be {keys['block_count']} blocks")
    heads = sizes["num_attention_heads"]
    head_size = int(keys.get("attention.key_length", sizes["hidden_size"] // heads))
    tokens = {name: keys.get(f"tokenizer.ggml.{key}_token_id") for name, key in _TOKENS.items()}
    return {
        "model_type": family,
        **sizes,
        **{name: None if index is None else int(index) for name, index in tokens.items()},
        "vocab_size": checkpoint._entries[_EMBEDDINGS].shape[0],
        "num_key_value_heads": int(keys.get("attention.head_count_kv", heads)),
        "head_dim": head_size,
        "rms_norm_eps": float(keys["attention.layer_norm_rms_epsilon"]),
        "rope_parameters": _rope(checkpoint, keys, head_size),
        "tie_word_embeddings": "output.weight" not in checkpoint,
        "attention_bias": "blk.0.attn_q.bias" in checkpoint,
        "mlp_bias": "blk.0.ffn_up.bias" in checkpoint,
    }


def _rope(checkpoint: sb.Checkpoint, keys: dict[str, Any], head_size: int) -> dict[str, Any]:
    """Anything that a config cannot state is refused, since the model would run, and be wrong."""
    theta = float(keys.get("rope.freq_base", 10000))
    kind = keys.get("rope.scaling.type", "linear")
    factor = float(keys.get("rope.scaling.factor", keys.get("rope.scale_linear", 0))) or 1.0
    if int(keys.get("rope.dimension_count", head_size)) != head_size:
        raise ValueError("only part of each head is rotated")
    if kind not in ("none", "linear"):
        raise ValueError(f"its rotary positions are scaled by {kind}")
    is_linear = kind == "linear" and factor != 1
    if _DIVISORS not in checkpoint:
        scaling = {"rope_type": "linear", "factor": factor} if is_linear else {}
        return {"rope_type": "default", "rope_theta": theta, **scaling}
    # The file has only what Llama 3's settings work out to: a divisor for each frequency.
    divisors, (low, high, length) = np.asarray(checkpoint[_DIVISORS]), _LLAMA_3.values()
    turns = length / (2 * np.pi) * theta ** -(np.arange(0, head_size, 2) / head_size)
    kept, factor = np.clip((turns - low) / (high - low), 0, 1), float(divisors.max())
    if is_linear or not np.allclose(divisors * (kept + (1 - kept) / factor), 1, rtol=1e-4):
        raise ValueError(f"{_DIVISORS} is not Llama 3's scaling")
    return {"rope_type": "llama3", "rope_theta": theta, "factor": factor, **_LLAMA_3}


def for_model(model: Any, checkpoint: sb.Checkpoint) -> Entries:
    gguf, settings, stored = need("gguf"), model.config, described(checkpoint)
    family = gguf.MODEL_ARCH[settings.model_type.upper()]
    names = gguf.get_tensor_name_map(family, settings.num_hidden_layers)
    own = {names.get_name(name, (".weight", ".bias")): name for name in model.state_dict()}
    entries = {own.get(name, name): entry for name, entry in stored.items() if name != _DIVISORS}
    for name, entry in entries.items():
        if settings.model_type == "llama" and (".q_proj." in name or ".k_proj." in name):
            entries[name] = _in_halves(entry, settings.head_dim)
    return entries


def _in_halves(entry: Entry, head_size: int) -> Entry:
    """llama.cpp rotates a Llama's neighbouring rows together, and transformers a head's halves."""

    def read() -> Any:
        rows = torch.arange(entry.shape[0]).view(-1, head_size // 2, 2).mT.flatten()
        value = entry.read()
        return as_tensor(value)[rows] if entry.encoding is None else take_rows(value, rows)

    return dataclasses.replace(entry, read=read)
