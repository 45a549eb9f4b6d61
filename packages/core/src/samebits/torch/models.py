"""Which of a model's layers are quantized, and swapping them."""

import collections
import contextlib
import functools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from torch import Tensor, nn

import samebits as sb
from samebits.encoding import Encoding
from samebits.files import selection
from samebits.layout import Layout
from samebits.torch.linear import Linear
from samebits.torch.saving import save_pretrained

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
    layers = choose(model, format, params, include, exclude)
    for name, layer in layers.items():
        check_finite(name, layer.weight)
    # Each float layer is let go as soon as it is swapped.
    for name in list(layers):
        new = Linear.from_linear(layers.pop(name), format, backend=backend, exact=exact, **params)
        model.set_submodule(name, new)
    return mark_quantized(model)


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


def check_finite(name: str, weight: Tensor) -> None:
    if not weight.is_meta and not weight.isfinite().all():
        raise sb.ArgumentError(f"layer {name}: its weight has a NaN or an infinity")


@contextlib.contextmanager
def blame(name: str) -> Iterator[None]:
    try:
        yield
    except (sb.ShapeError, sb.UnsupportedError) as error:
        raise type(error)(f"layer {name}: {error}") from None


def mark_quantized(model: Model) -> Model:
    if hasattr(model, "save_pretrained"):
        # transformers' own would write planes under names that no loader knows.
        vars(model)["save_pretrained"] = functools.partial(save_pretrained, model)
        # By this, peft's prepare_model_for_kbit_training knows to turn checkpointing on.
        vars(model)["is_loaded_in_4bit"] = True
    return model
