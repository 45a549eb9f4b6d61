"""What a quantized layer is made from: the checks of its arguments, and its weight."""

from typing import Any

import torch
from torch import Tensor

import samebits as sb
from samebits.folding.tiling import check_folds
from samebits.formats.encoding import Encoding
from samebits.torch import held


def check_operands(w: Any, bias: Tensor | None, exact: bool, fold: bool) -> None:
    if not isinstance(w, sb.QuantizedTensor):
        raise sb.DTypeError(f"w is a {type(w).__name__}; expected a QuantizedTensor")
    if len(w.shape) != 2:
        raise sb.ShapeError(f"w has shape {w.shape}; expected a matrix")
    if bias is not None and bias.shape != w.shape[:1]:
        raise sb.ShapeError(f"bias has shape {tuple(bias.shape)}; expected {w.shape[:1]}")
    check_encoding(w.layout.encoding, exact, fold)


def device_of(w: sb.QuantizedTensor, named: Any) -> torch.device:
    plane = next(iter(w.planes.values()))
    own = plane.device if isinstance(plane, Tensor) else "cpu"
    return torch.device(own if named is None else named)


def check_arithmetic(exact: bool, fold: bool) -> None:
    if fold not in (False, True):
        raise sb.ArgumentError(f"fold is {fold!r}; expected True or False")
    if fold and not exact:
        raise sb.ArgumentError(
            "fold=True is an exact matmul, and exact=False is torch's; give only one of them"
        )


def check_encoding(encoding: Encoding, exact: bool, fold: bool) -> None:
    check_arithmetic(exact, fold)
    if fold:
        check_folds(encoding)
    elif exact and not encoding.format.matmul:
        unless = " unless fold=True" * encoding.format.folds
        raise sb.UnsupportedError(
            f"{encoding.format.name} has no matmul{unless}; exact=False decodes it at each call "
            "instead"
        )


def quantize_weight(
    weight: Tensor, format: str, backend: str | None, params: dict[str, Any]
) -> sb.QuantizedTensor:
    if weight.is_meta:
        raise sb.DeviceError("the weight is on the meta device, and has no values to quantize")
    floats = weight.detach()
    floats = floats if held.runs_on(backend, floats.device) else floats.cpu()
    return sb.quantize(floats, format, backend=backend, **params)
