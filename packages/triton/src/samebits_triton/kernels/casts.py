"""The casts. A program takes TILE items, and everything is masked by the item."""

import math

import triton
import triton.language as tl

from samebits import arrays, spec
from samebits.backend import Request, Workspace
from samebits.backend.collected import plans
from samebits_triton import tuning
from samebits_triton.kernels import floats
from samebits_triton.kernels.tiles import launch_over, tile_index
from samebits_triton.launch import Launch

_UE8M0 = spec.load().ue8m0
BIAS_DIFFERENCE = tl.constexpr(_UE8M0.bias_difference)
LARGEST_EXPONENT = tl.constexpr(_UE8M0.largest_exponent)
FILL = tl.constexpr(spec.load().common_fill(*spec.load().casts))


@triton.jit
def _store_pairs(
    out: tl.tensor, even: tl.tensor, odd: tl.tensor, count: tl.tensor, TILE: tl.constexpr
) -> None:
    index = tile_index(2 * TILE)
    tl.store(out + index, tl.interleave(even, odd), index < count)


@triton.jit
def extend_nibbles(
    packed: tl.tensor, out: tl.tensor, byte_count: tl.tensor, count: tl.tensor, TILE: tl.constexpr
) -> None:
    index = tile_index(TILE)
    byte = tl.load(packed + index, index < byte_count, FILL).to(out.dtype.element_ty)
    _store_pairs(out, byte & 15, byte >> 4, count, TILE)


@triton.jit
def extend_bytes(source: tl.tensor, out: tl.tensor, count: tl.tensor, TILE: tl.constexpr) -> None:
    index = tile_index(TILE)
    byte = tl.load(source + index, index < count, FILL)
    tl.store(out + index, byte.to(out.dtype.element_ty), index < count)


@triton.jit
def compact(
    codes: tl.tensor, out: tl.tensor, count: tl.tensor, byte_count: tl.tensor, TILE: tl.constexpr
) -> None:
    index, byte = tile_index(2 * TILE), tile_index(TILE)
    even, odd = tl.split(tl.reshape(tl.load(codes + index, index < count, FILL), (TILE, 2)))
    tl.store(out + byte, (even & 15) | (odd << 4), byte < byte_count)


@triton.jit
def fuse(
    scales: tl.tensor,
    zeros: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    TILE: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    index = tile_index(TILE)
    scale = floats.upcast(tl.load(scales + index, index < count, FILL))
    zero = tl.zeros_like(scale)
    if zeros is not None:
        zero = tl.load(zeros + index, index < count, FILL).to(tl.float32)
    # Triton's minus subtracts from +0, which would lose the sign of a zero.
    offset = (zero * -1.0) * scale
    pair = (floats.downcast(scale, tl.float16, PTX), floats.downcast(offset, tl.float16, PTX))
    _store_pairs(out, pair[0], pair[1], 2 * tl.cast(count, tl.int64), TILE)


@triton.jit
def interleave(
    a: tl.tensor, b: tl.tensor, out: tl.tensor, count: tl.tensor, TILE: tl.constexpr
) -> None:
    index = tile_index(TILE)
    even, odd = tl.load(a + index, index < count, FILL), tl.load(b + index, index < count, FILL)
    _store_pairs(out, even, odd, 2 * tl.cast(count, tl.int64), TILE)


@triton.jit
def adjust_exponents(
    scales: tl.tensor, out: tl.tensor, count: tl.tensor, TILE: tl.constexpr
) -> None:
    index = tile_index(TILE)
    exponent = tl.load(scales + index, index < count, FILL).to(tl.int32) - BIAS_DIFFERENCE
    exponent = tl.minimum(tl.maximum(exponent, 0), LARGEST_EXPONENT)
    tl.store(out + index, exponent.to(tl.uint8), index < count)


@triton.jit
def repeat_scales(
    scales: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
    RUN: tl.constexpr,
    TILE: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    """RUN divides BLOCK, so a run has one scale, which is rounded once."""
    first = tile_index(TILE // RUN) * RUN
    stored = tl.load(scales + first.to(tl.uint64) // BLOCK, first < count, FILL)
    scale = floats.downcast(floats.flush(floats.upcast(stored)), out.dtype.element_ty, PTX)
    tl.store(out + first[:, None] + tl.arange(0, RUN), scale[:, None], first[:, None] < count)


@plans(
    "extend_to_u8",
    "extend_to_u16",
    "compact_to_u4",
    "fuse_scales_and_zeros",
    "interleave_output_dims",
    "adjust_ue8m0_scale_for_half",
    "blockscale_to_groupscale",
)
def plan(request: Request, work: Workspace, launch: Launch) -> None:
    buffers = request.buffers
    first, out = next(iter(buffers.values())), buffers["out"]
    given, count = math.prod(first.shape), math.prod(out.shape)
    match request.op:
        case "extend_to_u8" | "extend_to_u16" if request.attributes.get("bits", 4) == 4:
            byte_count = (count + 1) // 2
            launch_over(launch, extend_nibbles, byte_count, first, out, byte_count, count)
        case "extend_to_u16":
            launch_over(launch, extend_bytes, count, first, out, count)
        case "compact_to_u4":
            launch_over(launch, compact, count, first, out, given, count)
        case "fuse_scales_and_zeros":
            launch_over(launch, fuse, given, first, buffers.get("zeros"), out, given)
        case "interleave_output_dims":
            bits = (arrays.as_integers(buffers[name]) for name in ("a", "b", "out"))
            launch_over(launch, interleave, given, *bits, given)
        case "adjust_ue8m0_scale_for_half":
            launch_over(launch, adjust_exponents, count, first, out, count, light=True)
        case "blockscale_to_groupscale":
            block = request.attributes["block_size"]
            sizes = {"BLOCK": block, "RUN": math.gcd(block, tuning.RUN_ELEMS)}
            launch_over(launch, repeat_scales, count, first, out, count, light=True, **sizes)
