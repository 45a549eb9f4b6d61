"""What a loader's layer holds, where its weight may be one that cannot be folded."""

from typing import NamedTuple

import torch

import samebits as sb
from samebits.torch import folding, held
from samebits.torch.folding import Fold

_STAND_IN = "q8_0"


class Choice(NamedTuple):
    held: held.Held
    cause: str | None = None
    """Why it is not folded."""
    original: sb.QuantizedTensor | None = None
    """The weight on the host, if the layer had to take another format."""


def choose(w: sb.QuantizedTensor, backend: str | None, device: torch.device) -> Choice:
    # A backend that lacks the folded matmul raises, since a model's bits must not depend on it.
    try:
        folding.check_foldable(w)
    except (sb.UnsupportedError, sb.ShapeError) as error:
        cause = str(error)
    else:
        try:
            return Choice(held.hold(w, Fold(), backend, device))
        except sb.OutlierError:
            cause = "it has outliers"
    if w.layout.encoding.format.matmul:
        return Choice(held.hold(w, None, backend, device), cause)
    w = sb.to_host(w)
    try:
        stand_in = sb.quantize(sb.dequantize(w, "float32"), _STAND_IN)
    except sb.ShapeError as error:
        raise sb.ShapeError(f"the weight cannot be folded ({cause}), and {error}") from None
    stand_in.dtype = w.dtype
    planes = {key: plane.copy() for key, plane in w.planes.items()}  # Not those of a file.
    return Choice(
        held.hold(stand_in, None, backend, device),
        f"{cause}; it is now {_STAND_IN}, as {w.format} has no other matmul",
        sb.QuantizedTensor(w.layout, w.dtype, planes),
    )
