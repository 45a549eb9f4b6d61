"""The launches of matmul."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from samebits.backend import Cut, Encoding, Request, Workspace
from samebits.backend.collected import plans
from samebits.formats import constants
from samebits.formats.layout import ceil_div
from samebits_vulkan import buffers, tuning, windows
from samebits_vulkan.capabilities import Capabilities
from samebits_vulkan.kernel import Kernel, Launch
from samebits_vulkan.planners import quantize
from samebits_vulkan.planners.paths import require_path
from samebits_vulkan.planners.repack import tiles_window
from samebits_vulkan.shaders import COOPERATIVE
from samebits_vulkan.specialization import LATE_DTYPE, Scalar, dtype_code
from samebits_vulkan.splitting import Axis, split

_TILED_FIELDS = ("sub_scale", "minimum", "sub_minimum", "zero_point")


@functools.cache
def _format_arguments(encoding: Encoding) -> Mapping[str, Scalar | Sequence[int]]:
    known: Mapping[str, Any] = constants.of(encoding)
    return {
        "scale_stride": known["SCALE_STRIDE"],
        "product_factor": known["PRODUCT_FACTOR"],
        "table_words": [word for name, word in known.items() if name.startswith("TABLE_WORD")],
    }


@plans("matmul", "slice_sums", paths=tuning.matmul_paths)
def plan(request: Request, work: Workspace, device: Capabilities) -> list[Launch]:
    require_path(request, tuning.matmul_paths(device))
    sizing = request.activation.matrix[0], request.layout, device, request.path
    before: list[Launch] | None = []
    if request.quantizes_x:
        if fused := tuning.fused_tile(*sizing):
            return _launches(request, fused, device)
        of_x, request = request.quantizing_x(work)
        before = quantize.plan(of_x, work, device)
    assert before is not None, "x is dense"
    return before + _launches(request, tuning.matmul_tile(*sizing), device)


def _launches(request: Request, chosen: tuning.MatmulTile, device: Capabilities) -> list[Launch]:
    operands = request.buffers
    layout, encoding, (n, k) = request.layout, request.layout.encoding, request.layout.shape
    activation, bias, factors = request.activation, operands.get("bias"), operands["tile.factors"]
    floats, fields = operands.get("x"), activation.encoding.fields
    x = (
        {"code": floats}
        if floats is not None
        else {name: operands[f"x.{field.plane}"] for name, field in fields.items()}
    )
    if "minimum" not in encoding.fields:
        x.pop("sum", None)  # Nothing reads it, and the lookup may need its binding.
    outer_blocks = (encoding.nested and encoding.nested.block_elems) or 1
    m, x_blocks = activation.matrix[0], activation.line_blocks
    x_pitch = activation.row_codes if floats is None else k
    cut, parts = (request.cut, len(request.cut.slices)) if request.cut else (Cut.whole(k), 1)
    tile, crossing, block = buffers.tile(layout), layout.blocks_cross_rows, layout.block_elems

    x_whole = k % chosen.step_elems == 0 and x["code"].address % windows.VECTOR_BYTES == 0
    dtypes = [
        dtype_code(None if each is None else each.dtype) for each in (floats, operands["out"], bias)
    ]
    # On a CPU each pipeline takes a second to compile, so all dtypes share one.
    early = [LATE_DTYPE] * len(dtypes) if device.is_cpu else dtypes
    kernel = Kernel.of(
        chosen.shader,
        encoding,
        X_WHOLE=x_whole,
        X_DTYPE=dtypes[0] if floats is None else early[0],
        OUT_DTYPE=early[1],
        BIAS_DTYPE=early[2],
        **chosen.constants,
    )
    # Matrices multiply at least four times as fast as dots.
    group_work = chosen.rows * chosen.tokens * k // (4 if chosen.shader in COOPERATIVE else 1)
    common = {
        **_format_arguments(encoding),
        "k": k,
        "x_pitch": x_pitch,
        "first_slice": cut.slices.start,
        "units": cut.units,
        "slice_pitch": n if request.cut else 0,
        "out_pitch": parts * n,
        "tile_bytes": tile.factor_bytes,
        **{f"{name}_at": tile.field_at.get(name, 0) for name in _TILED_FIELDS},
        "late_dtypes": int.from_bytes(dtypes, "little"),
    }

    def part(tokens: range, rows: range) -> Launch:
        bound = {
            f"x_{name}": windows.of_items(array, (tokens, count), (range(count), 1))
            for name, array in x.items()
            for count in [x_pitch if name == "code" else x_blocks]
        }
        bound["codes"] = tiles_window(operands["tile.codes"], rows)
        blocks = windows.covering(range(rows.start * k, rows.stop * k), block)
        outer = windows.covering(blocks, outer_blocks)
        if encoding.nested is not None:
            bound["outer"] = windows.of_items(operands["tile.outer"], (range(1 + outer.stop), 1))
            bound["lookup"] = windows.whole(operands["lookup"])
        if tile.field_at:
            bound["factors"] = tiles_window(factors, rows)
        elif crossing:
            bound["factors"] = windows.of_items(factors, (blocks, 1))
        else:
            bound["factors"] = windows.of_items(factors, (rows, int(layout.lines > 1)))
        if bias is not None:
            bound["bias"] = windows.of_items(bias, (rows, 1))
        bound["out"] = windows.of_items(
            operands["out"], (tokens, parts * n), (range(parts), n), (rows, 1)
        )
        groups = ceil_div(len(tokens), chosen.tokens) * ceil_div(len(rows), chosen.rows)
        groups *= parts if chosen.shader == "matmul_prefill" else 1
        sizes = {
            "m": len(tokens),
            "n": len(rows),
            "skipped": rows.start * k % block,
            "skipped_blocks": blocks.start % outer_blocks,
            "first_outer": outer.start,
            "last_outer": outer.stop - 1,
        }
        return Launch(kernel, groups, bound, common | sizes, group_work)

    return split(part, device, Axis(m), Axis(n, buffers.TILE_ROWS))
