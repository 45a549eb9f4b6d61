"""The launches of dequantize."""

from samebits.backend import Buffers, Layout, Task
from samebits.formats import geometry
from samebits.formats.layout import ceil_div
from samebits_vulkan import tuning, windows
from samebits_vulkan.kernel import Kernel, Launch
from samebits_vulkan.runtime import Capabilities
from samebits_vulkan.specialization import dtype_code
from samebits_vulkan.splitting import Axis, split


def _bands(layout: Layout, lines: range) -> range:
    """Those that some lines lie in."""
    if not lines:
        return lines
    first, last = (
        sheet * layout.sheet_bands + line // layout.encoding.format.blocks.rows
        for sheet, line in (divmod(end, layout.sheet_lines) for end in (lines[0], lines[-1]))
    )
    return range(first, last + 1)


def _plan_records(task: Task, operands: Buffers, device: Capabilities, length: int) -> list[Launch]:
    """For one line of records that hold every field."""
    encoding, runs = task.layout.encoding, tuning.DEQUANTIZE_RUNS
    code, group_elems = encoding.fields["code"], tuning.THREADS * runs * tuning.DEQUANTIZE_RUN_ELEMS

    def part(elems: range) -> Launch:
        bound = {
            "code": windows.of_field(operands[code.plane], code, (elems, 1)),
            "out": windows.of_items(operands["out"], (elems, 1)),
        }
        kernel = Kernel.of(
            "dequantize_records",
            encoding,
            OUT_DTYPE=dtype_code(task.dtype),
            RUNS=runs,
            ALIGNED=windows.aligned(device, *bound.values()),
        )
        if "lookup" in operands:
            bound["lookup"] = windows.whole(operands["lookup"])
        return Launch(kernel, ceil_div(len(elems), group_elems), bound, {"line_elems": len(elems)})

    return split(part, device, Axis(length, code.record_values))


def plan(task: Task, operands: Buffers, device: Capabilities) -> list[Launch]:
    encoding, lines = task.layout.encoding, geometry.stored_lines(task.layout)
    if lines.number == 1 and len({field.plane for field in encoding.fields.values()}) == 1:
        return _plan_records(task, operands, device, lines.elems)
    grouped, sub_block = "group" in encoding.fields, encoding.sub_block_elems
    most_runs = (sub_block or 2**30) // tuning.DEQUANTIZE_RUN_ELEMS
    runs = 1 if grouped else min(tuning.DEQUANTIZE_RUNS, most_runs)
    span = tuning.DEQUANTIZE_RUN_ELEMS * runs
    constants = {
        "OUT_DTYPE": dtype_code(task.dtype),
        "RUNS": runs,
        "ONE_LINE": lines.number == 1,
    }
    sheet_lines, outer = max(task.layout.sheet_lines, 1), encoding.nested
    outer_blocks = (outer and outer.block_elems) or 1

    def part(rows: range, elems: range) -> Launch:
        bound = {"out": windows.of_items(operands["out"], (rows, lines.elems), (elems, 1))}
        if "lookup" in operands:
            bound["lookup"] = windows.whole(operands["lookup"])
        for name, field in encoding.fields.items():
            if name == "group":
                parts = [(elems, 1)]
            elif name == "code":
                parts = [(rows, lines.codes), (elems, 1)]
            elif name == "nested_offset":
                parts = [(range(1), 1)]
            elif field.elems is None or sub_block is None:
                parts = [(rows, 1)]
            else:
                pitch = lines.sub_blocks // (field.elems // sub_block)
                parts = [
                    (_bands(task.layout, rows), pitch),
                    (range(pitch) if grouped else windows.covering(elems, field.elems), 1),
                ]
            bound[name] = windows.of_field(operands[field.plane], field, *parts)
        arguments = {
            "lines": len(rows),
            "line_elems": len(elems),
            "out_pitch": lines.elems,
            "code_pitch": lines.codes,
            "sub_block_pitch": lines.sub_blocks,
            "sheet_lines": sheet_lines,
            "skipped_lines": rows.start % sheet_lines,
            "skipped_blocks": elems.start // (sub_block or 1) % outer_blocks,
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
