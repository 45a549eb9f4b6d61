"""The launches of quantize."""

import functools
from collections.abc import Mapping

from samebits import spec
from samebits.arrays import striding
from samebits.backend import Array, Extent, Request, Slot, Workspace
from samebits.backend.collected import plans
from samebits.formats import geometry
from samebits.formats.geometry import FloatLines
from samebits.formats.layout import ceil_div
from samebits_vulkan import tuning, windows
from samebits_vulkan.capabilities import Capabilities
from samebits_vulkan.kernel import Kernel, Launch, Window
from samebits_vulkan.specialization import dtype_code
from samebits_vulkan.splitting import Axis, split

# A search tries some twenty scales on each element.
_SEARCH_WORK = 2**22


def _reads_in_place(request: Request, x: Array, device: Capabilities) -> bool:
    """Not where blocks wrap around rows with gaps between, or one block outgrows a binding."""
    lines, encoding = geometry.lines_of(request.layout, x), request.layout.encoding
    reach = (encoding.block_elems or tuning.LONG_RUN_ELEMS) * lines.column_stride
    reach += (min(encoding.format.blocks.rows, request.layout.matrix_rows) - 1) * lines.row_stride
    return lines.wrap is None and reach * x.itemsize <= device.window_bytes


class _Quantization:
    """What the launches of one quantize share. Their parts are some lines by some elements."""

    def __init__(self, request: Request, device: Capabilities) -> None:
        self.operands = operands = request.buffers
        self.layout = layout = request.layout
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
        encoding, strided = self.layout.encoding, self.lines.column_stride != 1
        x_dtype = dtype_code(self.operands["x"].dtype)
        return Kernel.of(
            shader, encoding, X_DTYPE=x_dtype, ROWS=self.rows, STRIDED=strided, RUN=self.run, **more
        )

    def field(self, name: str, *parts: tuple[range, int]) -> Window:
        field = self.layout.encoding.fields[name]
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
            if self.layout.encoding.format.blocks.rows > 1:
                pitches.append(self.layout.matrix_rows * itemsize)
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


@plans("quantize")
def plan(request: Request, work: Workspace, device: Capabilities) -> list[Launch] | None:
    x = request.buffers["x"]
    if not (striding.is_dense(x) or _reads_in_place(request, x, device)):
        return None
    q, encoding = _Quantization(request, device), request.layout.encoding
    if "row_scale" in encoding.fields:
        return _row_scales(q, work, device) + _quantize_blocks(q, device)
    if encoding.block_elems is None:
        (amax,) = work.take({"amax": Extent((request.layout.lines,), "float32")}).values()
        return _quantize_whole(q, amax, device)
    return (_quantize_blocks if encoding.format.blocks.rows == 1 else _quantize_2d)(q, device)


def _row_scales(q: _Quantization, work: Workspace, device: Capabilities) -> list[Launch]:
    """Measures the whole tensor, and gives each row the scale that follows from that."""
    (amax,) = work.take({"amax": Extent((1,), "float32")}).values()
    kernel = Kernel.of("row_scales", q.layout.encoding)

    def part(rows: range) -> Launch:
        bound = {"amax": windows.whole(amax), "row_scale": q.field("row_scale", (rows, 1))}
        return Launch(kernel, ceil_div(len(rows), tuning.THREADS), bound, {"rows": len(rows)})

    measuring = _quantize_whole(q, amax, device, only_measures=True)
    return measuring + split(part, device, Axis(q.layout.lines))


def _quantize_blocks(q: _Quantization, device: Capabilities) -> list[Launch]:
    encoding, block = q.layout.encoding, q.layout.block_elems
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
            parts = [(range(1), 1)] if name == "row_scale" else [(rows, block_pitch), (blocks, 1)]
            bound[name] = q.field(name, *parts)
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
        searches = isinstance(encoding.format.encoder, spec.Searching)
        return launch._replace(group_work=_SEARCH_WORK) if searches else launch

    return split(part, device, Axis(q.lines.number), Axis(q.lines.elems, block))


def _quantize_2d(q: _Quantization, device: Capabilities) -> list[Launch]:
    layout = q.layout
    block, matrix_scale_rows = layout.block_elems, max(layout.matrix_scale_rows, 1)

    def first_line(scale_row: int) -> int:
        matrix, within = divmod(scale_row, matrix_scale_rows)
        return matrix * layout.matrix_rows + within * layout.encoding.format.blocks.rows

    def part(scale_rows: range, elems: range) -> Launch:
        rows = range(first_line(scale_rows.start), first_line(scale_rows.stop))
        blocks = windows.covering(elems, block)
        bound = {
            "x": q.x(rows, elems),
            "code": q.field("code", (rows, q.code_pitch), (elems, 1)),
            "scale": q.field("scale", (scale_rows, layout.line_blocks), (blocks, 1)),
        }
        arguments = q.arguments(rows, elems) | {
            "block_pitch": layout.line_blocks,
            "matrix_rows": layout.matrix_rows,
            "skipped_scale_rows": scale_rows.start % matrix_scale_rows,
        }
        kernel = q.kernel("quantize_2d", ALIGNED=q.aligned(bound, rows, device))
        return Launch(kernel, len(scale_rows) * len(blocks), bound, arguments)

    return split(part, device, Axis(layout.scale_rows), Axis(q.lines.elems, block))


def _quantize_whole(
    q: _Quantization, amax: Slot, device: Capabilities, only_measures: bool = False
) -> list[Launch]:
    per_row = q.layout.encoding.format.blocks.size == "row"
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
            SCALE_STRIDE=per_row,
            ALIGNED=q.aligned(bound, rows, device),
        )
        return Launch(kernel, ceil_div(len(rows), q.rows) * spans, bound, arguments)

    def passes(measures: bool, encodes: bool) -> list[Launch]:
        axes = Axis(number), Axis(length, span if fused else q.run)
        return split(functools.partial(part, measures, encodes), device, *axes)

    if fused:
        return passes(True, True)
    measuring = split(clear, device, Axis(amax.shape[0])) + passes(True, False)
    return measuring if only_measures else measuring + passes(False, True)[::-1]
