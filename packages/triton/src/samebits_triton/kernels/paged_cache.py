"""The paged cache: where a key lies in it, how a head is quantized, and write_cache.

One head of one page of S slots is five arrays (write_cache.layout):

    kh [S, D] int8 | kl [S, D] int8 | values [D, S] int8 | dk [S] f32 | dv [S] f32
"""

import triton
import triton.language as tl

from samebits import spec
from samebits.backend import Request, Workspace
from samebits.backend.collected import plans
from samebits.formats.layout import ceil_div
from samebits_triton import nn_tuning, strides
from samebits_triton.kernels import elementary, floats, overlap
from samebits_triton.launch import Launch

_CONSTANTS = spec.load().constants("paged_attention")
LIMIT = tl.constexpr(float(_CONSTANTS.limit))
FACTOR_FLOOR = tl.constexpr(_CONSTANTS.factor_floor)
AMAX_CEILING = tl.constexpr(float(_CONSTANTS.amax_ceiling))
_OPERANDS = spec.load().operations["write_cache"].operands
FILL, NO_SLOT = tl.constexpr(_OPERANDS["k"].fill), tl.constexpr(_OPERANDS["slots"].fill)
# The low half of a sum with this is the rounded code + 128, whose high byte is the code's.
SPLIT_ROUNDER = tl.constexpr(floats.ROUNDER.value + 128)


@triton.jit
def entries(
    cache_ptr: tl.tensor, page_head: tl.tensor, slot: tl.tensor, D: tl.constexpr, S: tl.constexpr
) -> tl.tuple:
    """Where the kh, kl, values, dk and dv of some slots start. `page_head` is page * G + head."""
    start = cache_ptr.to(tl.pointer_type(tl.int8)) + page_head * (S * (3 * D + 8))
    high, steps = start + slot * D, (start + 3 * S * D).to(tl.pointer_type(tl.float32)) + slot
    return high, high + S * D, start + 2 * S * D + slot, steps, steps + S


@triton.jit
def quantize(x: tl.tensor, FRACTION: tl.constexpr, PTX: tl.constexpr) -> tl.tuple:
    """write_cache.codes. For each row: its unrounded codes, its step, and whether it is finite.

    The codes of a row that does not count as finite are arbitrary.
    """
    amax = floats.largest_magnitude(x, 1)
    finite = amax < AMAX_CEILING
    step = floats.divide_moderate(tl.where(finite, amax, 0.0), LIMIT, PTX)
    step = elementary.floored(step, FACTOR_FLOOR)
    scale = tl.where(step > 0.0, floats.divide_moderate(LIMIT * FRACTION, amax, PTX), 0.0)
    return x * scale[:, None], step, finite


@triton.jit
def split_bytes(rounded: tl.tensor) -> tl.tuple:
    """The signed bytes for which a code is 256 * high + low, from the code plus SPLIT_ROUNDER."""
    bits = floats.bits_of(rounded)
    return (bits >> 8).to(tl.int8), (bits - 128).to(tl.int8)


@triton.jit(do_not_specialize=["tokens", "heads", "pages"])
def write_cache(
    cache_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    pages: tl.tensor,
    k_token_stride: tl.tensor,
    k_head_stride: tl.tensor,
    v_token_stride: tl.tensor,
    v_head_stride: tl.tensor,
    D: tl.constexpr,
    S: tl.constexpr,
    TOKENS: tl.constexpr,
    ELEMS: tl.constexpr,
    PTX: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A program takes one head of TOKENS tokens, whose values are neighbours if their slots are."""
    overlap.wait_for_earlier(OVERLAP)
    head, column = (tl.program_id(0) % heads).to(tl.int64), tl.arange(0, ELEMS)
    token = (tl.program_id(0) // heads).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    slot = tl.load(slots_ptr + token, token < tokens, NO_SLOT)
    given = (token < tokens)[:, None] & (column < D)[None, :]
    k = (k_ptr + token * k_token_stride + head * k_head_stride)[:, None] + column[None, :]
    v = (v_ptr + token * v_token_stride + head * v_head_stride)[:, None] + column[None, :]
    keys, dk, k_finite = quantize(floats.upcast(tl.load(k, given, FILL)), 256, PTX)
    values, dv, v_finite = quantize(floats.upcast(tl.load(v, given, FILL)), 1, PTX)

    finite = k_finite & v_finite  # write_cache.non_finite
    high, low = split_bytes(tl.where(finite[:, None], keys, 0.0) + SPLIT_ROUNDER)
    values = tl.where(finite[:, None], floats.nearest_integer(values), 0).to(tl.int8)

    in_cache = (slot >= 0) & (slot // S < pages)
    written = in_cache[:, None] & (column < D)[None, :]
    page_head = (slot // S).to(tl.int64) * heads + head
    at_high, at_low, at_values, at_dk, at_dv = entries(cache_ptr, page_head, slot % S, D, S)
    tl.store(at_high[:, None] + column[None, :], high, written)
    tl.store(at_low[:, None] + column[None, :], low, written)
    # In one dimension, so that neighbouring threads take neighbouring tokens.
    at_values = at_values[None, :] + column[:, None] * S
    tl.store(tl.ravel(at_values), tl.ravel(tl.trans(values)), tl.ravel(tl.trans(written)))
    tl.store(at_dk, tl.where(finite, dk, 0.0), in_cache)
    tl.store(at_dv, floats.nan_unless(finite, dv), in_cache)


@plans("write_cache")
def plan(request: Request, work: Workspace, launch: Launch) -> None:
    cache, k, v, slots = (request.buffers[name] for name in ("cache", "k", "v", "slots"))
    tokens, heads, pages, d, page_size = (request.sizes[name] for name in "TGPDS")
    few = tokens <= nn_tuning.MOST_DECODE_TOKENS
    tile = nn_tuning.DECODE_WRITE_CACHE_TILE if few else nn_tuning.WRITE_CACHE_TILE
    tile = nn_tuning.row_tile(tile, tokens, d, launch.interpreted)
    launch(
        write_cache,
        ceil_div(tokens, tile.rows) * heads,
        *(cache, k, v, slots, tokens, heads, pages, *strides.of_rows(k, 2), *strides.of_rows(v, 2)),
        D=d,
        S=page_size,
        TOKENS=tile.rows,
        ELEMS=tile.elems,
        num_warps=tile.warps,
    )
