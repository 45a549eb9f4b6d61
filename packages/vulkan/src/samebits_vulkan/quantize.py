"""The launches of quantize."""

import functools
from collections.abc import Mapping

from samebits.backend import Array, Buffers, Task
from samebits.formats import geometry
from samebits.formats.geometry import FloatLines
from samebits.formats.layout import ceil_div
from samebits_vulkan import tuning, windows
from samebits_vulkan.kernel import Kernel, Launch, Window
from samebits_vulkan.runtime import Capabilities
from samebits_vulkan.specialization import dtype_code
from samebits_vulkan.splitting import Axis, split

# A search tries some twenty scales on each element.
_SEARCH_WORK = 2**22


def reads_in_place(task: Task, x: Array, device: Capabilities) -> bool:
    """Not where blocks wrap around rows with gaps between, or one block outgrows a binding."""
    lines, encoding = geometry.lines_of(task.layout, x), task.layout.encoding
    reach = (encoding.block_elems or tuning.LONG_RUN_ELEMS) * lines.column_stride
    reach += (min(encoding.format.blocks.rows, task.layout.sheet_lines) - 1) * lines.row_stride
    return lines.wrap is None and reach * x.itemsize <= device.window_bytes


class _Quantization:
    """What the launches of one quantize share. Their parts are some lines by some elements."""

    def __init__(self, task: Task, operands: Buffers, device: Capabilities) -> None:
        self.task, self.operands, layout = task, operands, task.layout
        self.lines: FloatLines = geometry.lines_of(layout, operands["x"])
        self.code_pitch = layout.lines * layout.line_values("code") // max(self.lines.number, 1)
        self.run = tuning.quantize_run_elems(
            layout.encoding, self.lines.transposed, operands["x"].itemsize
        )
        self.block_threads = (layout.encoding.block_elems or self.run) // self.run
        self.rows = (
            tuning.patch_rows(layout.encoding, self.block_threads, device)
            if self.lines.transposed
            else 1
        )

    def kernel(self, shader: str, **more: bool) -> Kernel:
        encoding, strided = self.task.layout.encoding, self.lines.column_stride != 1
        x_dtype = dtype_code(self.task.dtype)
        return Kernel.of(
            shader, encoding, X_DTYPE=x_dtype, ROWS=self.rows, STRIDED=strided, RUN=self.run, **more
        )

    def field(self, name: str, *parts: tuple[range, int]) -> Window:
        field = self.task.layout.encoding.fields[name]
        return windows.of_field(self.operands[field.plane], field, *parts)

    def x(self, rows: range, elems: range) -> Window:
        steps = (rows, self.lines.row_stride), (elems, self.lines.column_stride)
        return windows.of_items(self.operands["x"], *steps)

    def aligned(self, bound: Mapping[str, Window], rows: range, device: Capabilities) -> bool:
        itemsize, pitches = self.operands["x"].itemsize, []
        if len(rows) > 1:
            # Half the elements, since a byte may hold two codes.
            pitches += [self.lines.elems, self.code_pitch // 2]
        if self.rows > 1:
            pitches.append(self.lines.column_stride * itemsize)
            if self.task.layout.encoding.format.blocks.rows > 1:
                pitches.append(self.task.layout.sheet_lines * itemsize)
        elif len(rows) > 1:
            pitches.append(self.lines.row_stride * itemsize)
        chunked = (bound[name] for name in ("x", "code") if name in bound)
        return windows.aligned(device, *chunked, pitch_bytes=pitches)

    def arguments(self, rows: range, elems: range) -> dict[str, int]:
        return {
            "lines": len(rows),
            "line_elems": len(elems),
            "row_stride": self.lines.row_stride,
            "column_stride": self.lines.column_stride,
            "code_pitch": self.code_pitch,
        }


def plan(task: Task, operands: Buffers, device: Capabilities) -> list[Launch]:
    q, encoding = _Quantization(task, operands, device), task.layout.encoding
    if encoding.block_elems is None:
        return _quantize_whole(q, device)
    return (_quantize_blocks if encoding.format.blocks.rows == 1 else _quantize_bands)(q, device)


def _quantize_blocks(q: _Quantization, device: Capabilities) -> list[Launch]:
    encoding, block = q.task.layout.encoding, q.task.layout.block_elems
    scale = encoding.fields["scale"]
    staged = (bool(scale.pieces) or scale.bits == 8) and q.lines.number == 1
    block_pitch, shader, block_threads = (
        ceil_div(q.lines.elems, block),
        "quantize_blocks",
        q.block_threads,
    )
    if encoding.encodes_records:
        shader, block_threads = "quantize_records", block // (encoding.sub_block_elems or 1)

    def part(rows: range, elems: range) -> Launch:
        blocks = windows.covering(elems, block)
        codes = range(elems.start, min(blocks.stop * block, q.code_pitch))
        bound = {"x": q.x(rows, elems), "code": q.field("code", (rows, q.code_pitch), (codes, 1))}
        for name in () if encoding.encodes_records else encoding.fields.keys() - {"code"}:
            bound[name] = q.field(name, (rows, block_pitch), (blocks, 1))
        if "lookup" in q.operands:
            bound["lookup"] = windows.whole(q.operands["lookup"])
        line_threads = len(blocks) * block_threads
        if q.rows > 1:
            groups = ceil_div(len(rows), q.rows) * ceil_div(line_threads * q.rows, tuning.THREADS)
        else:
            groups = ceil_div(len(rows) * line_threads, tuning.THREADS)
        arguments = q.arguments(rows, elems)
        arguments |= {"block_pitch": block_pitch, "scale_carry": encoding.scale_carry}
        aligned = q.aligned(bound, rows, device)
        if staged and "scale" in bound:
            aligned = aligned and windows.aligned(device, bound["scale"])
        launch = Launch(q.kernel(shader, STAGED=staged, ALIGNED=aligned), groups, bound, arguments)
        return launch._replace(group_work=_SEARCH_WORK) if encoding.encodes_records else launch

    return split(part, device, Axis(q.lines.number), Axis(q.lines.elems, block))


def _quantize_bands(q: _Quantization, device: Capabilities) -> list[Launch]:
    layout = q.task.layout
    block, sheet_bands = layout.block_elems, max(layout.sheet_bands, 1)

    def first_line(band: int) -> int:
        sheet, within = divmod(band, sheet_bands)
        return sheet * layout.sheet_lines + within * layout.encoding.format.blocks.rows

    def part(bands: range, elems: range) -> Launch:
        rows = range(first_line(bands.start), first_line(bands.stop))
        blocks = windows.covering(elems, block)
        bound = {
            "x": q.x(rows, elems),
            "code": q.field("code", (rows, q.code_pitch), (elems, 1)),
            "scale": q.field("scale", (bands, layout.line_blocks), (blocks, 1)),
        }
        arguments = q.arguments(rows, elems) | {
            "block_pitch": layout.line_blocks,
            "sheet_lines": layout.sheet_lines,
            "skipped_bands": bands.start % sheet_bands,
        }
        kernel = q.kernel("quantize_bands", ALIGNED=q.aligned(bound, rows, device))
        return Launch(kernel, len(bands) * len(blocks), bound, arguments)

    return split(part, device, Axis(layout.bands), Axis(q.lines.elems, block))


def _quantize_whole(q: _Quantization, device: Capabilities) -> list[Launch]:
    layout, amax = q.task.layout, q.operands["amax"]
    per_row = layout.encoding.format.blocks.size == "row"
    # An empty tensor still has its scale.
    number, length = max(q.lines.number, 1), q.lines.elems if q.lines.number else 0
    row_bytes = length * max(q.lines.column_stride, 1) * q.operands["x"].itemsize
    fused = (
        per_row and q.rows == 1 and row_bytes <= min(tuning.FUSED_ROW_BYTES, device.window_bytes)
    )
    span = max(length, 1) if fused else tuning.THREADS // q.rows * q.run * tuning.WHOLE_SPAN_RUNS

    def clear(scales: range) -> Launch:
        kernel = q.kernel("quantize_whole", MEASURES=False, ENCODES=False)
        arguments = dict.fromkeys(kernel.shader.arguments, 0) | {"scales": len(scales)}
        bound = {"largest": windows.of_items(amax, (scales, 1))}
        return Launch(kernel, ceil_div(len(scales), tuning.THREADS), bound, arguments)

    def part(measures: bool, encodes: bool, rows: range, elems: range) -> Launch:
        scales = rows if per_row else range(1)
        bound = {"x": q.x(rows, elems)}
        if measures != encodes:
            bound["largest" if measures else "amax"] = windows.of_items(amax, (scales, 1))
        if encodes:
            bound["code"] = q.field("code", (rows, q.code_pitch), (elems, 1))
            bound["scale"] = q.field("scale", (scales, 1))
        spans, leads = (
            max(ceil_div(len(elems), span), 1),
            elems.start == 0 and rows.start == scales.start,
        )
        arguments = q.arguments(rows, elems)
        arguments |= {"span_elems": span, "line_spans": spans, "scales": len(scales) * leads}
        kernel = q.kernel(
            "quantize_whole",
            MEASURES=measures,
            ENCODES=encodes,
            ALIGNED=q.aligned(bound, rows, device),
        )
        return Launch(kernel, ceil_div(len(rows), q.rows) * spans, bound, arguments)

    def passes(measures: bool, encodes: bool) -> list[Launch]:
        axes = Axis(number), Axis(length, span if fused else q.run)
        return split(functools.partial(part, measures, encodes), device, *axes)

    if fused:
        return passes(True, True)
    return [
        *split(clear, device, Axis(layout.lines)),
        *passes(True, False),
        *passes(False, True)[::-1],
    ]
