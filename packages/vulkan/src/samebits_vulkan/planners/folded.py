"""The launches of folded_matmul, folded_sums, grouped_matmul and normed_matmul."""

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from samebits.backend import Extent, Request, Slot, Workspace
from samebits.backend.collected import plans
from samebits.folding.tiling import COLUMNS, EXPANDED, FIELDS, ROWS, Tiling, k_tiles
from samebits.formats import constants
from samebits.formats.layout import ceil_div
from samebits_vulkan import folded_tuning, mapping, tuning, windows
from samebits_vulkan.capabilities import Capabilities
from samebits_vulkan.folded_tuning import Tile
from samebits_vulkan.kernel import Kernel, Launch, Window
from samebits_vulkan.planners import fold_activations, sort_choices
from samebits_vulkan.planners.paths import require_path
from samebits_vulkan.shaders import COOPERATIVE
from samebits_vulkan.specialization import LATE_DTYPE, dtype_code
from samebits_vulkan.splitting import Axis, split


@functools.cache
def _constants(tiling: Tiling) -> Mapping[str, Any]:
    stored = {name: field.dtype for name, field in tiling.fields.items() if name != "factor"}
    dtypes = {f"{name.upper()}_DTYPE": dtype_code(stored.get(name)) for name in FIELDS}
    return constants.of_tiling(tiling) | dtypes


class _Weight(NamedTuple):
    tiling: Tiling
    tiles: Slot
    rows: Slot

    @property
    def k_tile_bytes(self) -> int:
        return math.prod(self.tiles.shape[-2:])

    @property
    def arguments(self) -> dict[str, Any]:
        known = _constants(self.tiling)
        return {
            "k_tile_bytes": self.k_tile_bytes,
            "expert_bytes": math.prod(self.tiles.shape[-3:]),
            "expert_rows": self.rows.shape[-2],
            "table_words": [word for name, word in known.items() if name.startswith("TABLE_WORD")],
        }

    def windows(self, experts: range, blocks: range, rows: range) -> dict[str, Window]:
        own, size = windows.covering(rows, ROWS), self.tiling.tile_bytes
        return {
            "weight": windows.of_items(
                self.tiles,
                (experts, math.prod(self.tiles.shape[-3:])),
                (blocks, self.k_tile_bytes),
                (own, size),
                (range(size), 1),
            ),
            "row_factors": windows.of_items(
                self.rows, (experts, 2 * self.rows.shape[-2]), (own, 2 * ROWS), (range(2 * ROWS), 1)
            ),
        }


@plans("folded_matmul", "folded_sums", paths=folded_tuning.paths)
def plan(request: Request, work: Workspace, device: Capabilities) -> list[Launch] | None:
    require_path(request, folded_tuning.paths(device))
    out = request.buffers["out"]
    if not out.nbytes:
        return []
    launches, request = _with_folded_x(request, work, device)
    if launches is None:
        return None
    weight = _Weight(request.tiling, request.buffers["tiles"], request.buffers["rows"])
    m, n, k = math.prod(out.shape[:-1]), request.sizes["N"], request.sizes["K"]
    sizes = folded_tuning.Sizes(m, n, k, request.sizes.get("E"))
    tile = folded_tuning.product_tile(sizes, weight.tiling, device, request.path)
    if tile.expands:
        (copy,) = work.take({"expanded": EXPANDED.extents((n, k))["tiles"]}).values()
        launches += _expanding(weight, copy, n, device)
        weight = _Weight(EXPANDED, copy, weight.rows)

    product = functools.partial(_product, request, work, weight, device)
    blocks, most = range(k_tiles(k)), max(device.window_bytes // weight.k_tile_bytes, 1)
    if len(blocks) <= most:
        return launches + product(tile, blocks, out)
    # The tiles go by K first, so only fewer columns make a window of them smaller.
    sums = out if out.dtype == "int32" else work.take({"sums": Extent(out.shape, "int32")})["sums"]
    for first in blocks[::most]:
        launches += product(tile, blocks[first : first + most], sums)
    dots = folded_tuning.by_dots(sizes, weight.tiling, device, request.path)
    return launches if sums is out else launches + product(dots, range(0), out, sums)


@plans("grouped_matmul", paths=folded_tuning.grouped_paths)
def plan_grouped(request: Request, work: Workspace, device: Capabilities) -> list[Launch] | None:
    """Each entry of `experts` counts as a token."""
    return plan(request, work, device)


@plans("normed_matmul")
def plan_normed(request: Request, work: Workspace, device: Capabilities) -> list[Launch] | None:
    """The dispatch that folds x also makes it."""
    return plan(request, work, device) if request.buffers["out"].nbytes else None


def _with_folded_x(
    request: Request, work: Workspace, device: Capabilities
) -> tuple[list[Launch] | None, Request]:
    """The shaders load x's codes 16 at a time, so any that are not aligned for that are copied."""
    if request.folds_x:
        of_x, request = request.folding_x(work)
        return fold_activations.plan(of_x, work, device), request
    codes = request.buffers["x.codes"]
    if codes.address % windows.VECTOR_BYTES == 0:
        return [], request
    copy = work.take({"aligned": Extent(codes.shape, codes.dtype)})["aligned"]
    launches = mapping.copy_bytes(windows.whole(codes), windows.whole(copy), device)
    return launches, request.with_buffers({"x.codes": copy})


def _expanding(weight: _Weight, copy: Slot, n: int, device: Capabilities) -> list[Launch]:
    copies = folded_tuning.table_copies(weight.tiling, device, 0)
    kernel = Kernel.of("fold_weight", None, TABLE_COPIES=copies, **_constants(weight.tiling))
    expanded = _Weight(EXPANDED, copy, weight.rows)
    group_rows = tuning.THREADS // folded_tuning.TILE_THREADS * ROWS

    def part(blocks: range, rows: range) -> Launch:
        bound = weight.windows(range(1), blocks, rows)
        bound["out"] = expanded.windows(range(1), blocks, rows)["weight"]
        sizes = {"n": len(rows), "out_pitch": expanded.k_tile_bytes}
        groups = len(blocks) * ceil_div(len(rows), group_rows)
        return Launch(kernel, groups, bound, weight.arguments | sizes)

    return split(part, device, Axis(copy.shape[0]), Axis(n, ROWS))


def _product(
    request: Request,
    work: Workspace,
    weight: _Weight,
    device: Capabilities,
    tile: Tile,
    blocks: range,
    out: Slot,
    sums: Slot | None = None,
) -> list[Launch]:
    """The launches for some blocks of K. With no blocks, they make the results of `sums`."""
    buffers, n, x_blocks = request.buffers, request.sizes["N"], k_tiles(request.sizes["K"])
    routes, bias = buffers.get("experts"), None if out.dtype == "int32" else buffers.get("bias")
    m, expert_count = math.prod(out.shape[:-1]), 1 if routes is None else request.sizes["E"]
    choices, height, width = m // request.tokens, tile.constants["ROWS"], tile.constants["TOKENS"]
    dtypes = dtype_code(out.dtype), dtype_code(None if bias is None else bias.dtype)
    # On a CPU each pipeline takes a second to compile, so all dtypes share one.
    early = (LATE_DTYPE, LATE_DTYPE) if device.is_cpu else dtypes
    kernel = Kernel.of(
        tile.shader,
        None,
        GROUPED=routes is not None,
        OUT_DTYPE=early[0],
        BIAS_DTYPE=early[1],
        ALIGNED=n % 4 == 0 and windows.aligned(device, windows.whole(out)),
        **_constants(weight.tiling),
        **tile.constants,
    )
    # Folding costs about as much as four tokens, and matrices are four times as fast as dots.
    group_work = height * (width + 4) * COLUMNS * len(blocks)
    group_work //= 4 if tile.shader in COOPERATIVE else 1
    common = weight.arguments | {
        "k_tiles": len(blocks),
        "x_blocks": x_blocks,
        "out_pitch": n,
        "late_dtypes": int.from_bytes(dtypes, "little"),
        "adds": blocks.start > 0,
        "experts": expert_count,
        "choices": choices,
    }
    order = None
    if routes is not None and width > 1:
        # Where K is split, the last product has the narrowest tiles, so its extent serves all.
        extent = Extent((sort_choices.order_words(m, width, expert_count),), "int32")
        order = work.take({"order": extent})["order"]

    def part(tokens: range, rows: range, experts: range) -> Launch:
        of_x = windows.covering(tokens, choices)
        columns = range(blocks.start * COLUMNS, blocks.stop * COLUMNS)
        bound = weight.windows(experts, blocks, rows) | {
            "x_codes": windows.of_items(
                buffers["x.codes"], (of_x, x_blocks * COLUMNS), (columns, 1)
            ),
            "x_multipliers": windows.of_items(
                buffers["x.multipliers"], (of_x, x_blocks), (blocks, 1)
            ),
            "x_steps": windows.of_items(buffers["x.steps"], (of_x, 1)),
            "out": windows.of_items(out, (tokens, n), (rows, 1)),
        }
        if sums is not None:
            bound["sums"] = windows.of_items(sums, (tokens, n), (rows, 1))
        if bias is not None:
            bound["bias"] = windows.of_items(bias, (experts, n), (rows, 1))
        if routes is not None:
            bound["experts"] = windows.of_items(routes, (tokens, 1))
        sizes = {
            "m": len(tokens),
            "n": len(rows),
            "first_expert": experts.start,
            "own_experts": len(experts),
            "skipped": tokens.start % choices,
        }
        tiles, sort_work = ceil_div(len(tokens), width), 0
        if order is not None:
            own = len(tokens), width, len(experts)
            bound["order"] = windows.of_items(order, (range(sort_choices.order_words(*own)), 1))
            tiles, sort_work = sort_choices.tiles(*own), sort_choices.group_work(len(tokens))
        groups = tiles * ceil_div(len(rows), height)
        return Launch(kernel, groups, bound, common | sizes, group_work + sort_work)

    launches = split(part, device, Axis(m), Axis(n, ROWS), Axis(expert_count))
    if order is None:
        return launches
    return [each for launch in launches for each in sort_choices.with_sort(launch, width, device)]
