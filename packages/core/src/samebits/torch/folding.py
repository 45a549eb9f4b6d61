"""Folded weights for the layers. Folding runs on the host, so a weight is folded only once."""

from collections.abc import Mapping
from typing import NamedTuple

import torch

import samebits as sb
from samebits import spec
from samebits.arrays import Array, HostArray
from samebits.folding import weight
from samebits.formats.layout import Layout
from samebits.ops.call import Call
from samebits.ops.fold import FoldedWeight, fold_on, row_amax
from samebits.ops.prepare import check_weight

BUFFERS = ("tiles", "rows")


class Fold(NamedTuple):
    """How a layer folds each weight that it is given."""

    check_outliers: bool = True
    amax: HostArray | None = None
    """Each row's A, if the weight is some columns of a wider one."""
    if_possible: bool = False
    """Whether a weight that cannot be folded is left unfolded, and not refused."""


def check_foldable(w: sb.QuantizedTensor) -> None:
    """Raises if the format or the shape rules folding out, whatever the values and the backend."""
    check_weight(w, fold=True)
    if (k := w.shape[-1]) > (most := spec.load().fold.max_k):
        raise sb.ShapeError(f"w has rows of {k}; a folded weight's are at most {most}")


def fold(
    w: sb.QuantizedTensor, how: Fold, backend: str | None, device: torch.device
) -> FoldedWeight:
    """w may be anywhere. Only its tiles go to the device."""
    check_foldable(w)
    return fold_on(_call(backend, device), w, check=how.check_outliers, amax=how.amax)


def with_tiles(
    like: FoldedWeight,
    buffers: Mapping[str, Array],
    n: int | None,
    backend: str | None,
    device: torch.device,
) -> FoldedWeight:
    """A weight from tiles that exist, which every backend takes. They are copied only if they are
    elsewhere. With one more dimension they are a stack of such weights, and with `n` the rows of
    several. Those can only multiply.
    """
    shape = *buffers["rows"].shape[:-2], n or like.shape[0], like.shape[1]
    layout = Layout.of(like.layout.encoding, shape)
    no_planes = dict.fromkeys(layout.planes, torch.empty(0, device="cpu"))
    described = sb.QuantizedTensor(layout, like.dtype, no_planes, like._groups)
    made = weight.Folded({name: buffers[name] for name in BUFFERS}, like._kept, like._padding)
    return FoldedWeight(described, _call(backend, device), made)


def checked_row_amax(w: sb.QuantizedTensor) -> HostArray:
    """Tests a whole matrix for outliers before it is cut, and gives each row's A."""
    check_foldable(w)
    return row_amax(w, check=True)


def _call(backend: str | None, device: torch.device) -> Call:
    return Call(backend, {"x": torch.empty(0, device=device)})
