"""The methods that a model with quantized layers has in place of those of its class."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

import samebits as sb
from samebits.arrays import dtypes
from samebits.torch import adapters, decoding, joining, sizes
from samebits.torch.decoding import QUANTIZED
from samebits.torch.experts import Experts
from samebits.torch.saving import save_model

# By this, peft's prepare_model_for_kbit_training knows to turn checkpointing on.
_FLAG = "is_loaded_in_4bit"
QUANT_METHOD = "samebits"
"""The name that transformers knows our quantizer by."""


def update(model: nn.Module) -> None:
    """Gives them to each model in `model` that needs them, and takes them from the others."""
    decoding.link(model)
    joining.update(model)
    for module in model.modules():
        if not hasattr(type(module), "save_pretrained"):
            continue
        if any(isinstance(layer, (*QUANTIZED, Experts)) for layer in module.modules()):
            vars(module)[_FLAG] = True
            for name, method in _METHODS.items():
                if hasattr(type(module), name):
                    vars(module)[name] = functools.partial(method, module)
        elif getattr(vars(module).get("save_pretrained"), "func", None) is save_pretrained:
            for name in (_FLAG, *_METHODS):
                vars(module).pop(name, None)
            forget_quantizer(module)


def forget_quantizer(model: Any) -> None:
    """Takes away the marks that `from_pretrained` leaves on a model that it has quantized."""
    if getattr(model, "quantization_method", None) == QUANT_METHOD:
        model.hf_quantizer.remove_quantization_config(model)


def save_pretrained(
    model: nn.Module,
    save_directory: Any,
    *,
    state_dict: None = None,
    safe_serialization: bool = True,
    is_main_process: bool = True,
    layout: str | None = None,
    max_shard_size: int | str | None = None,
    **options: Any,
) -> None:
    """Some callers, such as transformers' Trainer, pass the first three."""
    if state_dict is not None or not safe_serialization:
        raise sb.UnsupportedError("a quantized model saves only its own state, and as safetensors")
    if given := [name for name, value in options.items() if value]:
        raise sb.UnsupportedError(f"a quantized model's save_pretrained does not take {given[0]}")
    if is_main_process:
        save_model(model, save_directory, layout=layout, max_shard_size=max_shard_size)


def dequantize(model: Any, dtype: torch.dtype | str | None = None) -> Any:
    """In place. With `dtype`, the whole model is cast, since its layers must agree."""
    to = None if dtype is None else getattr(torch, dtypes.float_name(dtype, "dtype"))
    was_tied = _has_tied_copies(model)
    decoding.decoded(model, to)
    for module in model.modules():
        vars(module).pop(adapters.PACKED, None)
    if to is not None:
        # Buffers, such as rotary frequencies, keep their precision, as they do in loading.
        for each in model.parameters():
            each.data = each.data.to(to) if each.is_floating_point() else each.data
    if was_tied:
        _tie(model)
    update(model)
    return model


def resize_token_embeddings(
    model: Any,
    new_num_tokens: int | None = None,
    pad_to_multiple_of: int | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """New rows are there to be trained, so a table and a head that change their size are floats."""
    table, head = model.get_input_embeddings(), model.get_output_embeddings()
    rows = table.weight.shape[0]
    if new_num_tokens not in (None, rows) or rows % (pad_to_multiple_of or 1):
        was_tied = _has_tied_copies(model)
        if isinstance(table, QUANTIZED):
            model.set_input_embeddings(decoding.decoded(table))
        if isinstance(head, QUANTIZED):
            model.set_output_embeddings(decoding.decoded(head))
        if was_tied:
            _tie(model)
    resize = type(model).resize_token_embeddings
    return resize(model, new_num_tokens, pad_to_multiple_of, *args, **kwargs)


def _apply(model: Any, *args: Any, **kwargs: Any) -> Any:
    """It is behind `to` and `cuda`. Layers move one by one, and so have to be joined again."""
    moved = type(model)._apply(model, *args, **kwargs)
    joining.update(model)
    return moved


def _has_tied_copies(model: Any) -> bool:
    """Whether the table and the head are still packed copies of one tensor."""
    if not any(isinstance(each, QUANTIZED) and each._tied_to for each in model.modules()):
        return False
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    return all(isinstance(each, QUANTIZED) and each._tied_to for each in ends)


def _tie(model: Any) -> None:
    model.config.tie_word_embeddings = True
    model.all_tied_weights_keys = model.get_expanded_tied_weights_keys(all_submodels=True)
    model.tie_weights()


_METHODS: dict[str, Callable[..., Any]] = {
    "_apply": _apply,
    "dequantize": dequantize,
    "get_memory_footprint": sizes.get_memory_footprint,
    "num_parameters": sizes.num_parameters,
    "resize_token_embeddings": resize_token_embeddings,
    "save_pretrained": save_pretrained,
}
