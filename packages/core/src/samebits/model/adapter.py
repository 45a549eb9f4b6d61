"""A LoRA adapter that peft saved."""

import math
import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from samebits.arrays import HostArray
from samebits.errors import ArgumentError, FileError
from samebits.files import jsons
from samebits.files.checkpoint import Checkpoint
from samebits.files.faults import blame
from samebits.files.load import load
from samebits.model import tensors
from samebits.model.config import Config

_CONFIG = "adapter_config.json"
_NAME = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
_READ = ("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern")
# These say where it came from and how it trained, or choose layers, which its tensors show too.
_HARMLESS = (
    *("base_model_name_or_path", "revision", "task_type", "auto_mapping", "peft_version"),
    *("inference_mode", "lora_dropout", "megatron_core", "qalora_group_size", "eva_config"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
)
# Other ways to start, such as PiSSA, also change the base model's weights.
_NEUTRAL = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}


class Lora(NamedTuple):
    """model.adapter. Both are f32, and `b` includes the scale."""

    a: HostArray
    b: HostArray


def read(path: str | os.PathLike[str] | Checkpoint, config: Config) -> dict[str, Lora]:
    """By the name of the weight that each is added to. One in memory has its config as metadata."""
    stored, shapes = path if isinstance(path, Checkpoint) else load(path), tensors.shapes(config)
    settings, file = stored.metadata, None
    if (place := stored._path) is not None:
        settings = jsons.read(file := (place if place.is_dir() else place.parent) / _CONFIG)
    for key, value in settings.items():
        if value and key not in (*_READ, *_HARMLESS) and value not in _NEUTRAL.get(key, ()):
            raise FileError(file, None, f"it has {key} = {value!r:.60}, and Model runs plain LoRA")
    modules = {}
    for name, entry in stored._entries.items():
        match = _NAME.fullmatch(name)
        weight = tensors.renamed(f"{match[1]}.weight") if match else ""
        is_layer = weight.startswith("blk.") and len(shapes.get(weight, ())) == 2
        if not (match and entry.is_float and is_layer):
            cause = "it is not LoRA's A or B for a layer in one of this model's blocks"
            raise FileError(entry.file, name, cause)
        modules[weight] = match[1]
    if not modules:
        raise FileError(place, None, "it holds no tensor")

    found = {}
    for weight, module in modules.items():
        with blame(place, module):
            rank, scale = _rank_and_scale(settings, module)
            (n, k), names = (
                shapes[weight],
                (f"base_model.model.{module}.lora_{x}.weight" for x in "AB"),
            )
            a, b = (np.asarray(stored.get(name, ()), np.float32) for name in names)
            if (a.shape, b.shape) != (wanted := ((rank, k), (n, rank))):
                raise ArgumentError(f"its A and B are {a.shape, b.shape}; expected {wanted}")
        if config.interleaved and weight.endswith(("attn_q.weight", "attn_k.weight")):
            b = b.reshape(-1, 2, config.head_size // 2, rank).swapaxes(1, 2).reshape(n, rank)
        found[weight] = Lora(a, b * np.float32(scale))
    return found


def _rank_and_scale(settings: Mapping[str, Any], module: str) -> tuple[int, float]:
    def own(patterns: str, key: str) -> Any:
        by_pattern = (settings.get(patterns) or {}).items()
        matching = (
            value for each, value in by_pattern if re.fullmatch(rf"(.*\.)?({each})", module)
        )
        return next(matching, settings[key])

    try:
        rank, alpha = own("rank_pattern", "r"), own("alpha_pattern", "lora_alpha")
        return rank, alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)
    except (KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError, re.error) as error:
        raise ArgumentError(f"{_CONFIG} gives it no rank and alpha: {error!r}") from error
