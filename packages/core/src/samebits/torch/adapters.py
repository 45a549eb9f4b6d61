"""What peft's wrappers need in order to merge into a quantized layer, or to train a copy of it.

peft has a fixed list of quantized layers and tells no other that it was wrapped. torch does tell,
through the hook that it calls whenever a module gets a child. peft's classes are left as they are.
"""

import contextlib
import copy
import functools
from collections.abc import Iterator
from typing import Any

from torch import nn

from samebits.torch import lora, reproducible, sizes
from samebits.torch.decoding import (
    QUANTIZED,
    decoded,
    has_adapters,
    has_quantized,
    is_transposed,
    linear_of,
)
from samebits.torch.experts import Experts

PACKED = "_packed_base_layer"
"""Where a wrapper keeps its quantized layer while an adapter is merged."""


def on_new_child(owner: nn.Module, name: str, child: nn.Module | None) -> nn.Module | None:
    """Returns the module that is to take the child's place, if any."""
    if name not in ("base_layer", "base_model", "modules_to_save") or child is None:
        return None
    if name == "modules_to_save":
        original = owner._modules.get("original_module")
        if type(child) is nn.ModuleDict and original is not None and has_quantized(original):
            return _FloatCopies(dict(child.items()))
    elif name == "base_layer":
        reproducible.adapt(owner, child)
        if getattr(child, "folded", False) and reproducible.is_lora(owner):
            lora.adapt(owner)
        if hasattr(type(owner), "unmerge") and has_quantized(child):
            for method in ("merge", "unmerge"):
                vars(owner)[method] = functools.partial(_on_floats, owner, method)
    elif hasattr(type(owner), "get_nb_trainable_parameters") and has_quantized(child):
        vars(owner)["get_nb_trainable_parameters"] = functools.partial(_counts, owner)
        vars(owner)["load_adapter"] = functools.partial(_load_adapter, owner)
    return None


class _FloatCopies(nn.ModuleDict):
    """For each adapter, the copy that it trains of a module in `modules_to_save`."""

    def __setitem__(self, key: str, module: nn.Module) -> None:
        super().__setitem__(key, decoded(module))


@contextlib.contextmanager
def _experts_apart(model: Any, adapter_name: str) -> Iterator[None]:
    """By the model's type, peft would stack the adapters of single experts, and so lose them."""
    is_new = adapter_name not in model.peft_config
    if not any(isinstance(m, Experts) and (is_new or has_adapters(m)) for m in model.modules()):
        yield
        return
    family, model.config.model_type = model.config.model_type, ""
    try:
        yield
    finally:
        model.config.model_type = family


def _load_adapter(
    model: Any,
    model_id: Any,
    adapter_name: str,
    is_trainable: bool = False,
    *args: Any,
    **more: Any,
) -> Any:
    """The first release's adapters have packed copies, where peft would look for float ones."""
    given = model, model_id, adapter_name, is_trainable, *args

    def load() -> Any:
        with _experts_apart(model, adapter_name):
            return type(model).load_adapter(*given, **more)

    try:
        return load()
    except KeyError:
        wrappers = [
            each
            for each in model.modules()
            if isinstance(copies := each._modules.get("modules_to_save"), _FloatCopies)
            and adapter_name in copies
        ]
        if not wrappers:
            raise
        for each in wrappers:  # Assigning an item would decode the copy again.
            each.modules_to_save.add_module(adapter_name, copy.deepcopy(each.original_module))
        result = load()
    # They stay packed for inference, and so give the bits that they were saved with.
    for each in wrappers if is_trainable else ():
        floats = decoded(each.modules_to_save[adapter_name])
        each.modules_to_save.add_module(adapter_name, floats.requires_grad_())
    return result


def _on_floats(wrapper: Any, method: str, *args: Any, **kwargs: Any) -> None:
    """Quantizing again would round away much of an adapter, so a merged layer is a float one.

    Once no adapter is merged, the quantized layer comes back, and with it the bits of before.
    """
    chain = [wrapper]  # Adapters of different kinds wrap each other.
    while "base_layer" in chain[-1].base_layer._modules:
        chain.append(chain[-1].base_layer)
    inner = chain[-1]
    layer: Any = inner.base_layer
    if isinstance(layer, QUANTIZED):
        vars(inner)[PACKED], layer = layer, decoded(layer)
    # The adapter was made for a weight of outputs by inputs.
    transposed = is_transposed(layer)
    rows = linear_of(nn.Parameter(layer.weight.data.T), layer.bias) if transposed else layer
    inner._modules["base_layer"] = rows
    try:
        getattr(type(wrapper), method)(wrapper, *args, **kwargs)
    finally:
        if transposed:
            layer.weight.data = rows.weight.data.T.contiguous()
        if PACKED in vars(inner) and not any(each.merged for each in chain):
            layer = vars(inner).pop(PACKED).to(layer.weight).train(layer.training)
        inner._modules["base_layer"] = layer


def _counts(model: Any) -> tuple[int, int]:
    trainable, total = type(model).get_nb_trainable_parameters(model)
    return trainable, total + sizes.packed_elems(model)
