"""fold_activations, and x as the folded products read it.

A program takes ROWS tokens: in registers if RESIDENT, or else read three times from the cache.
Tensors are indexed [block, token, column].
"""

from typing import NamedTuple

import triton
import triton.language as tl

from samebits import spec
from samebits.arrays import dtypes
from samebits.backend import Array, Extent, Request, Workspace
from samebits.backend.collected import plans
from samebits.folding.tiling import k_tiles
from samebits.formats.layout import ceil_div
from samebits_triton import strides, tuning
from samebits_triton.kernels import floats, overlap, pointwise
from samebits_triton.kernels.fold_source import FILL, Source, amax_bits, load, normed
from samebits_triton.kernels.folding import COLUMNS
from samebits_triton.launch import Launch

_FOLD = spec.load().fold
LIMIT, TICKS, BUDGET = map(tl.constexpr, (_FOLD.limit, _FOLD.ticks, _FOLD.budget))
HEIGHT_MARGIN, LEAST_HEIGHT = map(tl.constexpr, (_FOLD.height_margin, _FOLD.least_height))
AMAX_FLOOR = tl.constexpr(dtypes.f32_bits(_FOLD.amax_floor))
STEP_CEILING = tl.constexpr(_FOLD.step_ceiling)
BLOCK_FLOOR = tl.constexpr(dtypes.f32_bits(spec.load().arithmetic.block_floor))
_TWO_TO_23 = tl.constexpr(dtypes.f32_bits(2.0**23))


class Folded(NamedTuple):
    """x's planes. If it has `ratios`, it is staged, and its codes are in operand order."""

    codes: Array
    multipliers: Array
    steps: Array
    ratios: Array = None
    """Blocks by tokens: the previous block's m over this one's, modulo 2^32."""


@triton.jit
def _truncated(value: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """Truncates a value of 0 to 2^23 to an int32. Any other value gives an arbitrary integer."""
    if PTX:
        # Several times as fast as a conversion.
        CODE: tl.constexpr = "add.rz.f32 $0, $1, 0f4B000000;"
        return tl.inline_asm_elementwise(CODE, "=r,r", [value], tl.int32, True, 1) - _TWO_TO_23
    else:
        return tl.where(value < 2.0**23, value, 0.0).to(tl.int32)


@triton.jit
def _heights(x: tl.tensor, amax: tl.tensor, exists: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    scale = floats.divide(LIMIT, floats.from_bits(tl.maximum(amax, BLOCK_FLOOR)))
    total = tl.sum(_truncated(tl.abs(x) * scale, PTX), 2, keep_dims=True)
    h = tl.minimum(tl.maximum(total // COLUMNS + HEIGHT_MARGIN, LEAST_HEIGHT), LIMIT)
    return tl.where(exists, h, 0)


@triton.jit
def _ticks(amax: tl.tensor, per_unit: tl.tensor, usable: tl.tensor) -> tl.tensor:
    return tl.where(usable, floats.from_bits(amax) * per_unit, 0.0).to(tl.int32) + 1


@triton.jit
def _ratio(previous: tl.tensor, multiplier: tl.tensor) -> tl.tensor:
    """previous / multiplier modulo 2^32. Each Newton step doubles the inverse's 5 right bits."""
    inverse = 3 * multiplier ^ 2
    for _ in tl.static_range(3):
        inverse *= 2 - multiplier * inverse
    return previous * inverse


@triton.jit
def _store_codes(
    out: Folded, codes: tl.tensor, index: tl.tensor, in_out: tl.tensor, STAGED: tl.constexpr
) -> None:
    """`index` counts the blocks of all tokens."""
    if STAGED:
        words = tl.reshape(codes, (codes.shape[0], codes.shape[1], 4, 8, 4))
        codes = tl.reshape(tl.permute(words, (0, 1, 3, 2, 4)), codes.shape)
    tl.store(out.codes + index * COLUMNS + tl.arange(0, COLUMNS), codes, in_out)


@triton.jit(do_not_specialize=["m", "blocks", "eps_bits"])
def fold_activations(
    source: Source,
    out: Folded,
    m: tl.tensor,
    k: tl.tensor,
    blocks: tl.tensor,
    x_stride: tl.tensor,
    up_stride: tl.tensor,
    eps_bits: tl.tensor,
    ROWS: tl.constexpr,
    BLOCKS: tl.constexpr,
    RESIDENT: tl.constexpr,
    PTX: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    overlap.wait_for_earlier(OVERLAP)
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[None, :, None]
    # The last token stands in for those past it, so that only the stores need their mask.
    read_token, block = tl.minimum(token, m - 1), tl.arange(0, BLOCKS)[:, None, None]
    rows = source.x + read_token * x_stride
    if source.sum is None:
        x = load(rows, block, k)
    else:
        x = normed(source, read_token * k, block, k, eps_bits, PTX)
    if source.up is not None:
        up = load(source.up + read_token * up_stride, block, k)
        x = floats.round_to(pointwise.gated(x, up, PTX), source.x.dtype.element_ty, PTX)
    amax = amax_bits(x)

    top = tl.max(amax, 0, keep_dims=True)
    if not RESIDENT:
        for first in range(BLOCKS, blocks, BLOCKS):
            more = amax_bits(load(rows, first + block, k))
            top = tl.maximum(top, tl.max(more, 0, keep_dims=True))
    usable = (top >= AMAX_FLOOR) & (top < floats.EXPONENT)
    per_unit = floats.divide(TICKS, floats.from_bits(top))

    h = _heights(x, amax, block < blocks, PTX)
    # T and H share a word, and so one exchange between the warps.
    both = (_ticks(amax, per_unit, usable) * h).to(tl.int64) << 32 | h
    if not RESIDENT:
        for first in range(BLOCKS, blocks, BLOCKS):
            x = load(rows, first + block, k)
            amax = amax_bits(x)
            h = _heights(x, amax, first + block < blocks, PTX)
            both += (_ticks(amax, per_unit, usable) * h).to(tl.int64) << 32 | h
    both = tl.sum(both, 0, keep_dims=True)
    big_t, big_h = (both >> 32).to(tl.int32), both.to(tl.int32)
    b = tl.maximum(BUDGET - 2 * big_h, (BUDGET - big_h) >> 1)
    dx = floats.from_bits(top) * floats.divide(big_t, (b * LIMIT).to(tl.float32) * TICKS)
    finite = (top < floats.EXPONENT) & (dx < STEP_CEILING)
    usable &= finite
    tl.store(out.steps + token, floats.nan_unless(finite, tl.where(usable, dx, 0.0)), token < m)

    last = tl.zeros_like(top)
    for first in range(0, 1 if RESIDENT else blocks, BLOCKS):
        if not RESIDENT:
            x = load(rows, first + block, k)
            amax = amax_bits(x)
        multiplier = (_ticks(amax, per_unit, usable) * b - 1) // big_t + 1 | 1
        multiplier = tl.where(usable, multiplier, 1)
        scale = floats.divide(1.0, dx * multiplier.to(tl.float32))
        codes = floats.nearest_integer(x * scale)
        codes = tl.where(usable, codes, 0).to(tl.int8)
        index, in_out = token * blocks + first + block, (token < m) & (first + block < blocks)
        _store_codes(out, codes, index, in_out, out.ratios is not None)
        tl.store(out.multipliers + index, multiplier, in_out)
        if out.ratios is not None:
            before = tl.broadcast_to((block - 1) & (BLOCKS - 1), multiplier.shape)
            previous = tl.where(block == 0, last, tl.gather(multiplier, before, 0))
            ratios = out.ratios + (first + block).to(tl.int64) * m + token
            tl.store(ratios, _ratio(previous, multiplier), in_out)
            last = tl.sum(tl.where(block == BLOCKS - 1, multiplier, 0), 0, keep_dims=True)


@triton.jit(do_not_specialize=["m", "blocks"])
def stage_folded(
    x: Folded,
    out: Folded,
    m: tl.tensor,
    blocks: tl.tensor,
    BLOCKS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """For an x that comes folded. A program takes BLOCKS blocks, of whichever tokens."""
    overlap.wait_for_earlier(OVERLAP)
    index = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)[:, None, None]
    token, block = index // blocks, index % blocks
    in_x = token < m
    codes = tl.load(x.codes + index * COLUMNS + tl.arange(0, COLUMNS), in_x, FILL)
    previous = tl.load(x.multipliers + index - 1, in_x & (block > 0), FILL)
    ratio = _ratio(previous, tl.load(x.multipliers + index, in_x, FILL))
    _store_codes(out, codes, index, in_x, True)
    tl.store(out.ratios + block * m + token, ratio, in_x)


def _fold(request: Request, launch: Launch, ratios: Array = None) -> None:
    m, k, buffers = request.tokens, request.sizes["K"], request.buffers
    tile = tuning.activation_tile(request, launch.interpreted)
    source, resident = Source(*map(buffers.get, Source._fields)), tile.blocks >= k_tiles(k)
    if (source.up or source.sum) and not (resident and k):
        raise strides.DeclinedError  # Core then runs the separate operations.
    eps = request.attributes.get("eps", 0.0)
    launch(
        fold_activations,
        ceil_div(m, tile.tokens),
        source,
        Folded(buffers["codes"], buffers["multipliers"], buffers["steps"], ratios),
        *(m, k, k_tiles(k), *strides.of_rows(source.x), *strides.of_rows(source.up or source.x)),
        dtypes.f32_bits(eps),
        ROWS=tile.tokens,
        BLOCKS=tile.blocks,
        RESIDENT=resident,
        num_warps=tile.warps,
        maxnreg=tile.registers,
    )


def operand(request: Request, work: Workspace, launch: Launch, staged: bool) -> Folded:
    """The x of a folded product, which is floats or folded already.

    The tensor cores need it `staged`.
    """
    m, blocks = request.tokens, k_tiles(request.sizes["K"])
    ratios = work.take({"ratios": Extent((blocks, m), "int32")})["ratios"] if staged else None
    of_x, request = request.folding_x(work) if request.folds_x else (None, request)
    x = Folded(*(request.buffers[f"x.{name}"] for name in Folded._fields[:3]))
    if of_x is not None:
        _fold(of_x, launch, ratios)
    if of_x is not None or not staged:
        return x._replace(ratios=ratios)
    (codes,) = work.take({"staged": Extent(x.codes.shape, "int8")}).values()
    out, each = x._replace(codes=codes, ratios=ratios), tuning.STAGED_FOLDED_BLOCKS
    launch(stage_folded, ceil_div(m * blocks, each), x, out, m, blocks, BLOCKS=each)
    return out


@plans("fold_activations", paths=("resident", "streamed"))
def plan(request: Request, work: Workspace, launch: Launch) -> None:
    _fold(request, launch)
