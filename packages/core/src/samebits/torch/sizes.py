"""transformers' measures of a model, with the packed weights, which are not torch's parameters."""

from typing import Any

from torch import nn

from samebits.torch.decoding import QUANTIZED
from samebits.torch.embedding import Embedding
from samebits.torch.linear import Linear


def packed_elems(model: nn.Module, exclude_embeddings: bool = False) -> int:
    """Copies of a weight that the checkpoint has tied count once."""
    layers = [layer for layer in model.modules() if isinstance(layer, QUANTIZED)]
    elems = {layer._tied_to or id(layer): layer.weight.numel() for layer in layers}
    floats = [name for name, _ in model.named_parameters()]  # peft puts a prefix before each.
    for layer in layers:
        is_counted = layer._tied_to and any(name.endswith(layer._tied_to) for name in floats)
        if is_counted or (exclude_embeddings and isinstance(layer, Embedding)):
            elems.pop(layer._tied_to or id(layer), None)
    return sum(elems.values())


def num_parameters(
    model: nn.Module, only_trainable: bool = False, exclude_embeddings: bool = False
) -> int:
    """transformers' own would import bitsandbytes, for a model that says it has 4 bits."""
    floats = {id(each): each for each in model.parameters()}
    for layer in model.modules():
        if exclude_embeddings and isinstance(layer, nn.Embedding):
            floats.pop(id(layer._parameters.get("weight")), None)
    if only_trainable:
        return sum(each.numel() for each in floats.values() if each.requires_grad)
    return sum(each.numel() for each in floats.values()) + packed_elems(model, exclude_embeddings)


def get_memory_footprint(model: Any, return_buffers: bool = True) -> int:
    total: int = type(model).get_memory_footprint(model, return_buffers)
    for layer in model.modules():
        if isinstance(layer, Linear):
            total += sum(w.nbytes for w in (layer._held.prepared, layer._original) if w is not None)
        elif isinstance(layer, Embedding) and not return_buffers:
            total += sum(plane.nbytes for plane in layer.buffers())
    return total
