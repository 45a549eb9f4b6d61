"""A GGUF's keys as a config of transformers."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from samebits.arrays import HostArray
from samebits.errors import FileError
from samebits.files.checkpoint import Checkpoint

# These architectures have the same name in llama.cpp and in transformers.
_FAMILIES = ("llama", "qwen2", "qwen3")
_SIZES = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
}
_TOKENS = {"bos_token_id": "bos", "eos_token_id": "eos", "pad_token_id": "padding"}
_EMBEDDINGS, DIVISORS = "token_embd.weight", "rope_freqs.weight"
TRAINED = "original_max_position_embeddings"
_LLAMA_3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, TRAINED: 8192}
# The other keys of an architecture that are read here, or that a tensor's shape repeats.
_READ = (
    *("vocab_size", "attention.head_count_kv", "attention.key_length", "attention.value_length"),
    *("attention.layer_norm_rms_epsilon", "rope.freq_base", "rope.dimension_count"),
    *("rope.scale_linear", "rope.scaling.type", "rope.scaling.factor", "rope.scaling.finetuned"),
    "rope.scaling.original_context_length",
)
_NEUTRAL = {"expert_count": 0, "expert_used_count": 0, "attention.causal": True}


def of(checkpoint: Checkpoint) -> dict[str, Any]:
    family = str(checkpoint.metadata.get("general.architecture"))
    if family not in _FAMILIES or any("_exps" in name for name in checkpoint):
        cause = f"samebits runs a GGUF only of {', '.join(_FAMILIES)} without experts"
        raise FileError(checkpoint._path, None, f"its architecture is {family}; {cause}")
    try:
        return _settings(checkpoint, family)
    except KeyError as error:
        raise FileError(checkpoint._path, None, f"it lacks {error}") from None
    except (TypeError, ValueError, IndexError, ZeroDivisionError) as error:
        raise FileError(checkpoint._path, None, f"its keys make no model: {error}") from error


def unread_keys(checkpoint: Checkpoint) -> list[str]:
    """The architecture's keys that `of` leaves out, though they might change the model."""
    prefix = f"{checkpoint.metadata['general.architecture']}."
    return [
        key
        for key, value in checkpoint.metadata.items()
        if key.startswith(prefix)
        and (own := key.removeprefix(prefix)) not in (*_SIZES.values(), *_READ)
        and not np.array_equal(value, _NEUTRAL.get(own, np.nan))
    ]


def _settings(checkpoint: Checkpoint, family: str) -> dict[str, Any]:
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


def _rope(checkpoint: Checkpoint, keys: dict[str, Any], head_size: int) -> dict[str, Any]:
    """Anything that a config cannot state is refused, since the model would run, and be wrong."""
    theta, unread = float(keys.get("rope.freq_base", 10000)), keys.keys() - _READ
    kind = keys.get("rope.scaling.type", "linear")
    factor = float(keys.get("rope.scaling.factor", keys.get("rope.scale_linear", 0))) or 1.0
    if int(keys.get("rope.dimension_count", head_size)) != head_size:
        raise ValueError("only part of each head is rotated")
    is_plain_yarn = kind == "yarn" and not any(k.startswith("rope.") for k in unread)
    trained = int(keys.get("rope.scaling.original_context_length", 0))
    if is_plain_yarn and trained and DIVISORS not in checkpoint:
        return {"rope_type": kind, "rope_theta": theta, "factor": factor, TRAINED: trained}
    if kind not in ("none", "linear"):
        raise ValueError(f"its rotary positions are scaled by {kind}")
    is_linear = kind == "linear" and factor != 1
    if DIVISORS not in checkpoint:
        scaling = {"rope_type": "linear", "factor": factor} if is_linear else {}
        return {"rope_type": "default", "rope_theta": theta, **scaling}
    # The file has only what Llama 3's settings work out to: a divisor for each frequency.
    stored = np.asarray(checkpoint[DIVISORS])
    rope = {"rope_type": "llama3", "rope_theta": theta, "factor": float(stored.max()), **_LLAMA_3}
    if is_linear or not np.allclose(stored, divisors(rope, head_size), rtol=1e-4):
        raise ValueError(f"{DIVISORS} is not Llama 3's scaling")
    return rope


def divisors(rope: Mapping[str, Any], head_size: int) -> HostArray:
    """What Llama 3's scaling divides each frequency by."""
    low, high, length = (rope.get(key, usual) for key, usual in _LLAMA_3.items())
    turns = length / (2 * np.pi) * rope["rope_theta"] ** -(np.arange(0, head_size, 2) / head_size)
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return (1 / (kept + (1 - kept) / rope["factor"])).astype(np.float32)
