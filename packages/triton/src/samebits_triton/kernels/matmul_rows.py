"""matmul, for int8 weights that are summed by whole rows (matmul.whole_row).

One kernel serves a scale per weight row and a single scale: they differ in a stride. With SPLITS
above 1, programs share K and write int32 sums, which `add_splits` adds exactly before the one
epilogue, so the bias is added once.
"""

import triton
import triton.language as tl

from samebits.backend import Extent, Request, Workspace
from samebits.formats.layout import ceil_div
from samebits_triton import static, tuning
from samebits_triton.kernels import floats, overlap, tiles
from samebits_triton.kernels.matmul_blocks import BIAS_FILL, WORKSPACE_FILL
from samebits_triton.kernels.terms import WEIGHT_FILL, X_FILL, load_within
from samebits_triton.launch import Launch


@triton.jit
def _store_result(
    acc: tl.tensor,
    x: static.Fields,
    weight: static.Fields,
    bias: tl.tensor,
    out: tl.tensor,
    token: tl.tensor,
    feature: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    FORMAT: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    """matmul.whole_row_output. The brackets and the roundings are the spec's."""
    DTYPE: tl.constexpr = out.dtype.element_ty
    x_absmax = floats.read_factor(tl.load(x.scale + token, token < m, X_FILL))
    weight_scale = weight.scale + feature * FORMAT.scale_stride
    weight_absmax = floats.read_factor(tl.load(weight_scale, feature < n, WEIGHT_FILL))
    y = weight_absmax * (x_absmax * (acc.to(tl.float32) * FORMAT.product_factor))
    if bias is not None:
        addend = floats.flush(floats.upcast(tl.load(bias + feature, feature < n, BIAS_FILL)))
        y = floats.flush(floats.round_to(y, DTYPE, PTX) + floats.round_to(addend, DTYPE, PTX))
    tl.store(out + token * n + feature, floats.downcast(y, DTYPE, PTX), (token < m) & (feature < n))


@triton.jit(do_not_specialize=["m"])
def matmul_rows(
    x: static.Fields,
    weight: static.Fields,
    bias: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    FORMAT: tl.constexpr,
    TOKENS: tl.constexpr,
    FEATURES: tl.constexpr,
    STEP: tl.constexpr,
    RAGGED: tl.constexpr,
    SPLITS: tl.constexpr,
    PTX: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """With SPLITS above 1, `out` is the workspace of SPLITS by M by N sums."""
    overlap.wait_for_earlier(OVERLAP)
    tile_count, steps = tl.num_programs(0) // SPLITS, tl.cdiv(k, STEP)
    tile, split = tl.program_id(0) % tile_count, tl.program_id(0) // tile_count
    token, feature = tiles.matmul_tile(tile, m, n, TOKENS, FEATURES, tl.int64)
    token, feature = token[:, None], feature[None, :]
    # Rows past the end repeat the last one and are not stored, so only K needs a mask.
    lane = tl.arange(0, STEP)
    x_codes = x.code + tl.minimum(token, m - 1) * k + lane[None, :]
    weight_codes = weight.code + tl.minimum(feature, n - 1) * k + lane[:, None]

    acc = tl.zeros((TOKENS, FEATURES), tl.int32)
    for step in range(split * steps // SPLITS, (split + 1) * steps // SPLITS):
        column = step * STEP
        qx = load_within(x_codes + column, lane[None, :] < k - column, X_FILL, RAGGED)
        qw = load_within(weight_codes + column, lane[:, None] < k - column, WEIGHT_FILL, RAGGED)
        acc = tl.dot(qx, qw, acc, out_dtype=tl.int32)

    if SPLITS > 1:
        rows = split.to(tl.int64) * m + token
        tl.store(out + rows * n + feature, acc, (token < m) & (feature < n))
    else:
        _store_result(acc, x, weight, bias, out, token, feature, m, n, FORMAT, PTX)


@triton.jit(do_not_specialize=["m"])
def add_splits(
    partials: tl.tensor,
    x: static.Fields,
    weight: static.Fields,
    bias: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    FORMAT: tl.constexpr,
    FEATURES: tl.constexpr,
    SPLITS: tl.constexpr,
    PTX: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    overlap.wait_for_earlier(OVERLAP)
    token, feature = tiles.output_run(n, FEATURES)
    acc = tl.zeros((FEATURES,), tl.int32)
    for i in tl.static_range(SPLITS):
        acc += tl.load(partials + (i * m + token) * n + feature, feature < n, WORKSPACE_FILL)
    _store_result(acc, x, weight, bias, out, token, feature, m, n, FORMAT, PTX)


def plan(request: Request, work: Workspace, launch: Launch, tile: tuning.MatmulTile) -> None:
    buffers = request.buffers
    encoding, (n, k), m = request.layout.encoding, request.layout.shape, request.tokens
    x = static.planes_of(request.activation.encoding, buffers, "x.")
    weight, bias, out = static.planes_of(encoding, buffers), buffers.get("bias"), buffers["out"]
    splits = tuning.WHOLE_ROW_SPLITS if tile.split else 1
    if tile.split:
        (partials,) = work.take({"partials": Extent((splits, m, n), "int32")}).values()
    shared = {"FORMAT": static.format_of(encoding), "SPLITS": splits}
    launch(
        matmul_rows,
        ceil_div(m, tile.tokens) * ceil_div(n, tile.features) * splits,
        x,
        weight,
        *((None, partials) if tile.split else (bias, out)),
        *(m, n, k),
        TOKENS=tile.tokens,
        FEATURES=tile.features,
        STEP=tile.step_elems,
        RAGGED=k % tile.step_elems > 0,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **shared,
    )
    if tile.split:
        features = tuning.SUM_TILE_FEATURES
        arguments = (partials, x, weight, bias, out, m, n)
        launch(add_splits, m * ceil_div(n, features), *arguments, FEATURES=features, **shared)
