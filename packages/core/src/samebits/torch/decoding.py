"""Quantized layers as the float layers that they stand for."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

import samebits as sb
from samebits.torch.embedding import Embedding
from samebits.torch.experts import Experts
from samebits.torch.linear import Linear
from samebits.torch.parallel import ParallelLinear
from samebits.torch.placeholder import MARK

QUANTIZED = (Linear, Embedding)
_HOOKS = [name for name in vars(nn.Module()) if "forward" in name or "backward" in name]


def has_quantized(module: nn.Module) -> bool:
    return any(isinstance(layer, QUANTIZED) for layer in module.modules())


def has_adapters(model: nn.Module) -> bool:
    """peft keeps each layer that it wraps under this name."""
    return any("base_layer" in module._modules for module in model.modules())


def is_transposed(layer: nn.Module | None) -> bool:
    """GPT-2's linear layer."""
    kind = type(layer)
    return (kind.__module__, kind.__name__) == ("transformers.pytorch_utils", "Conv1D")


def link(model: nn.Module) -> None:
    """Shows each quantized layer a small float parameter, whose dtype its floats will follow.

    peft prepares a model by casting and freezing its parameters, which a packed weight never sees.
    """
    floats = [each for each in model.parameters() if each.is_floating_point()]
    usual = (each for each in floats if each.dtype == floats[0].dtype)
    peer = min(usual, key=Tensor.dim, default=None)
    for layer in model.modules():
        if isinstance(layer, QUANTIZED):
            vars(layer)["_peer"] = peer  # As an attribute, it would become the layer's parameter.


def decoded(module: nn.Module, dtype: torch.dtype | None = None) -> nn.Module:
    """A new layer for a quantized one. Any other module has its layers replaced in place."""
    if isinstance(module, ParallelLinear):
        raise sb.UnsupportedError("a parallel layer has only this rank's share of its weight")
    if isinstance(module, QUANTIZED):
        return _float_layer(module, dtype)
    for name in list(module._modules):
        if (child := module._modules[name]) is not None:
            module._modules[name] = decoded(child, dtype)
    return module.fused() if isinstance(module, Experts) and not has_adapters(module) else module


def linear_of(weight: nn.Parameter, bias: nn.Parameter | None) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], False, "meta")
    layer.weight = weight
    layer.register_parameter("bias", bias)
    return layer


def _float_layer(old: Linear | Embedding, dtype: torch.dtype | None) -> nn.Module:
    """It shares the old layer's bias and hooks."""
    if MARK in vars(old):
        warnings.warn(
            "a float layer has torch's matmul, so the model is no longer reproducible", stacklevel=2
        )
    like, peer = old.weight, vars(old).get("_peer")
    if dtype is None:
        dtype = like.dtype if peer is None else torch.promote_types(like.dtype, peer.dtype)
    trains = peer is None or peer.requires_grad
    new: Any
    if isinstance(old, Embedding):
        new = nn.Embedding.from_pretrained(old._floats(dtype), not trains, old.padding_idx)  # type: ignore[no-untyped-call]
    else:
        rows = old._floats(dtype)
        if old._was_transposed:
            from transformers.pytorch_utils import Conv1D

            with torch.device("meta"):
                new = Conv1D(old.out_features, old.in_features)  # type: ignore[no-untyped-call,unused-ignore]
            new.weight, new.bias = nn.Parameter(rows.T.contiguous(), trains), old.bias
        else:
            new = linear_of(nn.Parameter(rows.contiguous(), trains), old.bias)
    vars(new).update({name: each for name, each in vars(old).items() if name in _HOOKS})
    module: nn.Module = new.to(dtype).train(old.training)
    return module
