"""Which of a model's layers are quantized, and swapping them."""

import collections
import contextlib
import functools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from torch import Tensor, nn

import samebits as sb
from samebits import dtypes
from samebits.encoding import Encoding
from samebits.files import selection
from samebits.layout import Layout
from samebits.torch.linear import Linear
from samebits.torch.saving import has_adapters, save_pretrained

Model = TypeVar("Model", bound=nn.Module)


def quantize_model(
    model: Model,
    format: str,
    backend: str | None = None,
    *,
    exact: bool = True,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    **params: Any,
) -> Model:
    """Swaps a model's linear layers in place, and returns it. Heads and tied weights stay float."""
    if has_adapters(model):
        raise sb.ArgumentError("the model has adapters; quantize it first, and add them after")
    layers = choose(model, format, params, include, exclude)
    for name, layer in layers.items():
        check_weight(name, layer.weight)
        if layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer):
            raise sb.ArgumentError(
                f"layer {name}: it has hooks, such as a device_map's, which would be lost"
            )
    try:
        # Each float layer is let go as soon as it is swapped.
        for name in list(layers):
            new = Linear.from_linear(
                layers.pop(name), format, backend=backend, exact=exact, **params
            )
            model.set_submodule(name, new)
    finally:  # What has a quantized layer must be saved our way, even if memory ran out.
        mark_quantized(model)
    return model


def choose(
    model: nn.Module,
    format: str,
    params: dict[str, Any],
    include: Sequence[str],
    exclude: Sequence[str],
) -> dict[str, nn.Linear]:
    """By the rules for checkpoints. It raises now if any layer cannot take the format."""
    encoding = Encoding.of(format, params)
    include, exclude = ([p] if isinstance(p, str) else p for p in (include, exclude))
    parameters = dict(model.named_parameters(remove_duplicate=False))
    owners = collections.Counter(map(id, parameters.values()))
    # A subclass may do anything in its forward, or have its owner read the weight.
    candidates = {
        f"{name}.weight": layer
        for name, layer in model.named_modules()
        if name and type(layer) is nn.Linear and owners[id(layer.weight)] == 1
        if selection.is_linear_weight(f"{name}.weight")
    }
    for pattern in include:
        if not any(selection.matches_any(name, [pattern]) for name in candidates):
            raise sb.ArgumentError(f"include pattern {pattern!r} matches no float linear layer")
    for pattern in exclude:
        if not any(selection.matches_any(name, [pattern]) for name in parameters):
            warnings.warn(f"exclude pattern {pattern!r} matches no tensor", stacklevel=3)
    chosen = {
        name.removesuffix(".weight"): layer
        for name, layer in candidates.items()
        if selection.matches_any(name, include or ["*"])
        if not selection.matches_any(name, exclude)
    }
    if not chosen:
        raise sb.ArgumentError("the model has no float linear layer to quantize")
    for name, layer in chosen.items():
        with blame(name):
            Layout.of(encoding, tuple(layer.weight.shape))
    return chosen


def check_weight(name: str, weight: Tensor) -> None:
    dtypes.float_name(weight.dtype, f"the dtype of layer {name}")
    if weight.is_meta:
        raise sb.DeviceError(f"layer {name}: its weight is on the meta device, and has no values")
    if not weight.isfinite().all():
        raise sb.ArgumentError(f"layer {name}: its weight has a NaN or an infinity")


@contextlib.contextmanager
def blame(name: str) -> Iterator[None]:
    try:
        yield
    except (sb.ShapeError, sb.UnsupportedError) as error:
        raise type(error)(f"layer {name}: {error}") from None


def mark_quantized(model: nn.Module) -> None:
    for module in model.modules():
        if hasattr(module, "save_pretrained") and any(
            isinstance(layer, Linear) for layer in module.modules()
        ):
            # transformers' own would write planes under names that no loader knows.
            vars(module)["save_pretrained"] = functools.partial(save_pretrained, module)
            # By this, peft's prepare_model_for_kbit_training knows to turn checkpointing on.
            vars(module)["is_loaded_in_4bit"] = True
