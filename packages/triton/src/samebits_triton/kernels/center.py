"""center: the offset of nested scales, and each scale less it (quantize.nested_offset).

The sum is a balanced tree, so a program can take TILE neighbouring leaves, and the next pass the
results of this one.
"""

from typing import Any

import triton
import triton.language as tl

from samebits.backend import Request, Workspace
from samebits.backend.collected import plans
from samebits.formats import geometry
from samebits.formats.layout import ceil_div
from samebits_triton import tuning
from samebits_triton.kernels import encoders, floats
from samebits_triton.kernels.quantize_blocks import X_FILL
from samebits_triton.kernels.tiles import tile_index
from samebits_triton.launch import Launch


@triton.jit
def _add_in_pairs(values: tl.tensor, ROUNDS: tl.constexpr) -> tl.tensor:
    for _ in tl.static_range(ROUNDS):
        values = tl.sum(tl.reshape(values, (values.numel // 2, 2)), 1)
    return values


@triton.jit(do_not_specialize=["count"])
def add_scales(
    values: tl.tensor,
    kept: tl.tensor,
    sums: tl.tensor,
    sums_kept: tl.tensor,
    count: tl.tensor,
    TILE_LOG2: tl.constexpr,
    OUTER_LOG2: tl.constexpr,
) -> None:
    """`kept` is how many scales each value stands for, and None if the values are the scales."""
    index = tile_index(1 << TILE_LOG2)
    total = _add_in_pairs(tl.load(values + index, index < count, X_FILL), OUTER_LOG2)
    if kept is None:
        # No scale is negative, so only a NaN makes a NaN.
        sizes = tl.sum(tl.reshape((index < count).to(tl.int64), (total.numel, 1 << OUTER_LOG2)), 1)
        counts, total = tl.where(total == total, sizes, 0), tl.where(total == total, total, 0.0)
    else:
        counts = tl.load(kept + index, index < count, X_FILL)
    tl.store(sums + tile_index(1), _add_in_pairs(total, TILE_LOG2 - OUTER_LOG2))
    tl.store(sums_kept + tl.program_id(0), tl.sum(counts, 0))


@triton.jit(do_not_specialize=["count"])
def center_scales(
    scales: tl.tensor,
    total: tl.tensor,
    kept: tl.tensor,
    centered: tl.tensor,
    offset_ptr: tl.tensor,
    count: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    only, index = tl.arange(0, 1), tile_index(TILE)
    mean = floats.divide(tl.load(total + only), tl.load(kept + only).to(tl.float32))
    offset = tl.where(floats.is_finite(mean) & (mean >= encoders.BLOCK_FLOOR), mean, 0.0)
    tl.store(offset_ptr + only, offset, tl.program_id(0) == 0)
    tl.store(
        centered + index, tl.load(scales + index, index < count, X_FILL) - offset, index < count
    )


@plans("center")
def plan(request: Request, work: Workspace, launch: Launch) -> None:
    buffers = request.buffers
    scales, (total,), tile = buffers["scales"], request.layout.shape, tuning.CENTER_TILE_ELEMS
    logs = {"TILE_LOG2": tile, "OUTER_LOG2": request.layout.block_elems}
    logs = {name: size.bit_length() - 1 for name, size in logs.items()}
    values: list[Any] = [scales, None]
    count = total
    levels = geometry.sum_levels(total, tile)
    partial = work.take(geometry.sum_workspace(levels))
    for level, programs in enumerate(levels):
        sums = [partial[f"{name}.{level}"] for name in ("sums", "kept")]
        launch(add_scales, programs, *values, *sums, count, **logs)
        values, count = sums, programs
    results = buffers["centered"], buffers["offset"]
    programs = max(ceil_div(total, tile), 1)
    launch(center_scales, programs, scales, *values, *results, total, TILE=tile)
