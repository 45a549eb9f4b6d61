"""The steps of the spec that a row-parallel layer takes itself, between its exchanges.

Each line of floats is one IEEE operation on any device. Nothing here may be compiled, since a
compiler would fuse them.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from samebits import spec
from samebits.arrays import dtypes


def as_blocks(x: Tensor, count: int) -> Tensor:
    """A matrix as f32 of [tokens, count, columns of a block]."""
    elems = spec.load().fold.block_elems
    return pad(_flush(x.float()), (0, count * elems - x.shape[1])).reshape(len(x), count, elems)


def measure(blocks: Tensor) -> Tensor:
    """The bits of each block's amax, and its height, by the rule fold_activations.heights."""
    constants, magnitudes = spec.load().fold, blocks.abs()
    amax = magnitudes.amax(2, keepdim=True)
    scale = _over(constants.limit, amax.clamp(min=spec.load().arithmetic.block_floor))
    total = _truncated(magnitudes * scale, amax.isfinite()).sum(2)
    height = total // constants.block_elems + constants.height_margin
    height = height.clamp(constants.least_height, constants.limit)
    return torch.stack([amax[..., 0].view(torch.int32), height.int()])


def fold_blocks(blocks: Tensor, measures: Tensor, own: range) -> dict[str, Tensor]:
    """The planes of `fold_activations` for the `own` blocks, from the measures of all blocks."""
    constants, amax, h = spec.load().fold, measures[0].view(torch.float32), measures[1].long()
    top = amax.amax(1, keepdim=True)
    usable = top.isfinite() & (top >= constants.amax_floor)
    t = _truncated(amax * _over(constants.ticks, top), usable).long() + 1
    big_t, big_h = (t * h).sum(1, keepdim=True), h.sum(1, keepdim=True)
    b = torch.maximum(constants.budget - 2 * big_h, (constants.budget - big_h) >> 1)
    multipliers = (t[:, own.start : own.stop] * b + big_t - 1) // big_t | 1
    dx = top * (big_t.float() / ((constants.limit * b).float() * constants.ticks))
    codes = (blocks * _over(1, dx * multipliers.float())[..., None]).round()

    finite = top.isfinite() & (dx < constants.step_ceiling)
    usable &= finite
    return {
        "codes": _truncated(codes, usable[..., None]).to(torch.int8).flatten(1),
        "multipliers": torch.where(usable, multipliers, 1).int(),
        "steps": torch.where(finite, torch.where(usable, dx, 0), torch.nan).flatten(),
    }


def scale_sums(sums: Tensor, dx: Tensor, dw: Tensor) -> Tensor:
    """The spec's rule folded_matmul.output, up to the bias."""
    return sums.float() * (dx[:, None] * dw)


def add_slices(sums: Tensor) -> Tensor:
    """The spec's rule matmul.order, up to the bias. A `sum` would choose its own order."""
    total = sums[0]
    for each in sums[1:]:
        total = total + each
    return total


def finish(total: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The bias, the one rounding, and arithmetic.nan."""
    if bias is not None:
        total = _flush(total + _flush(bias.float()))
    y, nan = total.to(dtype), spec.load().arithmetic.nan(dtypes.name_of(dtype))
    bits = y.view(torch.int32 if dtype.itemsize == 4 else torch.int16)
    return bits.masked_fill(y.isnan(), nan).view(dtype)


def _over(numerator: float, denominator: Tensor) -> Tensor:
    """With a Python number on either side, torch would multiply by a reciprocal."""
    return torch.full_like(denominator, numerator) / denominator


def _truncated(values: Tensor, usable: Tensor) -> Tensor:
    """A NaN or an infinity has no defined integer, so what is not usable becomes 0 first."""
    return torch.where(usable, values, 0).int()


def _flush(values: Tensor) -> Tensor:
    """The spec's rule arithmetic.subnormals. The product keeps the sign."""
    return torch.where(values.abs() < torch.finfo(values.dtype).tiny, values * 0, values)
