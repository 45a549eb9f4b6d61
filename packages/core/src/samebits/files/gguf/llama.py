"""A Llama, Mistral or Qwen folder as llama.cpp wants it: its names, row order and settings."""

import dataclasses
import math
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from samebits.arrays import HostArray
from samebits.errors import ArgumentError, FileError
from samebits.files import activations, consistency
from samebits.files.checkpoint import Checkpoint, Entry
from samebits.files.faults import blame, need
from samebits.files.gguf import description, vocabulary
from samebits.files.gguf.config import DIVISORS, TRAINED, divisors
from samebits.files.schemes import GGUF

_FAMILIES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
"""llama.cpp's architecture for each model_type of transformers."""
# For each kind of rotary scaling, the settings that a GGUF holds. Others must be neutral.
_SCALINGS = {
    "default": (),
    "linear": ("factor",),
    "yarn": ("factor", TRAINED),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", TRAINED),
}
_NEUTRAL = (("beta_fast", 32), ("beta_slow", 1), ("truncate", True))
_ADVICE = "make a float GGUF with llama.cpp's convert_hf_to_gguf.py, and give samebits that"
_FILE_TYPES = {"float32": "ALL_F32", "float16": "MOSTLY_F16", "bfloat16": "MOSTLY_BF16"}


def as_gguf(source: Checkpoint) -> Checkpoint:
    with blame(source._path):
        try:
            family = _family(source.metadata)
            if (folder := source._folder) is None:
                raise ArgumentError("it has no folder with a tokenizer")
            metadata, entries = _metadata(family, source.metadata, folder), {}
            if (rope := _rope(source.metadata))["rope_type"] == "llama3":
                values = divisors(rope, consistency.head_size(source.metadata))
                entries[DIVISORS] = Entry(values.shape, "float32", values.copy)
        except ArgumentError as error:
            raise ArgumentError(f"{error}; {_ADVICE}") from error
        except (KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
            raise ArgumentError(f"its config or tokenizer is malformed: {error!r}") from error
    gguf = need("gguf")
    consistency.check_config(source, complete=True)
    names = gguf.get_tensor_name_map(
        gguf.MODEL_ARCH[family.upper()], metadata[f"{family}.block_count"]
    )
    heads = {
        "attn_q": metadata.get("llama.attention.head_count"),
        "attn_k": metadata.get("llama.attention.head_count_kv"),
    }
    for name, entry in activations.without_scales(source)._entries.items():
        if name.endswith("rotary_emb.inv_freq"):  # llama.cpp computes these.
            continue
        new = names.get_name(name, try_suffixes=(".weight", ".bias"))
        if new is None or not entry.is_float:
            raise FileError(entry.file, name, f"it is not a float tensor of a {family}; {_ADVICE}")
        if (count := heads.get(new.split(".")[-2])) is not None:
            if not entry.shape or entry.shape[0] % (2 * count):
                raise FileError(entry.file, name, f"its shape {entry.shape} is not {count} heads")
            entry = _paired(entry, count)
        entry = dataclasses.replace(entry, former_name=name)
        entries[new] = _upcast(entry) if len(entry.shape) == 1 else entry
        if len(entry.shape) == 2:
            metadata["general.file_type"] = int(gguf.LlamaFileType[_FILE_TYPES[entry.dtype]])
    parameters = sum(math.prod(entry.shape) for entry in entries.values())
    metadata |= description.metadata(folder, source.metadata, parameters)
    return source._derive(entries, GGUF, metadata)


def _paired(entry: Entry, heads: int) -> Entry:
    """transformers rotates a head's two halves together, and llama.cpp a Llama's neighbours."""

    def read() -> HostArray:
        halves = entry.read().reshape(heads, 2, -1, *entry.shape[1:])
        return halves.swapaxes(1, 2).reshape(entry.shape)

    return dataclasses.replace(entry, read=read)


def _upcast(entry: Entry) -> Entry:
    """llama.cpp takes norms and biases only as f32."""
    return dataclasses.replace(entry, dtype="float32", read=lambda: entry.read().astype(np.float32))


def _rope(config: dict[str, Any]) -> dict[str, Any]:
    """Refuses the rotary settings that a GGUF cannot hold."""
    rope = consistency.rope_parameters(config)
    if rope["rope_type"] not in _SCALINGS:
        raise ArgumentError(f"its rotary positions are scaled by {rope['rope_type']}")
    for key in rope.keys() - {"rope_type", "rope_theta", *_SCALINGS[rope["rope_type"]]}:
        if (key, rope[key]) not in _NEUTRAL:
            raise ArgumentError(f"its rotary positions have the setting {key}")
    return rope


def _family(config: dict[str, Any]) -> str:
    if (family := _FAMILIES.get(config["model_type"])) is None:
        known = ", ".join(_FAMILIES)
        raise ArgumentError(f"it is a {config['model_type']}, and only {known} can become a GGUF")
    if config.get("hidden_act", "silu") != "silu":
        raise ArgumentError(f"its hidden_act is {config['hidden_act']}; expected silu")
    return family


def _metadata(family: str, config: dict[str, Any], folder: Path) -> dict[str, Any]:
    heads, head_size = int(config["num_attention_heads"]), consistency.head_size(config)
    rope = _rope(config)
    sizes = {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "vocab_size": config["vocab_size"],
        "attention.head_count": heads,
        "attention.head_count_kv": config.get("num_key_value_heads") or heads,
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "rope.dimension_count": head_size,
    }
    keys: dict[str, Any] = {key: int(size) for key, size in sizes.items()}
    if family != "llama":
        del keys["vocab_size"], keys["rope.dimension_count"]
    keys["rope.freq_base"] = float(rope["rope_theta"])
    keys["attention.layer_norm_rms_epsilon"] = float(config["rms_norm_eps"])
    if (kind := rope["rope_type"]) in ("linear", "yarn"):
        keys |= {"rope.scaling.type": kind, "rope.scaling.factor": float(rope["factor"])}
    if kind == "yarn":
        keys["rope.scaling.original_context_length"] = int(rope[TRAINED])
    is_windowed = config["model_type"] == "mistral" or config.get("use_sliding_window")
    if is_windowed and 0 < (window := config.get("sliding_window") or 0) < keys["context_length"]:
        warnings.warn(
            f"a GGUF of a {family} has no sliding window, so its results differ from the "
            f"folder's after {window} tokens",
            stacklevel=5,
        )
    return {
        "general.architecture": family,
        **{f"{family}.{key}": value for key, value in keys.items()},
        **vocabulary.metadata(folder, config),
    }
