"""A transformers model from a checkpoint, one tensor at a time."""

import contextlib
import os
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

import samebits as sb
from samebits import dtypes
from samebits.files import layouts
from samebits.files.layouts.base import CONFIG_KEY
from samebits.torch import models
from samebits.torch.held import as_tensor
from samebits.torch.linear import Linear, quantize_weight

_ABSENT = (
    "the model needs it, and the checkpoint has none of this name; if transformers renames this "
    "model's tensors, load it there and call quantize_model"
)


def load_model(
    path: str | os.PathLike[str],
    *,
    format: str | None = None,
    backend: str | None = None,
    device: Any = "cpu",
    dtype: torch.dtype | str | None = None,
    exact: bool = True,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    **params: Any,
) -> Any:
    """A causal language model, its quantized weights still packed. `format` quantizes a float one.

    `dtype` is that of the tensors that stay float, and defaults to the config's.
    """
    if format is None and (include or exclude or params):
        raise sb.ArgumentError(f"{[*params, 'include or exclude'][0]} needs a format")
    checkpoint, device = sb.load(path), torch.device(device)
    model = _skeleton(checkpoint, path, None if dtype in (None, "auto") else _float_dtype(dtype))
    packed = [name for name, entry in checkpoint._entries.items() if entry.encoding is not None]
    if format is not None and packed:
        raise sb.FileError(path, packed[0], "it is quantized already, so give no format")
    chosen = {} if format is None else models.choose(model, format, params, include, exclude)
    modules = dict(model.named_modules())
    for name in packed:
        prefix, _, leaf = name.rpartition(".")
        layer = modules.get(prefix)
        if leaf != "weight" or type(layer) is not nn.Linear:
            raise sb.FileError(path, name, "it is quantized, and is no linear layer's weight")
        chosen[prefix] = layer

    quantized = {f"{prefix}.weight" for prefix in chosen}
    wanted = model.state_dict()
    if unused := [name for name in checkpoint if name not in wanted]:
        warnings.warn(
            f"the model has no use for {len(unused)} tensors, such as {unused[0]}", stacklevel=2
        )
    tied = _tied_to_stored(model, checkpoint)
    for name, empty in wanted.items():
        if name in tied:
            continue
        if name not in checkpoint:
            raise sb.FileError(path, name, _ABSENT)
        if (shape := checkpoint._entries[name].shape) != tuple(empty.shape):
            cause = f"its shape is {shape}, and the config needs {tuple(empty.shape)}"
            raise sb.FileError(path, name, cause)
        if name not in quantized:
            value = as_tensor(checkpoint[name]).to(device, empty.dtype)
            model.load_state_dict({name: value}, strict=False, assign=True)
    for prefix, layer in chosen.items():
        w = checkpoint[f"{prefix}.weight"]
        if not isinstance(w, sb.QuantizedTensor):
            floats = as_tensor(w).to(device)
            models.check_weight(prefix, floats)
            w = quantize_weight(floats, str(format), backend, params)
        with models.blame(prefix):
            new = Linear.from_quantized(w, layer.bias, backend=backend, device=device, exact=exact)
        model.set_submodule(prefix, new.to(model.dtype))
    # Loading a tied weight has replaced it under one name only.
    for name, source in tied.items():
        prefix, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(prefix), leaf, model.get_parameter(source))
    models.mark_quantized(model)
    return model.to(device).eval()


def _float_dtype(dtype: Any) -> torch.dtype:
    return getattr(torch, dtypes.float_name(dtype, "dtype"))


def _skeleton(checkpoint: sb.Checkpoint, path: Any, dtype: torch.dtype | None) -> Any:
    """Its parameters have no memory. Its buffers, such as rotary frequencies, are computed."""
    import accelerate
    import transformers

    settings = {key: value for key, value in checkpoint.metadata.items() if key != CONFIG_KEY}
    if checkpoint.layout == layouts.GGUF or "model_type" not in settings:
        raise sb.FileError(path, None, "it has no config.json that names a model_type")
    try:
        config = transformers.AutoConfig.for_model(**settings)
        config.name_or_path = os.fspath(path)
        with accelerate.init_empty_weights(include_buffers=False):
            build: Any = transformers.AutoModelForCausalLM.from_config
            model = build(config, dtype=dtype or config.dtype, trust_remote_code=False)
    except ValueError as error:
        cause = f"transformers has no causal model for its config: {str(error)[:120]}"
        raise sb.FileError(path, None, cause) from error
    model.tie_weights()
    if checkpoint._folder is not None:
        with contextlib.suppress(OSError):  # The file is optional.
            model.generation_config = transformers.GenerationConfig.from_pretrained(
                checkpoint._folder
            )
    return model


def _tied_to_stored(model: Any, checkpoint: sb.Checkpoint) -> dict[str, str]:
    """For each tied weight that the file lacks, its twin there. Two that it has stay apart."""
    return {
        name: twin
        for pair in model.all_tied_weights_keys.items()
        for name, twin in (pair, pair[::-1])
        if name not in checkpoint and twin in checkpoint
    }
