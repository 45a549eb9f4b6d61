"""A transformers model with quantized layers, as a folder in another ecosystem's layout."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

import torch

import samebits as sb
from samebits.files import layouts
from samebits.torch.held import with_tensors
from samebits.torch.linear import Linear

_WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors")


def has_adapters(model: torch.nn.Module) -> bool:
    """peft keeps each layer that it wraps under this name."""
    return any("base_layer" in module._modules for module in model.modules())


def save_pretrained(
    model: Any,
    save_directory: str | os.PathLike[str],
    *,
    layout: str | None = None,
    max_shard_size: int | str | None = None,
    state_dict: None = None,
    safe_serialization: bool = True,
) -> None:
    """Like transformers', it replaces the folder's weights and configs, and leaves other files.

    The last two arguments are for callers, such as transformers' Trainer, that pass the defaults.
    """
    if state_dict is not None or not safe_serialization:
        raise sb.UnsupportedError("a quantized model saves only its own state, and as safetensors")
    if has_adapters(model):
        raise sb.UnsupportedError("the model has adapters; save them through peft's model")
    tensors = _tensors(model)
    formats = sorted({t.format for t in tensors.values() if isinstance(t, sb.QuantizedTensor)})
    layout = layouts.find(layout or (formats and layouts.holding(formats[0])) or "safetensors")
    if layout == layouts.GGUF:
        raise sb.UnsupportedError(
            "the layers would need a GGUF, which is no transformers folder; use the command "
            "`samebits quantize` on the float model, or save the state_dict"
        )
    config = json.loads(model.config.to_json_string())
    config |= {"architectures": [type(model).__name__], "dtype": str(model.dtype).split(".")[-1]}
    folder = Path(save_directory)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        new = Path(scratch, "model")
        sb.save(tensors, new, layout=layout, metadata=config, max_shard_size=max_shard_size)
        if model.can_generate():
            model.generation_config.save_pretrained(new)
        written = {path.replace(folder / path.name) for path in list(new.iterdir())}
    for stale in {path for pattern in _WEIGHT_FILES for path in folder.glob(pattern)} - written:
        stale.unlink()


def _tensors(model: torch.nn.Module) -> dict[str, Any]:
    """By the float model's names. A tied weight has only its first."""
    tensors: dict[str, Any] = {name: value.detach() for name, value in model.named_parameters()}
    for prefix, module in model.named_modules():
        if isinstance(module, Linear):
            w = with_tensors(module.quantized_weight(), torch.device("cpu"))
            tensors[f"{prefix}.weight"] = w
        for name, buffer in module.named_buffers(prefix, recurse=False):
            if name.rpartition(".")[2] not in module._non_persistent_buffers_set:
                tensors[name] = buffer
    return tensors
