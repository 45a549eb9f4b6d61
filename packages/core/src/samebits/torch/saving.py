"""A model with quantized layers, as a folder in another ecosystem's layout."""

import json
import os
import warnings
from pathlib import Path
from typing import Any

import torch

import samebits as sb
from samebits.files import schemes
from samebits.files.folders.companions import GENERATION_CONFIG
from samebits.files.output.staging import Output
from samebits.files.safetensors import shards
from samebits.files.save import in_layout, write_folder
from samebits.files.schemes.base import Floats
from samebits.model.tensors import USUAL_FORMAT
from samebits.torch.decoding import QUANTIZED, has_adapters
from samebits.torch.experts import Experts
from samebits.torch.held import with_tensors
from samebits.torch.parallel import ParallelLinear
from samebits.torch.placeholder import MARK

ORIGIN = "_samebits_layout"
"""Where a loaded model has the layout of its checkpoint."""


def save_model(
    model: Any,
    path: str | os.PathLike[str],
    *,
    layout: str | None = None,
    max_shard_size: int | str | None = None,
) -> None:
    """Like `save_pretrained`, it replaces a folder's weights and configs, and leaves the rest."""
    diffusers = hasattr(model, "to_json_string")  # Its models are their own configs.
    if not (diffusers or hasattr(model, "can_generate")):
        kind = type(model).__name__
        raise sb.ArgumentError(f"model is a {kind}; expected one of transformers or diffusers")
    if has_adapters(model):
        raise sb.UnsupportedError("the model has adapters; save them through peft's model")
    if any(isinstance(module, ParallelLinear) for module in model.modules()):
        raise sb.UnsupportedError("the model has only this rank's shares; save it before it is cut")
    tensors = _tensors(model)
    if layout is not None and (layout := schemes.find(layout)) == schemes.GGUF:
        raise sb.UnsupportedError(
            "a GGUF is no transformers folder; save the model as floats, and use the command "
            "`samebits quantize` on those"
        )
    config = json.loads((model if diffusers else model.config).to_json_string())
    if not diffusers:
        config["architectures"] = [type(model).__name__]
        config["dtype"] = str(model.dtype).split(".")[-1]
    limit = None if max_shard_size is None else shards.parse_size(max_shard_size)
    companions = [Path(GENERATION_CONFIG)] * (not diffusers and model.can_generate())
    output = Output(path, folder=True, overwrite=True, companions=companions)
    source = schemes.as_checkpoint(tensors)
    layout = layout or _fitting_layout(source, config, vars(model).get(ORIGIN))
    if layout == Floats.name:
        source = sb.convert_checkpoint(source._derive(source._entries, layout, config), layout)
    checkpoint = in_layout(source, layout, config, output.name)
    with output.staged() as new:
        if companions:
            model.generation_config.save_pretrained(new)
        write_folder(checkpoint, new, output.name, limit, None)
        _warn_of_split_groups(tensors, new)


def _fitting_layout(source: sb.Checkpoint, config: dict[str, Any], origin: str | None) -> str:
    """The first to hold every tensor, of the model's own, its formats' default, and the rest."""
    formats = sorted({entry.format for entry in source._entries.values() if entry.encoding})
    if not formats:
        return Floats.name
    causes = []
    for layout in dict.fromkeys((origin, schemes.holding(*formats), *schemes.PACKINGS)):
        if layout and layout != schemes.GGUF and set(formats) <= set(schemes.formats(layout)):
            try:
                with warnings.catch_warnings(action="ignore"):  # The real writing will warn.
                    _try_packing(source._derive(source._entries, layout, config))
            except sb.Error as error:
                causes.append(f" ({layout}: {error})")
            else:
                return layout
    warnings.warn(
        f"no folder's layout holds these weights in {' and '.join(formats)}{''.join(causes[:1])}, "
        "so they are saved as float32",
        stacklevel=3,
    )
    return Floats.name


def _try_packing(checkpoint: sb.Checkpoint) -> None:
    """Every tensor's values are checked. Packing one of each kind finds the faults of a shape."""
    packing, seen = schemes.PACKINGS[checkpoint.layout](checkpoint), set()
    for name, entry in packing.quantized.items():
        packing.check(w := entry.read())
        if w.layout not in seen:
            seen.add(w.layout)
            packing.pack(name, w)
    packing.final_config()


def _warn_of_split_groups(tensors: dict[str, Any], written: Path) -> None:
    """The weights decode as before, but x is quantized by the new block."""
    for name, entry in sb.load(written)._entries.items():
        w, encoding = tensors.get(name), entry.encoding
        if isinstance(w, sb.QuantizedTensor) and encoding is not None:
            before, after = w.layout.encoding.block_elems, encoding.block_elems
            if before != after:
                warnings.warn(
                    f"the layout needs the groups of {name} split from {before} to {after}, so the "
                    "loaded model's results will differ a little",
                    stacklevel=3,
                )
                return


def _tensors(model: torch.nn.Module) -> dict[str, Any]:
    """By the float model's names. A tied weight has only its first."""
    tensors: dict[str, Any] = {name: value.detach() for name, value in model.named_parameters()}
    # No file ties quantized weights, so a layer with two names is written twice.
    for prefix, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, QUANTIZED):
            w = getattr(module, "_original", None) or module.quantized_weight()
            w = with_tensors(w, torch.device("cpu"))
            # No folder holds q8_0. Its f32 values give the same codes when they are loaded again.
            is_added = MARK in vars(module) and w.format == USUAL_FORMAT
            tensors[f"{prefix}.weight"] = sb.dequantize(w, "float32") if is_added else w
            tensors |= {name: bias.detach() for name, bias in module.named_parameters(prefix)}
    for prefix, module in model.named_modules():
        if isinstance(module, QUANTIZED):
            continue
        for name, buffer in module.named_buffers(prefix, recurse=False):
            if name.rpartition(".")[2] not in module._non_persistent_buffers_set:
                tensors[name] = buffer
    for prefix, module in model.named_modules():
        if isinstance(module, Experts):
            module.restack(tensors, prefix)
    return tensors
