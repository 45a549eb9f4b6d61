"""A transformers model from a checkpoint, one tensor at a time."""

import os
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

import samebits as sb
from samebits.arrays import dtypes
from samebits.backend import registry
from samebits.files import faults, schemes
from samebits.files.checkpoint import Entry
from samebits.files.gguf import foreign
from samebits.formats.layout import Layout
from samebits.formats.slicing import has_byte_rows
from samebits.torch import embedding, from_gguf, methods, models, renaming, skeleton, unused
from samebits.torch.builder import Builder
from samebits.torch.decoding import QUANTIZED, is_transposed
from samebits.torch.linear import quantize_weight
from samebits.torch.renaming import Entries
from samebits.torch.saving import ORIGIN


def load_model(
    path: str | os.PathLike[str],
    *,
    format: str | None = None,
    backend: str | None = None,
    device: Any = "cpu",
    dtype: torch.dtype | str | None = None,
    exact: bool = True,
    fold: bool = False,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    revision: str | None = None,
    **params: Any,
) -> Any:
    """A model of transformers, its quantized weights still packed. `format` quantizes a float one.

    `dtype` is that of the tensors that stay float, and defaults to the config's. `revision` is a
    branch, a tag or a commit on the Hub. With `fold`, a weight that cannot be folded is left
    unfolded, with a warning. A format that has no unfolded matmul is folded without it too.
    """
    if format is None and (include or exclude or params):
        raise sb.ArgumentError(f"{[*params, 'include or exclude'][0]} needs a format")
    if backend is not None:
        registry.get_backend(backend)
    builder = Builder(backend, exact, fold)
    dtype = None if dtype in (None, "auto") else getattr(torch, dtypes.float_name(dtype, "dtype"))
    checkpoint, device = sb.load(path, revision=revision), torch.device(device)
    for name, entry in checkpoint._entries.items():
        if entry.is_quantized and format is not None:
            raise sb.FileError(path, name, "it is quantized already, so give no format")
    checkpoint = foreign.converted(schemes.for_loader(checkpoint), backend)
    model = skeleton.build(checkpoint, os.fspath(path), dtype)
    if checkpoint.layout == schemes.GGUF:
        entries, decoded = from_gguf.for_model(model, checkpoint), list[Entry]()
    else:
        entries, decoded = renaming.for_model(model, checkpoint, format)
    chosen: dict[str, Any] = {}
    if format is not None:
        chosen, params = models.choose(model, format, params, exact, fold, include, exclude)
    twins = dict(model.all_tied_weights_keys)
    tied = _tie(model, entries)
    chosen |= _packed_layers(model, entries)
    slots = model.state_dict()
    unused.check(model, {name: each for name, each in entries.items() if name not in slots})
    slots = {name: slot for name, slot in slots.items() if name not in tied}
    _check(path, slots, entries, chosen)

    def layer_of(prefix: str, entry: Entry) -> nn.Module:
        old = chosen[prefix]
        if isinstance(old, nn.Embedding):
            return embedding.Embedding(entry.read(), old.weight.dtype, old.padding_idx).to(device)
        if entry.encoding is None:
            floats = models.as_rows(old, renaming.floats(entry).to(device))
            models.check_weight(prefix, floats)
            w = quantize_weight(floats, str(format), backend, params)
        else:
            w = entry.read()
        bias = None if old.bias is None else renaming.floats(entries[f"{prefix}.bias"])
        layer = builder.linear(prefix, w, bias, device).to(old.weight.dtype)
        layer._was_transposed = is_transposed(old)
        return layer

    for name, slot in slots.items():
        (prefix, _, leaf), entry = name.rpartition("."), entries[name]
        with faults.blame(entry.file, entry.former_name):
            if prefix not in chosen:
                decoded += [entry] if entry.encoding else []
                _assign(model, name, renaming.floats(entry).to(device, slot.dtype))
            elif leaf == "weight":
                model.set_submodule(prefix, layer_of(prefix, entry))
    # Loading a tied weight has replaced it under one name only.
    for name, source in tied.items():
        prefix, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(prefix), leaf, model.get_parameter(source))
    for name, source in twins.items():
        if name in entries and entries[name] is entries.get(source):
            for each in (name, source):
                if isinstance(layer := model.get_submodule(each.rpartition(".")[0]), QUANTIZED):
                    layer._tied_to = source
    if decoded:
        message = (
            f"no layer can keep {len(decoded)} tensors packed, such as {decoded[0].former_name}"
        )
        warnings.warn(f"{message}; they were decoded to floats", stacklevel=2)
    builder.warn()
    methods.update(model.to(device))
    vars(model)[ORIGIN] = checkpoint.layout
    return model.eval()


def _tie(model: Any, entries: Entries) -> dict[str, str]:
    """For each tied weight that the file lacks, its twin there. Two that it has stay apart.

    Layers cannot share a quantized tensor, so each gets an entry, and the model is no longer tied.
    """
    families: dict[str, list[str]] = {}
    for name, source in model.all_tied_weights_keys.items():
        families.setdefault(source, [source]).append(name)
    tied: dict[str, str] = {}
    for names in families.values():
        if (twin := next((name for name in names if name in entries), None)) is None:
            continue
        absent = [name for name in names if name not in entries]
        if entries[twin].encoding is None:
            tied |= dict.fromkeys(absent, twin)
        else:
            entries |= dict.fromkeys(absent, entries[twin])
        if any(name in entries and entries[name].encoding for name in names):
            model.config.tie_word_embeddings = False
            for name in names:
                model.all_tied_weights_keys.pop(name, None)
    return tied


def _packed_layers(model: nn.Module, entries: Entries) -> dict[str, Any]:
    """Those whose weight is quantized in the file, and can stay so."""
    layers = {}
    for name, layer in model.named_modules():
        entry = entries.get(f"{name}.weight")
        if entry is None or entry.encoding is None:
            continue
        is_table = type(layer) is nn.Embedding and layer.max_norm is None
        if models.is_linear(layer) or (
            is_table and has_byte_rows(Layout.of(entry.encoding, entry.shape))
        ):
            layers[name] = layer
    return layers


def _check(path: Any, slots: dict[str, Tensor], entries: Entries, chosen: dict[str, Any]) -> None:
    """Before any tensor is read."""
    for name, slot in slots.items():
        if (entry := entries.get(name)) is None:
            raise sb.FileError(path, name, "the model needs it, and the checkpoint lacks it")
        layer = chosen.get(name.removesuffix(".weight")) if entry.encoding else None
        if entry.shape != (shape := tuple(models.as_rows(layer, slot).shape)):
            cause = f"its shape is {entry.shape}, and the config needs {shape}"
            raise sb.FileError(path, entry.former_name, cause)
        if slot.is_floating_point() and entry.encoding is None and "float" not in entry.dtype:
            cause = f"it is {entry.dtype}, and no known layout says how to decode it"
            raise sb.FileError(path, entry.former_name, cause)


def _assign(model: nn.Module, name: str, value: Tensor) -> None:
    prefix, _, leaf = name.rpartition(".")
    owner, value = model.get_submodule(prefix), value.contiguous()
    old = getattr(owner, leaf)
    is_parameter = isinstance(old, nn.Parameter)
    setattr(owner, leaf, nn.Parameter(value, old.requires_grad) if is_parameter else value)
