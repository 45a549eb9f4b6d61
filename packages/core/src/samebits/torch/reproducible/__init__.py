"""`reproducible=True`: a model of transformers that gives the bits of `samebits.Model`.

Its modules keep their classes, names and parameters, by which transformers and peft find them.
Only their `forward` is ours.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

import samebits as sb
from samebits.model import config as configs
from samebits.model.tensors import USUAL_FORMAT
from samebits.torch.builder import Builder
from samebits.torch.linear import Linear
from samebits.torch.operands import quantize_weight
from samebits.torch.placeholder import MARK
from samebits.torch.reproducible import forwards


def check(config: Any) -> configs.Config:
    """Refuses a config of transformers that `samebits.Model` could not run."""
    try:
        return configs.of_transformers(config.to_dict())
    except sb.ArgumentError as error:
        raise sb.UnsupportedError(f"reproducible=True cannot take this model: {error}") from None


def float_layers(model: Any) -> dict[str, nn.Linear]:
    """Those that `samebits.Model` would not leave float: the blocks' layers, and the head."""
    own = {*model.base_model.layers.modules(), model.get_output_embeddings()}
    return {n: each for n, each in model.named_modules() if each in own and type(each) is nn.Linear}


def swap(model: Any, backend: str | None, fold: bool) -> None:
    """Any of `float_layers` that is left becomes q8_0 first."""
    model.use_kernels = False  # Or transformers would swap the norms again at each `train()`.
    body, head = model.base_model, model.get_output_embeddings()
    _set_forward(body.rotary_emb, forwards.nothing)
    vars(model)["create_masks_for_generate"] = forwards.same_mask
    builder = Builder(backend, True, fold)
    for name, old in float_layers(model).items():
        w = quantize_weight(old.weight, USUAL_FORMAT, backend, {})
        model.set_submodule(name, builder.linear(name, w, old.bias, old.weight.device))
    builder.warn()
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            vars(layer)[MARK] = backend
            if not isinstance(layer, Linear):
                _set_forward(layer, forwards.float_head, backend)
    first = body.layers[0]
    by_class: dict[type, Callable[..., Any]] = {
        type(body.norm): forwards.norm,
        type(first.self_attn): forwards.attention,
        type(first.mlp): forwards.mlp,
    }
    swapped = [each for each in body.modules() if type(each) in by_class]
    for each in swapped:
        _set_forward(each, by_class[type(each)], backend)
    _set_forward(body, forwards.body, forwards.Planner(check(model.config)), swapped)
    if head is not None:
        _set_forward(model.get_output_embeddings(), forwards.head)


def is_lora(wrapper: nn.Module) -> bool:
    """AdaLoRA's class derives from this one's, so `isinstance` would not do."""
    return type(wrapper).__module__ == "peft.tuners.lora.layer"


def adapt(wrapper: nn.Module, layer: nn.Module) -> None:
    """Called when one of peft's wrappers takes in a layer."""
    if MARK not in vars(layer):
        return
    if not is_lora(wrapper):
        method = type(wrapper).__module__.removesuffix(".layer").rpartition(".")[2]
        raise sb.UnsupportedError(f"reproducible=True takes LoRA adapters, and not {method}")
    _set_forward(wrapper, forwards.lora, vars(layer)[MARK])
    vars(wrapper)["_move_adapter_to_device_of_base_layer"] = functools.partial(_place, wrapper)


def _place(wrapper: Any, adapter_name: str, *args: Any, **kwargs: Any) -> None:
    """transformers' `load_adapter` would round an adapter to the model's dtype, unless it is f32
    before it is loaded.
    """
    type(wrapper)._move_adapter_to_device_of_base_layer(wrapper, adapter_name, *args, **kwargs)
    for matrices in (wrapper.lora_A, wrapper.lora_B):
        if adapter_name in matrices:
            matrices[adapter_name].float()


def _set_forward(module: nn.Module, forward: Callable[..., Any], *bound: Any) -> None:
    vars(module)[forwards.slot(module)] = functools.partial(forward, module, *bound)
