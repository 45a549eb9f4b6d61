"""Makes the linear layers of one model, and decides what becomes of a weight that cannot fold."""

import functools
import warnings

import torch
from torch import Tensor

import samebits as sb
from samebits.torch import folding, held
from samebits.torch.linear import Linear, check_arithmetic, quantize_weight

_STAND_IN = "q8_0"
_MOST_NAMED = 4


class Builder:
    def __init__(self, backend: str | None, exact: bool, fold: bool) -> None:
        check_arithmetic(exact, fold)
        self._backend, self._exact, self._fold = backend, exact, fold
        self._unfolded: dict[str, str] = {}
        """For each such layer, the cause."""

    def linear(
        self, name: str, w: sb.QuantizedTensor, bias: Tensor | None, device: torch.device
    ) -> Linear:
        make = functools.partial(
            Linear.from_quantized, backend=self._backend, device=device, exact=self._exact
        )
        if not self._fold:
            return make(w, bias)
        # A backend that lacks the folded matmul raises, since a model's bits must not depend on it.
        try:
            folding.check_foldable(w)
        except sb.UnsupportedError as error:
            cause = str(error)
        else:
            try:
                return make(w, bias, fold=True)
            except sb.OutlierError:
                cause = "it has outliers"
        if w.layout.encoding.format.matmul:
            self._unfolded[name] = cause
            return make(w, bias)
        w = sb.to_host(w)
        try:
            floats = held.as_tensor(sb.dequantize(w, "float32")).to(device)
            stand_in = quantize_weight(floats, _STAND_IN, self._backend, {})
        except sb.ShapeError as error:
            raise sb.ShapeError(f"layer {name} cannot be folded ({cause}), and {error}") from None
        stand_in.dtype = w.dtype
        layer = make(stand_in, bias)
        planes = {key: plane.copy() for key, plane in w.planes.items()}  # Not those of a file.
        layer._original = sb.QuantizedTensor(w.layout, w.dtype, planes)
        self._unfolded[name] = f"{cause}; it is now {_STAND_IN}, as {w.format} has no other matmul"
        return layer

    def warn(self) -> None:
        if not (count := len(self._unfolded)):
            return
        named = [f"{name} ({cause})" for name, cause in self._unfolded.items()][:_MOST_NAMED]
        more = f", and {count - len(named)} more" * (count > len(named))
        warnings.warn(f"these layers were left unfolded: {', '.join(named)}{more}", stacklevel=3)
