"""linear. A program holds every partial sum of TOKENS by FEATURES results (linear.order)."""

import triton
import triton.language as tl

from samebits import spec
from samebits.arrays import striding
from samebits.backend import Request, Workspace
from samebits.backend.collected import plans
from samebits.formats.layout import ceil_div
from samebits_triton import nn_tuning
from samebits_triton.kernels import elementary, floats, overlap
from samebits_triton.launch import Launch

_CONSTANTS = spec.load().constants("linear")
LANES = tl.constexpr(_CONSTANTS.lanes)
HALVINGS = tl.constexpr(_CONSTANTS.lanes.bit_length() - 1)
FACTOR_FLOOR = tl.constexpr(_CONSTANTS.factor_floor)
FILL = tl.constexpr(spec.load().common_fill("linear"))
UNROLL = tl.constexpr(nn_tuning.LINEAR_UNROLL)


@triton.jit
def _factors(rows: tl.tensor, column: tl.tensor, k: tl.tensor) -> tl.tensor:
    """No partial sum is ever -0, so the fill's product changes none."""
    return elementary.floored(floats.upcast(tl.load(rows + column, column < k, FILL)), FACTOR_FLOOR)


@triton.jit
def _add_by_scan(sums: tl.tensor, products: tl.tensor, STEPS: tl.constexpr) -> tl.tensor:
    """For long rows in the interpreter, whose scans add in order. A GPU's do not."""
    products = tl.reshape(products, (sums.shape[0], sums.shape[1], STEPS, LANES))
    step = tl.arange(0, STEPS)[None, None, :, None]
    running = tl.cumsum(tl.where(step == 0, sums[:, :, None, :] + products, products), 2)
    return tl.sum(tl.where(step == STEPS - 1, running, 0.0), 2)


@triton.jit(do_not_specialize=["m"])
def linear(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    TOKENS: tl.constexpr,
    FEATURES: tl.constexpr,
    STEPS: tl.constexpr,
    PTX: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    overlap.wait_for_earlier(OVERLAP)
    program, feature_tiles = tl.program_id(0), tl.cdiv(n, FEATURES)
    token = (program // feature_tiles).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None, None]
    feature = (program % feature_tiles).to(tl.int64) * FEATURES
    feature += tl.arange(0, FEATURES)[None, :, None]
    # Rows past the end repeat the last one and are not stored.
    x, weight = x_ptr + tl.minimum(token, m - 1) * k, weight_ptr + tl.minimum(feature, n - 1) * k

    sums = tl.zeros((TOKENS, FEATURES, LANES), tl.float32)
    for first in tl.range(0, k, STEPS * LANES, loop_unroll_factor=UNROLL):
        column = first + tl.arange(0, STEPS * LANES)[None, None, :]
        products = _factors(x, column, k) * _factors(weight, column, k)
        if STEPS == 1:
            sums += products
        else:
            sums = _add_by_scan(sums, products, STEPS)
    for i in tl.static_range(1, HALVINGS + 1):  # A sum of two has only one order.
        sums = tl.sum(tl.reshape(sums, (TOKENS, FEATURES, 2, LANES >> i)), 2)
    y = floats.downcast(sums, out_ptr.dtype.element_ty, PTX)
    tl.store(out_ptr + token * n + feature, y, (token < m) & (feature < n))


@plans("linear")
def plan(request: Request, work: Workspace, launch: Launch) -> None:
    x, weight, out = (request.buffers[name] for name in ("x", "weight", "out"))
    (m, n), k = striding.as_matrix(out.shape), request.sizes["K"]
    tile = nn_tuning.linear_tile(m, n, ceil_div(k, LANES.value), launch.interpreted)
    launch(
        linear,
        ceil_div(m, tile.tokens) * ceil_div(n, tile.features),
        *(x, weight, out, m, n, k),
        TOKENS=tile.tokens,
        FEATURES=tile.features,
        STEPS=tile.steps,
    )
