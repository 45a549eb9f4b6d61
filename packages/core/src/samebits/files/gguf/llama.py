"""A transformers Llama as llama.cpp wants it: its names, row order and settings."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from samebits.arrays import HostArray
from samebits.errors import ArgumentError, FileError
from samebits.files import consistency
from samebits.files.checkpoint import Checkpoint, Entry
from samebits.files.faults import blame, need
from samebits.files.gguf import vocabulary
from samebits.files.schemes import GGUF

_FAMILY = "llama"
_ADVICE = "make a float GGUF with llama.cpp's convert_hf_to_gguf.py, and give samebits that"
_FILE_TYPES = {"float32": "ALL_F32", "float16": "MOSTLY_F16", "bfloat16": "MOSTLY_BF16"}


def as_gguf(source: Checkpoint) -> Checkpoint:
    with blame(source._path):
        try:
            metadata = _metadata(source.metadata, source._folder)
        except ArgumentError as error:
            raise ArgumentError(f"{error}; {_ADVICE}") from error
        except (KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
            raise ArgumentError(f"its config or tokenizer is malformed: {error!r}") from error
    gguf, layers = need("gguf"), metadata[f"{_FAMILY}.block_count"]
    consistency.check_config(source, complete=True)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    heads = {
        "attn_q": metadata[f"{_FAMILY}.attention.head_count"],
        "attn_k": metadata[f"{_FAMILY}.attention.head_count_kv"],
    }
    entries = {}
    for name, entry in source._entries.items():
        if name.endswith("rotary_emb.inv_freq"):  # llama.cpp computes these.
            continue
        new = names.get_name(name, try_suffixes=(".weight", ".bias"))
        if new is None or not entry.is_float:
            raise FileError(entry.file, name, f"it is not a float tensor of a Llama; {_ADVICE}")
        if (count := heads.get(new.split(".")[-2])) is not None:
            if not entry.shape or entry.shape[0] % (2 * count):
                raise FileError(entry.file, name, f"its shape {entry.shape} is not {count} heads")
            entry = _paired(entry, count)
        entry = dataclasses.replace(entry, former_name=name)
        entries[new] = _widened(entry) if len(entry.shape) == 1 else entry
        if len(entry.shape) == 2:
            metadata["general.file_type"] = int(gguf.LlamaFileType[_FILE_TYPES[entry.dtype]])
    return source._derive(entries, GGUF, metadata)


def _paired(entry: Entry, heads: int) -> Entry:
    """transformers rotates a head's two halves against each other, and llama.cpp neighbours."""

    def read() -> HostArray:
        halves = entry.read().reshape(heads, 2, -1, *entry.shape[1:])
        return halves.swapaxes(1, 2).reshape(entry.shape)

    return dataclasses.replace(entry, read=read)


def _widened(entry: Entry) -> Entry:
    """llama.cpp takes norms and biases only as f32."""
    return dataclasses.replace(entry, dtype="float32", read=lambda: entry.read().astype(np.float32))


def _metadata(config: dict[str, Any], folder: Path | None) -> dict[str, Any]:
    if config["model_type"] != _FAMILY or config.get("hidden_act", "silu") != "silu":
        raise ArgumentError(f"it is a {config['model_type']}, and only a Llama can become a GGUF")
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if rope.get("rope_type", rope.get("type", "default")) != "default":
        raise ArgumentError("it scales its rotary positions")
    if folder is None:
        raise ArgumentError("it has no folder with a tokenizer")
    heads = int(config["num_attention_heads"])
    head_size = config.get("head_dim") or config["hidden_size"] // heads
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
    theta = rope.get("rope_theta") or config.get("rope_theta", 10000)
    return {
        "general.architecture": _FAMILY,
        **{f"{_FAMILY}.{key}": int(size) for key, size in sizes.items()},
        f"{_FAMILY}.rope.freq_base": float(theta),
        f"{_FAMILY}.attention.layer_norm_rms_epsilon": float(config["rms_norm_eps"]),
        **vocabulary.metadata(folder, config),
    }
