"""The launches of prepare and unprepare, which are the same but for their direction."""

import functools
from collections.abc import Callable

from samebits.backend import Array, Request, Workspace
from samebits.backend.collected import plans
from samebits.formats.layout import ceil_div
from samebits_vulkan import buffers, mapping, specialization, tuning, windows
from samebits_vulkan.buffers import CHUNK_ELEMS, TILE_ROWS
from samebits_vulkan.capabilities import Capabilities
from samebits_vulkan.kernel import Kernel, Launch, Window
from samebits_vulkan.splitting import Axis, split


def tiles_window(buffer: Array, rows: range) -> Window:
    """Of a prepared buffer that has one line of bytes per tile."""
    tiles, tile_bytes = windows.covering(rows, TILE_ROWS), buffer.shape[1]
    return windows.of_bytes(buffer, tiles.start * tile_bytes, tiles.stop * tile_bytes)


@plans("prepare", "unprepare")
def plan(request: Request, work: Workspace, device: Capabilities) -> list[Launch]:
    operands = dict(request.buffers)
    if request.op == "prepare":
        operands |= work.keep(buffers.prepared(request.layout))
    layout, encoding, (n, k) = request.layout, request.layout.encoding, request.layout.shape
    back, tile, columns = request.op == "unprepare", buffers.tile(layout), operands.get("columns")

    def directed(stored: Window, tiled: Window) -> dict[str, Window]:
        return {"source": tiled, "out": stored} if back else {"source": stored, "out": tiled}

    def groups(rows: range, row_threads: int) -> int:
        return ceil_div(ceil_div(len(rows), TILE_ROWS) * TILE_ROWS * row_threads, tuning.THREADS)

    def codes(rows: range) -> Launch:
        field, pitch = encoding.fields["code"], layout.row_codes
        # Only the last row can be followed by a nibble of padding that its pitch leaves out.
        stop = layout.lines * layout.line_values("code") if rows.stop == n else rows.stop * pitch
        stored = windows.of_field(
            operands[field.plane], field, (range(rows.start * pitch, stop), 1)
        )
        bound = directed(stored, tiles_window(operands["tile.codes"], rows))
        if columns is not None:
            bound["columns"] = windows.of_items(columns, (range(k), 1))
        code_by_code = columns is not None or pitch % field.record_values > 0
        constants = {
            "UNPREPARES": back,
            "CODE_BY_CODE": code_by_code,
            "REORDERS": columns is not None,
        }
        return Launch(
            Kernel.of("repack_codes", encoding, **constants),
            groups(rows, ceil_div(k, CHUNK_ELEMS) * CHUNK_ELEMS // tuning.REPACK_RUN_ELEMS),
            bound,
            {"n": len(rows), "k": k, "code_pitch": pitch, "code_count": stop - rows.start * pitch},
        )

    def values(name: str, rows: range) -> Launch:
        field = encoding.fields[name]
        count = ceil_div(k, field.elems or 1)
        stored = windows.of_field(operands[field.plane], field, (rows, count), (range(count), 1))
        return Launch(
            Kernel.of(
                "repack_field", None, UNPREPARES=back, **specialization.of_field("scale", field)
            ),
            groups(rows, count),
            directed(stored, tiles_window(operands["tile.factors"], rows)),
            {
                "n": len(rows),
                "row_values": count,
                "field_at": tile.field_at[name],
                "tile_bytes": tile.factor_bytes,
            },
        )

    parts: list[Callable[[range], Launch]] = [codes]
    parts += [functools.partial(values, name) for name in tile.field_at]
    launches = [each for part in parts for each in split(part, device, Axis(n, TILE_ROWS))]
    if not tile.field_at:
        scales = operands[encoding.fields["scale"].plane], operands["tile.factors"]
        ends = directed(*map(windows.whole, scales))
        launches += mapping.copy_bytes(ends["source"], ends["out"], device)
    if layout.nested is not None and not back:
        start = 0
        for name in ("nested_offset", "nested_scale"):
            plane = operands[encoding.fields[name].plane]
            copy = windows.of_bytes(operands["tile.outer"], start, start + plane.nbytes)
            launches += mapping.copy_bytes(windows.whole(plane), copy, device)
            start += plane.nbytes
    return launches
