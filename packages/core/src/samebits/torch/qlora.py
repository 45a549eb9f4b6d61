"""The weight that a backward pass multiplies by, for QLoRA's formats, in few calls of torch.

`unfolding` takes any folded weight, but some thirty views for each layer, and a step of training
waits for the host. So these views of the tiles are made once. docs/backends.md has their layout.
"""

import torch
from torch import Tensor

from samebits import spec
from samebits.folding.tiling import COLUMNS, ROWS, Tiling, level_factor
from samebits.formats.layout import Layout, ceil_div
from samebits.ops.fold import FoldedWeight
from samebits.torch import unfolding


def takes(w: FoldedWeight) -> bool:
    """Whether it is nf4 or fp4, with each block in one row."""
    is_flat = w.layout.encoding.format.blocks.span == "flat"
    return is_flat and not w.layout.blocks_cross_rows and len(w.shape) == 2 and 0 not in w.shape


class Planes:
    """Gives the planes of the whole tiles, padding included, in the format without nesting.

    The tiles hold nested scales only as the r of fold.codes. The forward pass uses those too, so
    they stand in for the stored scales, which are 3% of the weight and can stay on the host.
    """

    def __init__(self, w: FoldedWeight) -> None:
        tiles, encoding = w._buffers["tiles"], w.layout.encoding
        k_tiles, row_tiles, _ = tiles.shape
        self.layout = Layout.of(encoding.unnested, (row_tiles * ROWS, k_tiles * COLUMNS))
        (field,) = Tiling.of(w.layout, tiles).fields.values()

        self._code, self._scale = (self.layout.encoding.fields[name] for name in ("code", "scale"))
        self._words = unfolding.words_by_row(tiles, 0, self._code.bits)
        scales = tiles[..., field.start :].view(getattr(torch, field.dtype))
        scales = scales[:: ceil_div(self.layout.block_elems, COLUMNS)]
        self._scales = torch.unflatten(scales, 2, (ROWS // 2, -1, 2)).permute(1, 4, 2, 0, 3)
        steps = w._buffers["rows"][:, 1].view(row_tiles, 2, ROWS // 2, 1, 1)
        self._row_steps = steps if encoding.nested else None
        self._zero = steps.new_zeros(())
        self._unit = 2.0 ** -spec.load().fold.fraction_bits / level_factor(encoding)

    def __call__(self) -> dict[str, Tensor]:
        codes = unfolding.in_stored_order(self._code, self._words.contiguous().view(torch.uint8))
        scales = self._zero.new_empty(self._scales.shape)
        if self._row_steps is None:
            scales.copy_(self._scales)
        else:
            torch.addcmul(self._zero, self._scales, self._row_steps, value=self._unit, out=scales)
        return {self._code.plane: codes.view(-1), self._scale.plane: scales.view(-1)}
