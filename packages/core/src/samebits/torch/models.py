"""Which of a model's layers are quantized, and swapping them."""

import collections
from collections.abc import Collection, Sequence
from typing import Any, TypeVar

from torch import Tensor, nn

import samebits as sb
from samebits.arrays import dtypes
from samebits.files import selection
from samebits.files.loaders.names import is_linear_weight
from samebits.files.schemes import int4
from samebits.files.schemes.base import is_stack
from samebits.formats.encoding import Encoding
from samebits.formats.layout import Layout
from samebits.torch import caller, methods
from samebits.torch.builder import Builder, folds
from samebits.torch.decoding import has_adapters, is_transposed
from samebits.torch.operands import check_encoding, quantize_weight

ModuleT = TypeVar("ModuleT", bound=nn.Module)


def quantize_model(
    model: ModuleT,
    format: str,
    backend: str | None = None,
    *,
    exact: bool = True,
    fold: bool = False,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    **params: Any,
) -> ModuleT:
    """Swaps a model's linear layers in place, and returns it. Heads and tied weights stay float.

    With `fold`, a weight that cannot be folded is left unfolded, with a warning.
    """
    if has_adapters(model):
        raise sb.ArgumentError("the model has adapters; quantize it first, and add them after")
    layers, params = choose(model, format, params, exact, fold, include, exclude)
    builder = Builder(backend, exact, fold)
    for name, layer in layers.items():
        check_weight(name, layer.weight)
        if layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer):
            raise sb.ArgumentError(
                f"layer {name}: it has hooks, such as a device_map's, which would be lost"
            )
    try:
        # Each float layer is let go as soon as it is swapped.
        for name in list(layers):
            old = layers.pop(name)
            w = quantize_weight(outputs_by_inputs(old, old.weight), format, backend, params)
            new = builder.linear(name, w, old.bias, old.weight.device)
            new._was_transposed = is_transposed(old)
            model.set_submodule(name, new.train(old.training))
    finally:  # What has a quantized layer must be saved our way, even if memory ran out.
        methods.update(model)
    builder.warn()
    return model


def choose(
    model: nn.Module,
    format: str,
    params: dict[str, Any],
    exact: bool,
    fold: bool,
    include: Sequence[str],
    exclude: Sequence[str],
    tied: Collection[str] = (),
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The layers and the format's parameters, by the rules for checkpoints. It raises now if any
    layer cannot take the format.
    """
    encoding = Encoding.of(format, params)
    check_encoding(encoding, exact, folds(encoding, exact, fold))
    chosen = select(model, include, exclude, tied)
    for name, layer in chosen.items():
        try:
            Layout.of(encoding, tuple(outputs_by_inputs(layer, layer.weight).shape))
        except (sb.ShapeError, sb.UnsupportedError) as error:
            raise type(error)(f"layer {name}: {error}") from None
    if stack := next((n for n, p in model.named_parameters() if is_stack(n, p.shape)), None):
        caller.warn(f"stacked experts, such as {stack}, stay float")
    if format == int4.FORMAT and params.get("block_size") is None:
        widths = (outputs_by_inputs(layer, layer.weight).shape[1] for layer in chosen.values())
        params = {**params, "block_size": int4.fitting_block(widths)}
    return chosen, params


def select(
    model: nn.Module, include: Sequence[str], exclude: Sequence[str], tied: Collection[str]
) -> dict[str, Any]:
    """The linear layers to quantize. `tied` names the weights that are yet to be tied."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    owners = collections.Counter(map(id, parameters.values()))
    diffusers = any(hasattr(type(each), "register_to_config") for each in model.modules())
    candidates: dict[str, Any] = {
        f"{name}.weight": layer
        for name, layer in model.named_modules()
        if name and is_linear(layer) and owners[id(layer.weight)] == 1
        if is_linear_weight(f"{name}.weight", diffusers=diffusers)
        if f"{name}.weight" not in tied
    }
    names = selection.narrow(candidates, parameters, include, exclude)
    if not names:
        raise sb.ArgumentError(
            "the model has no float linear layer to quantize; heads, tied weights and subclasses "
            "of nn.Linear stay float"
        )
    return {name.removesuffix(".weight"): candidates[name] for name in names}


def is_linear(layer: nn.Module) -> bool:
    """A subclass may do anything in its forward, or have its owner read the weight."""
    return type(layer) is nn.Linear or is_transposed(layer)


def outputs_by_inputs(layer: nn.Module | None, weight: Tensor) -> Tensor:
    return weight.T if is_transposed(layer) else weight


def check_weight(name: str, weight: Tensor) -> None:
    dtypes.float_name(weight.dtype, f"the dtype of layer {name}")
    if weight.is_meta:
        raise sb.DeviceError(f"layer {name}: its weight is on the meta device, and has no values")
    if not weight.isfinite().all():
        raise sb.ArgumentError(f"layer {name}: its weight has a NaN or an infinity")


# Models that were pickled refer to it by this name.
_save_pretrained = methods.save_pretrained
