"""One rank's columns of a folded weight."""

from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

import samebits as sb
from samebits.arrays import HostArray
from samebits.folding import rows
from samebits.folding.tiling import Tiling
from samebits.torch.folding import Fold
from samebits.torch.linear import Linear

_AMAX = "row_amax"


class FoldedColumns(Linear):
    """They fold by the whole rows' A, which their planes do not tell, so the state has that too."""

    _fold: Fold
    _row_steps: Tensor

    @classmethod
    def of(
        cls, w: sb.QuantizedTensor, amax: HostArray, backend: str | None, device: torch.device
    ) -> Self:
        return cls._of(w, None, backend, device, True, Fold(check_outliers=False, amax=amax))

    def row_steps(self) -> Tensor:
        """Each row's Dw. A rank without columns needs it too, and has none in its tiles."""
        self._row_steps = self._row_steps.to(self._held.device)
        return self._row_steps

    def _hold(self, w: sb.QuantizedTensor, device: torch.device) -> None:
        super()._hold(w, device)
        assert self._fold.amax is not None
        with np.errstate(all="ignore"):
            factors = rows.factors(Tiling.of(w.layout), self._fold.amax)
        self._row_steps = torch.from_numpy(factors[:, 1].copy()).to(device)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        amax = torch.tensor(self._fold.amax, device=self._held.device)
        destination[self._key(prefix, _AMAX)] = amax

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *more: Any) -> None:
        *_, missing_keys, _, errors = more
        key, others = self._key(prefix, _AMAX), dict(state_dict)
        if (amax := others.pop(key, None)) is None:
            missing_keys.append(key)
        elif (amax.shape, amax.dtype) != ((self.out_features,), torch.float32):
            errors.append(f"{key}: expected {self.out_features} values in float32")
        else:
            before, weight = self._fold, self._held
            self._fold = before._replace(amax=sb.to_host(amax).copy())
            super()._load_from_state_dict(others, prefix, *more)
            if self._held is weight:  # The planes were missing or refused.
                self._fold = before
