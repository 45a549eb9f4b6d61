"""A checkpoint's transformers model, before it has any weights."""

import os
import re
from typing import Any

import torch

import samebits as sb
from samebits.files import jsons, schemes
from samebits.files.folders.companions import GENERATION_CONFIG
from samebits.files.folders.settings import without_config
from samebits.files.gguf import config as gguf_config


def build(checkpoint: sb.Checkpoint, name: str, dtype: torch.dtype | None) -> Any:
    """Its parameters have no memory. Its buffers, such as rotary frequencies, are computed."""
    import accelerate
    import transformers

    settings = without_config(checkpoint.metadata)
    if checkpoint.layout == schemes.GGUF:
        settings = gguf_config.of(checkpoint)
    if "model_type" not in settings:
        raise sb.FileError(name, None, "it has no config.json that names a model_type")
    try:
        config = transformers.AutoConfig.for_model(**settings)
        config.name_or_path = name
        with accelerate.init_empty_weights(include_buffers=False):
            model = _model(transformers, config, dtype or config.dtype)
    except Exception as error:  # Its checks of a config raise many kinds.
        cause = f"transformers has no model for its config: {str(error)[:120]}"
        raise sb.FileError(name, None, cause) from error
    model.tie_weights()
    for pattern, wider in model._get_dtype_plan(model.dtype).items():
        for key, tensor in model.state_dict(keep_vars=True).items():
            if re.search(pattern.replace("*", ".*"), key) and tensor.is_floating_point():
                tensor.data = tensor.data.to(wider)
    generation = checkpoint._folder and checkpoint._folder / GENERATION_CONFIG
    if generation and os.path.lexists(generation) and model.can_generate():
        # transformers' own reader would let a damaged file pass for an absent one.
        model.generation_config = own = transformers.GenerationConfig.from_dict(
            jsons.read(generation)
        )
        own._original_object_hash = hash(own)  # Unchanged, it may be saved with any oddity it has.
    return model


def _model(transformers: Any, config: Any, dtype: torch.dtype | None) -> Any:
    """Of the class that the config names, if transformers has it, or else a causal one."""
    kind = getattr(transformers, (config.architectures or [""])[0], None)
    is_model = isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)
    if is_model and isinstance(config, kind.config_class):  # type: ignore[union-attr]
        return kind._from_config(config, dtype=dtype)  # type: ignore[union-attr]
    causal = transformers.AutoModelForCausalLM
    return causal.from_config(config, dtype=dtype, trust_remote_code=False)
