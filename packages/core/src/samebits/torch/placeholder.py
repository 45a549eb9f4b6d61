"""What a quantized layer has for a `weight`."""

from typing import Any

import torch
from torch import Tensor

import samebits as sb
from samebits.torch import caller

MARK = "_reproducible_backend"
"""What each linear layer of a reproducible model has."""


def _refusal(operation: object) -> sb.Error:
    return sb.UnsupportedError(
        f"the weight is quantized, which rules out {operation}. No adapter can start from it, "
        "and a layer whose owner reads its weight must be excluded. "
        "samebits.dequantize(layer.quantized_weight()) gives its floats"
    )


class _Packed(Tensor):
    """Has a float weight's shape, dtype and device, which libraries ask for. It takes no part in
    any operation, since one that changed it would be lost.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, operation: Any, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        raise _refusal(operation)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":
            raise _refusal("setting its data")
        super().__setattr__(name, value)

    def __getitem__(self, index: Any) -> Tensor:
        """TRL multiplies by slices of a head itself. Each is cut from one dequantized copy."""
        own = vars(self)
        if "_floats" not in own:
            if MARK in vars(own["_layer"]):
                caller.warn(
                    "a layer's weight is read as floats, and what is computed from them is not "
                    "reproducible. Call the layer to get the bits of samebits.Model"
                )
            own["_floats"] = own["_layer"]._floats(self.dtype)
        floats: Tensor = own["_floats"]
        return floats[index]

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"quantized weight of shape {tuple(self.shape)} on {self.device}"


def of(layer: object, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    weight = Tensor._make_wrapper_subclass(_Packed, shape, dtype=dtype, device=device)
    vars(weight)["_layer"] = layer
    return weight


def check_own(layer: object, weight: object) -> None:
    """peft gives a layer its own weight back when it takes an adapter off."""
    if getattr(weight, "_layer", None) is not layer:
        raise _refusal("replacing it")
