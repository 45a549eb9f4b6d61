"""A model of diffusers, such as a pipeline's transformer, from a checkpoint in any layout."""

import inspect
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

import samebits as sb
from samebits.files import faults, jsons
from samebits.files.folders.companions import CONFIG
from samebits.files.folders.settings import without_config
from samebits.files.loaders.names import is_diffusers
from samebits.torch import flux, methods, models, renaming, source
from samebits.torch.builder import Builder
from samebits.torch.operands import quantize_weight

if TYPE_CHECKING:
    from samebits.torch.quantizer import SamebitsConfig


def shows_in(checkpoint: sb.Checkpoint) -> bool:
    return is_diffusers(checkpoint.metadata) or flux.shows_in(checkpoint)


def load(
    path: str | os.PathLike[str],
    checkpoint: sb.Checkpoint,
    how: "SamebitsConfig",
    device: torch.device,
    dtype: torch.dtype,
    options: dict[str, Any],
) -> Any:
    """`options` are settings of the model's config, and `config` among them is a whole one."""
    from accelerate.utils import set_module_tensor_to_device

    if how.reproducible:
        raise sb.UnsupportedError("reproducible=True takes language models, and none of diffusers")
    entries, settings = renaming.described(checkpoint), without_config(checkpoint.metadata)
    if not is_diffusers(settings):
        entries = flux.renamed(entries)
        settings = flux.config(entries, path)
    model = _empty_model(path, settings | _given(options.pop("config", {})), options)
    chosen = {
        name: layer
        for name, layer in model.named_modules()
        if models.is_linear(layer) and (entry := entries.get(f"{name}.weight")) and entry.encoding
    }
    if how.format is not None:
        rules = how.exact, how.fold, how.include, how.exclude
        chosen, params = models.choose(model, how.format, how.params, *rules)
    slots, builder = model.state_dict(), Builder(how.backend, how.exact, how.fold)
    for name, slot in slots.items():
        source.check(path, name, entries.get(name), tuple(slot.shape), slot.is_floating_point())
    for entry in (entry for name, entry in entries.items() if name not in slots):
        cause = "the model that its config describes would not apply it, and so would be wrong"
        raise sb.FileError(entry.file, entry.former_name, cause)
    floats = {name: entries[name] for name in slots if name.removesuffix(".weight") not in chosen}
    source.warn_of_decoding(floats.values())
    for name, entry in floats.items():
        is_wide = not set(name.split(".")).isdisjoint(model._keep_in_fp32_modules or ())
        to, value = torch.float32 if is_wide else dtype, source.floats(entry)
        set_module_tensor_to_device(model, name, device, value, to, clear_cache=False)
    for name, old in chosen.items():
        entry = entries[f"{name}.weight"]
        with faults.blame(entry.file, entry.former_name):
            if how.format is None:
                w = entry.read()
            else:
                models.check_weight(name, weight := source.floats(entry).to(device))
                w = quantize_weight(weight, how.format, how.backend, params)
            layer = builder.linear(name, w, None, device).to(dtype)
        layer.register_parameter("bias", old.bias)
        model.set_submodule(name, layer)
    builder.warn()
    methods.update(model.to(device))  # This moves the buffers that no file has.
    return model.eval()


def _given(config: Any) -> dict[str, Any]:
    if not isinstance(config, Mapping):
        config = jsons.read(Path(config, CONFIG) if os.path.isdir(config) else Path(config))
    return without_config(config)


def _empty_model(path: Any, settings: dict[str, Any], options: dict[str, Any]) -> Any:
    import accelerate

    try:
        import diffusers
    except ImportError as error:
        raise sb.UnsupportedError(f"{path} needs diffusers; run: pip install diffusers") from error
    kind: Any = getattr(diffusers, str(settings["_class_name"]), None)
    if not (isinstance(kind, type) and issubclass(kind, diffusers.ModelMixin)):
        raise sb.FileError(path, None, f"diffusers has no model {settings['_class_name']!r:.60}")
    for name in options.keys() - inspect.signature(kind).parameters:
        raise sb.ArgumentError(f"{name} is no setting of diffusers' {kind.__name__}")
    try:
        with accelerate.init_empty_weights(include_buffers=False):
            model = kind.from_config(settings | options)  # type: ignore[attr-defined,unused-ignore]
    except Exception as error:  # Its checks of a config raise many kinds.
        cause = f"diffusers has no model for its config: {str(error)[:120]}"
        raise sb.FileError(path, None, cause) from error
    if kind is diffusers.FluxTransformer2DModel:
        axes, head = model.config.axes_dims_rope, model.config.attention_head_dim
        if sum(axes) != head:
            raise sb.ArgumentError(
                f"this Flux has heads of {head}, which the rotary axes {axes} do not add up to; "
                "give axes_dims_rope, or config"
            )
    return model
