"""Makes the linear layers of one model, and says which of them could not be folded."""

from collections.abc import Iterable

import torch
from torch import Tensor

import samebits as sb
from samebits.formats.encoding import Encoding
from samebits.torch import caller
from samebits.torch.folding import Fold
from samebits.torch.linear import Linear
from samebits.torch.operands import check_arithmetic, check_operands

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
        try:
            layer = Linear._of(w, bias, self._backend, device, True, Fold(if_possible=True))
        except sb.ShapeError as error:
            raise sb.ShapeError(f"layer {name}: {error}") from None
        if layer._unfolded_because:
            self._unfolded[name] = layer._unfolded_because
        return layer

    def warn(self, order: Iterable[str] | None = None) -> None:
        """`order` has the model's layers, if they were not made in their own order."""
        if not (count := len(self._unfolded)):
            return
        names = (name for name in order or self._unfolded if name in self._unfolded)
        named = [f"{name} ({self._unfolded[name]})" for name in names][:_MOST_NAMED]
        more = f", and {count - len(named)} more" * (count > len(named))
        caller.warn(f"these layers were left unfolded: {', '.join(named)}{more}")
