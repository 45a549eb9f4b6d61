"""rms_norm. A program takes ROWS rows, and reads them once if RESIDENT, or else three times."""

import triton
import triton.language as tl

from samebits import spec
from samebits.arrays import dtypes, striding
from samebits.backend import Request, Workspace
from samebits.backend.collected import plans
from samebits.formats.layout import ceil_div
from samebits_triton import tuning
from samebits_triton.kernels import elementary, floats, overlap
from samebits_triton.launch import Launch

_CONSTANTS = spec.load().constants("rms_norm")
AMAX_FLOOR = tl.constexpr(dtypes.f32_bits(_CONSTANTS.amax_floor))
SCALED_AMAX = tl.constexpr(dtypes.f32_bits(_CONSTANTS.scaled_amax))
ONE_BITS = tl.constexpr(dtypes.f32_bits(1.0))
FACTOR_FLOOR = tl.constexpr(_CONSTANTS.factor_floor)
FILL = tl.constexpr(spec.load().common_fill("rms_norm"))

_MOST_RESIDENT_ELEMS, _STREAMED_ELEMS, _LEAST_TILE_ELEMS, _WARP_ELEMS = 16384, 2048, 1024, 1024


@triton.jit
def _load(rows: tl.tensor, column: tl.tensor, k: tl.tensor) -> tl.tensor:
    return floats.upcast(tl.load(rows + column, column < k, FILL))


@triton.jit
def scale_for(amax: tl.tensor) -> tl.tensor:
    """The s of rms_norm.sum, from the bits of amax. It is NaN unless that is finite."""
    power = tl.maximum(amax, AMAX_FLOOR) & floats.EXPONENT
    s = floats.from_bits(-power + SCALED_AMAX + ONE_BITS)  # Powers of two divide by exponents.
    return floats.nan_unless(power != floats.EXPONENT, s)


@triton.jit
def squares(t: tl.tensor) -> tl.tensor:
    q = floats.nearest_integer(t).to(tl.int64)
    return q * q


@triton.jit
def inverse_rms(total: tl.tensor, s: tl.tensor, k: tl.tensor, eps_bits: tl.tensor) -> tl.tensor:
    """The r of rms_norm.value, from S."""
    d = floats.divide(total, k) + (floats.from_bits(eps_bits) * s) * s
    return tl.where(d == 0.0, 0.0, floats.divide(1.0, tl.sqrt_rn(d)))


@triton.jit
def weighted(normalized: tl.tensor, weight: tl.tensor) -> tl.tensor:
    return elementary.floored(normalized, FACTOR_FLOOR) * elementary.floored(weight, FACTOR_FLOOR)


@triton.jit(do_not_specialize=["m", "eps_bits"])
def rms_norm(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    m: tl.tensor,
    eps_bits: tl.tensor,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    ELEMS: tl.constexpr,
    RESIDENT: tl.constexpr,
    PTX: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    overlap.wait_for_earlier(OVERLAP)
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    # The last row stands in for those past it, so that only the store needs their mask.
    rows, column = x_ptr + tl.minimum(row, m - 1) * K, tl.arange(0, ELEMS)[None, :]
    x = _load(rows, column, K)

    amax = floats.bits_of(floats.largest_magnitude(x, 1))
    if not RESIDENT:
        for first in range(ELEMS, K, ELEMS):
            more = floats.largest_magnitude(_load(rows, first + column, K), 1)
            amax = tl.maximum(amax, floats.bits_of(more))
    s = scale_for(amax)[:, None]

    total = tl.sum(squares(x * s), 1, keep_dims=True)
    if not RESIDENT:
        for first in range(ELEMS, K, ELEMS):
            total += tl.sum(squares(_load(rows, first + column, K) * s), 1, keep_dims=True)
    r = inverse_rms(total, s, K, eps_bits)

    for first in range(0, 1 if RESIDENT else K, ELEMS):
        if not RESIDENT:
            x = _load(rows, first + column, K)
        y = weighted(x * s * r, _load(weight_ptr, first + column, K))
        y = floats.downcast(y, out_ptr.dtype.element_ty, PTX)
        tl.store(out_ptr + row * K + first + column, y, (row < m) & (first + column < K))


@plans("rms_norm", paths=("resident", "streamed"))
def plan(request: Request, work: Workspace, launch: Launch) -> None:
    x, weight, out = (request.buffers[name] for name in ("x", "weight", "out"))
    m, k = striding.as_matrix(x.shape)
    resident = k <= _MOST_RESIDENT_ELEMS and request.path != "streamed"
    elems = max(triton.next_power_of_2(k), 2)
    elems = elems if resident else min(max(elems // 4, 2), _STREAMED_ELEMS)
    tile = tuning.interpreted_tile_elems(m * k) if launch.interpreted else _LEAST_TILE_ELEMS
    rows = max(tile // elems, 1)
    launch(
        rms_norm,
        ceil_div(m, rows),
        *(x, weight, out, m, dtypes.f32_bits(request.attributes["eps"])),
        K=k,
        ROWS=rows,
        ELEMS=elems,
        RESIDENT=resident,
        num_warps=min(rows * elems // _WARP_ELEMS, 16),
    )
