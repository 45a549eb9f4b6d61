"""The floats that fold_activations folds: x itself, or what a fused product makes of it.

Tensors are indexed [block, token, column].
"""

from typing import NamedTuple

import triton
import triton.language as tl

from samebits import spec
from samebits.backend import Array
from samebits_triton.kernels import floats, pointwise, rms_norm
from samebits_triton.kernels.folding import COLUMNS, RUN

FILL = tl.constexpr(spec.load().common_fill("fold_activations", "normed_matmul", "gated_matmul"))


class Source(NamedTuple):
    """gated_matmul has `up`, and normed_matmul has the three after it."""

    x: Array
    up: Array
    change: Array
    weight: Array
    sum: Array


@triton.jit
def _read(rows: tl.tensor, column: tl.tensor, k: tl.tensor) -> tl.tensor:
    return floats.upcast(tl.load(rows + column, column < k, FILL))


@triton.jit
def load(rows: tl.tensor, block: tl.tensor, k: tl.tensor) -> tl.tensor:
    """With a load for each run, few threads share a block, and so few repeat its divisions."""
    x, first = 0.0, block[:, :, :, None] * COLUMNS + tl.arange(0, RUN)
    for run in tl.static_range(COLUMNS // RUN):
        loaded = _read(rows[:, :, :, None], first + run * RUN, k)
        x = tl.where(tl.arange(0, COLUMNS // RUN)[:, None] == run, loaded, x)
    return tl.reshape(x, (block.numel, rows.numel, COLUMNS))


@triton.jit
def amax_bits(x: tl.tensor) -> tl.tensor:
    """The bits of each block's amax."""
    return tl.max(floats.bits_of(x) & floats.MAGNITUDE, 2, keep_dims=True)


@triton.jit
def _of_rows(x: tl.tensor) -> tl.tensor:
    """Tokens by columns. A thread then reduces all that it holds before any exchange."""
    return tl.reshape(tl.permute(x, (1, 0, 2)), (x.shape[1], x.shape[0] * COLUMNS))


@triton.jit
def normed(
    source: Source,
    start: tl.tensor,
    block: tl.tensor,
    k: tl.tensor,
    eps_bits: tl.tensor,
    PTX: tl.constexpr,
) -> tl.tensor:
    """normed_matmul.value, for the whole rows at these offsets. It stores their sum."""
    DTYPE: tl.constexpr = source.x.dtype.element_ty
    column = block * COLUMNS + tl.arange(0, COLUMNS)
    x, change = _read(source.x + start, column, k), _read(source.change + start, column, k)
    weight = _read(source.weight, column, k)
    x = floats.downcast(pointwise.added(x, change, PTX), DTYPE, PTX)
    tl.store(source.sum + start + column, x, column < k)

    x = floats.upcast(x)
    s = rms_norm.scale_for(floats.bits_of(floats.largest_magnitude(_of_rows(x), 1)))[None, :, None]
    total = tl.sum(_of_rows(rms_norm.squares(x * s)), 1)[None, :, None]
    r = rms_norm.inverse_rms(total, s, k, eps_bits)
    return floats.round_to(rms_norm.weighted(x * s * r, weight), DTYPE, PTX)
