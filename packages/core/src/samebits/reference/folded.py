"""The folded matmul (spec/operations/folded_matmul.yaml), and the operations that inherit it."""

import numpy as np

from samebits import spec
from samebits.arrays import HostArray
from samebits.backend import Buffers, Request
from samebits.backend.collected import plans
from samebits.folding import rows, tiles
from samebits.folding.tiling import COLUMNS, Tiling, k_tiles
from samebits.reference import floats


@plans("fold_activations")
def fold_activations(request: Request, inputs: Buffers) -> dict[str, HostArray]:
    constants, m, k = spec.load().fold, request.tokens, request.sizes["K"]
    limit, ticks = np.float32(constants.limit), np.float32(constants.ticks)
    x = np.pad(floats.read(inputs["x"]).reshape(m, k), ((0, 0), (0, k_tiles(k) * COLUMNS - k)))
    x = x.reshape(m, k_tiles(k), COLUMNS)
    amax = np.abs(x).max(axis=2, keepdims=True)
    top = amax.max(axis=1, keepdims=True)
    usable = np.isfinite(top) & (top >= np.float32(constants.amax_floor))

    def truncated(values: HostArray) -> HostArray:
        return np.where(usable, values, floats.ZERO).astype(np.int64)

    floor = np.float32(spec.load().arithmetic.block_floor)
    total = truncated(np.abs(x) * (limit / np.maximum(amax, floor))).sum(axis=2, keepdims=True)
    h = np.clip(total // COLUMNS + constants.height_margin, constants.least_height, constants.limit)
    t = truncated(amax * (ticks / top)) + 1
    big_t, big_h = (t * h).sum(axis=1, keepdims=True), h.sum(axis=1, keepdims=True)
    b = np.maximum(constants.budget - 2 * big_h, (constants.budget - big_h) >> 1)
    multipliers = -(-t * b // big_t) | 1
    dx = top * (big_t.astype(np.float32) / (ticks * (constants.limit * b).astype(np.float32)))
    codes = np.rint(x * (floats.ONE / (dx * multipliers.astype(np.float32))))

    finite = np.isfinite(top) & (dx < np.float32(constants.step_ceiling))
    usable &= finite
    steps = np.where(finite, np.where(usable, dx, floats.ZERO), floats.NAN)
    return {
        "codes": truncated(codes),
        "multipliers": np.where(usable, multipliers, 1),
        "steps": floats.write(steps, "float32"),
    }


def folded_codes(tiling: Tiling, weight_tiles: HostArray, factor: HostArray) -> HostArray:
    """w8, for all rows and columns of the tiles. `factor` is a column of each row's F."""
    held = tiles.unpack(tiling, weight_tiles)
    code = held.pop("code")

    def per_element(values: HostArray) -> HostArray:
        if "phase" not in held:
            return np.repeat(values, code.shape[1] // values.shape[1], axis=1)
        tile, column = np.divmod(np.arange(code.shape[1]), COLUMNS)
        in_tile = (held["phase"][:, tile] + column) // tiling.sub_block_elems
        return np.take_along_axis(values, tile * tiling.fields["factor"].values + in_tile, axis=1)

    def product(name: str) -> HostArray:
        value = floats.from_ue8m0(held[name]) if tiling.ue8m0_scales else floats.read(held[name])
        if (multiples := held.get(f"sub_{name}")) is None:
            return value
        return np.repeat(value, multiples.shape[1] // value.shape[1], axis=1) * multiples

    if tiling.float_levels:
        level = floats.from_e4m3(code)
        folded = np.rint(level * per_element(held["factor"].astype(np.float32)))
        return np.where(factor == 0, floats.ZERO, folded)
    qw = np.array(tiling.table, np.int32)[code] if tiling.table else code.astype(np.int32)
    qw -= tiling.code_offset + (per_element(held["zero_point"]) if "zero_point" in held else 0)
    if (r := held.get("factor")) is None:
        r = rows.fixed_point(product("scale") * np.float32(tiling.level_factor), factor)
    total = qw * per_element(r)
    if "minimum" in held:
        mw = -product("minimum") if tiling.adds_minimum else product("minimum")
        total += per_element(rows.fixed_point(-mw, factor))
    bits = spec.load().fold.fraction_bits
    return (total + (1 << bits - 1)) >> bits


def _activations(request: Request, inputs: Buffers) -> tuple[HostArray, HostArray]:
    """Each m * qx, and a column of Dx."""
    if "x" in inputs:
        x = fold_activations(request, inputs)
    else:
        x = {name: inputs[f"x.{name}"] for name in ("codes", "multipliers", "steps")}
    m, blocks = request.tokens, k_tiles(request.sizes["K"])
    codes = x["codes"].reshape(m, blocks, COLUMNS).astype(np.float64)
    scaled = codes * x["multipliers"].reshape(m, blocks, 1)
    return scaled.reshape(m, blocks * COLUMNS), x["steps"].reshape(m, 1)


def _sums(request: Request, x: HostArray, weight_tiles: HostArray, factors: HostArray) -> HostArray:
    w8 = folded_codes(request.tiling, weight_tiles, factors[:, :1])[: request.sizes["N"]]
    # Integers below 2^53 add exactly in f64, in whatever order BLAS takes them.
    return (x @ w8.astype(np.float64).T).astype(np.int32)


def _result(
    sums: HostArray, dx: HostArray, factors: HostArray, bias: HostArray | None
) -> HostArray:
    y: HostArray = sums.astype(np.float32) * (dx * factors[: sums.shape[1], 1])
    return y if bias is None else y + floats.read(bias)


@plans("folded_sums")
def folded_sums(request: Request, inputs: Buffers) -> HostArray:
    return _sums(request, _activations(request, inputs)[0], inputs["tiles"], inputs["rows"])


@plans("folded_matmul")
def folded_matmul(request: Request, inputs: Buffers) -> HostArray:
    x, dx = _activations(request, inputs)
    sums = _sums(request, x, inputs["tiles"], inputs["rows"])
    y = _result(sums, dx, inputs["rows"], inputs.get("bias"))
    return floats.write(y, request.attributes["dtype"])


@plans("grouped_matmul")
def grouped_matmul(request: Request, inputs: Buffers) -> HostArray:
    x, dx = _activations(request, inputs)
    experts = inputs["experts"].ravel()
    y = np.full((len(experts), request.sizes["N"]), floats.NAN)
    for expert in np.intersect1d(experts, np.arange(request.sizes["E"])):
        (pairs,) = np.nonzero(experts == expert)
        tokens, factors = pairs // (len(experts) // len(x)), inputs["rows"][expert]
        sums = _sums(request, x[tokens], inputs["tiles"][expert], factors)
        bias = inputs["bias"][expert] if "bias" in inputs else None
        y[pairs] = _result(sums, dx[tokens], factors, bias)
    return floats.write(y, request.attributes["dtype"])
