"""The launches of quantize and dequantize."""

import functools
from collections.abc import Mapping

from samebits import geometry
from samebits.backend import Array, Buffers, Task
from samebits.geometry import FloatLines
from samebits.layout import ceil_div
from samebits_vulkan import tuning, windows
from samebits_vulkan.kernel import Kernel, Launch, Window
from samebits_vulkan.runtime import Capabilities
from samebits_vulkan.specialization import dtype_code
from samebits_vulkan.splitting import Axis, split

_RUN = tuning.QUANTIZE_RUN_ELEMS


def reads_in_place(task: Task, x: Array, device: Capabilities) -> bool:
    """Not where blocks wrap around rows with gaps between, or one block outgrows a binding."""
    lines = geometry.lines_of(task.layout, x)
    block_bytes = (task.layout.encoding.block_elems or _RUN) * lines.column_stride * x.itemsize
    return lines.wrap is None and block_bytes <= device.window_bytes


class _Quantization:
    """What the launches of one quantize share. Their parts are some lines by some elements."""

    def __init__(self, task: Task, operands: Buffers) -> None:
        self.task, self.operands, layout = task, operands, task.layout
        self.lines: FloatLines = geometry.lines_of(layout, operands["x"])
        self.code_pitch = layout.lines * layout.line_values("code") // max(self.lines.number, 1)
        self.block_threads = (layout.encoding.block_elems or _RUN) // _RUN
        most_rows = min(tuning.TRANSPOSED_ROWS, tuning.THREADS // self.block_threads)
        self.rows = (
            most_rows if self.lines.transposed and not layout.encoding.encodes_records else 1
        )

    def kernel(self, shader: str, **more: bool) -> Kernel:
        encoding, strided = self.task.layout.encoding, self.lines.column_stride != 1
        x_dtype = dtype_code(self.task.dtype)
        return Kernel.of(shader, encoding, X_DTYPE=x_dtype, ROWS=self.rows, STRIDED=strided, **more)

    def field(self, name: str, *parts: tuple[range, int]) -> Window:
        field = self.task.layout.encoding.fields[name]
        return windows.of_field(self.operands[field.plane], field, *parts)

    def x(self, rows: range, elems: range) -> Window:
        steps = (rows, self.lines.row_stride), (elems, self.lines.column_stride)
        return windows.of_items(self.operands["x"], *steps)

    def aligned(self, bound: Mapping[str, Window], rows: range, device: Capabilities) -> bool:
        x_pitch = self.lines.row_stride * self.operands["x"].itemsize
        # Half the elements, since a byte may hold two codes.
        pitches = (x_pitch, self.lines.elems, self.code_pitch // 2) if len(rows) > 1 else ()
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


def quantize(task: Task, operands: Buffers, device: Capabilities) -> list[Launch]:
    plan = _quantize_whole if task.layout.encoding.block_elems is None else _quantize_blocks
    return plan(_Quantization(task, operands), device)


def _quantize_blocks(q: _Quantization, device: Capabilities) -> list[Launch]:
    encoding, block = q.task.layout.encoding, q.task.layout.block_elems
    staged = bool(encoding.fields["scale"].pieces) and q.lines.number == 1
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
        threads = ceil_div(len(rows), q.rows) * q.rows * len(blocks) * block_threads
        arguments = q.arguments(rows, elems) | {"block_pitch": block_pitch}
        kernel = q.kernel(shader, STAGED=staged, ALIGNED=q.aligned(bound, rows, device))
        return Launch(kernel, ceil_div(threads, tuning.THREADS), bound, arguments)

    return split(part, device, Axis(q.lines.number), Axis(q.lines.elems, block))


def _quantize_whole(q: _Quantization, device: Capabilities) -> list[Launch]:
    layout, amax = q.task.layout, q.operands["amax"]
    per_row = layout.encoding.format.blocks.size == "row"
    # An empty tensor still has its scale.
    number, length = max(q.lines.number, 1), q.lines.elems if q.lines.number else 0
    row_bytes = length * max(q.lines.column_stride, 1) * q.operands["x"].itemsize
    fused = (
        per_row and q.rows == 1 and row_bytes <= min(tuning.FUSED_ROW_BYTES, device.window_bytes)
    )
    span = max(length, 1) if fused else tuning.THREADS // q.rows * _RUN * tuning.WHOLE_SPAN_RUNS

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
        axes = Axis(number), Axis(length, span if fused else _RUN)
        return split(functools.partial(part, measures, encodes), device, *axes)

    if fused:
        return passes(True, True)
    return [
        *split(clear, device, Axis(layout.lines)),
        *passes(True, False),
        *passes(False, True)[::-1],
    ]


def dequantize(task: Task, operands: Buffers, device: Capabilities) -> list[Launch]:
    encoding, lines = task.layout.encoding, geometry.stored_lines(task.layout)
    grouped, sub_block = "group" in encoding.fields, encoding.sub_block_elems
    most_runs = (sub_block or 2**30) // tuning.DEQUANTIZE_RUN_ELEMS
    runs = 1 if grouped else min(tuning.DEQUANTIZE_RUNS, most_runs)
    span = tuning.DEQUANTIZE_RUN_ELEMS * runs
    constants = {"OUT_DTYPE": dtype_code(task.dtype), "RUNS": runs, "ONE_LINE": lines.number == 1}

    def part(rows: range, elems: range) -> Launch:
        bound = {"out": windows.of_items(operands["out"], (rows, lines.elems), (elems, 1))}
        for name, field in encoding.fields.items():
            if name == "group":
                parts = [(elems, 1)]
            elif name == "code":
                parts = [(rows, lines.codes), (elems, 1)]
            elif field.elems is None or sub_block is None:
                parts = [(rows, 1)]
            else:
                pitch = lines.sub_blocks // (field.elems // sub_block)
                parts = [
                    (rows, pitch),
                    (range(pitch) if grouped else windows.covering(elems, field.elems), 1),
                ]
            bound[name] = windows.of_field(operands[field.plane], field, *parts)
        arguments = {
            "lines": len(rows),
            "line_elems": len(elems),
            "out_pitch": lines.elems,
            "code_pitch": lines.codes,
            "sub_block_pitch": lines.sub_blocks,
        }
        pitches = (lines.elems, lines.codes // 2) if len(rows) > 1 else ()
        whole_runs = len(elems) % span == 0
        aligned = whole_runs and windows.aligned(
            device, bound["code"], bound["out"], pitch_bytes=pitches
        )
        kernel = Kernel.of("dequantize", encoding, ALIGNED=aligned, **constants)
        spans = len(rows) * ceil_div(len(elems), span)
        return Launch(kernel, ceil_div(spans, tuning.THREADS), bound, arguments)

    return split(part, device, Axis(lines.number), Axis(lines.elems, encoding.block_elems or span))
