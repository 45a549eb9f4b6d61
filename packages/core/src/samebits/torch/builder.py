"""Makes the linear layers of one model, and says which of them could not be folded."""

import warnings

import torch
from torch import Tensor

import samebits as sb
from samebits.formats.encoding import Encoding
from samebits.torch.folding import Fold
from samebits.torch.linear import Linear, check_arithmetic, check_operands

_MOST_NAMED = 4


def folds(encoding: Encoding, exact: bool, fold: bool) -> bool:
    """A format whose only exact matmul is the folded one is folded without being asked."""
    return fold or (exact and encoding.format.folds and not encoding.format.matmul)


class Builder:
    def __init__(self, backend: str | None, exact: bool, fold: bool) -> None:
        check_arithmetic(exact, fold)
        self._backend, self._exact, self._fold = backend, exact, fold
        self._unfolded: dict[str, str] = {}
        """For each such layer, the cause."""

    def linear(
        self, name: str, w: sb.QuantizedTensor, bias: Tensor | None, device: torch.device
    ) -> Linear:
        if not folds(w.layout.encoding, self._exact, self._fold):
            return Linear.from_quantized(
                w, bias, backend=self._backend, device=device, exact=self._exact
            )
        check_operands(w, bias, exact=False, fold=False)
        layer = Linear.__new__(Linear)
        try:
            layer._begin(w, bias, self._backend, device, True, Fold(if_possible=True))
        except sb.ShapeError as error:
            raise sb.ShapeError(f"layer {name}: {error}") from None
        if layer._unfolded_because:
            self._unfolded[name] = layer._unfolded_because
        return layer

    def warn(self) -> None:
        if not (count := len(self._unfolded)):
            return
        named = [f"{name} ({cause})" for name, cause in self._unfolded.items()][:_MOST_NAMED]
        more = f", and {count - len(named)} more" * (count > len(named))
        warnings.warn(f"these layers were left unfolded: {', '.join(named)}{more}", stacklevel=3)
