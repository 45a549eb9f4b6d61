"""The launches of dequantize."""

from samebits import geometry
from samebits.backend import Buffers, Layout, Task
from samebits.layout import ceil_div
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


def plan(task: Task, operands: Buffers, device: Capabilities) -> list[Launch]:
    encoding, lines = task.layout.encoding, geometry.stored_lines(task.layout)
    grouped, sub_block = "group" in encoding.fields, encoding.sub_block_elems
    most_runs = (sub_block or 2**30) // tuning.DEQUANTIZE_RUN_ELEMS
    runs = 1 if grouped else min(tuning.DEQUANTIZE_RUNS, most_runs)
    span = tuning.DEQUANTIZE_RUN_ELEMS * runs
    has_records = bool(encoding.fields["scale"].pieces)
    constants = {
        "OUT_DTYPE": dtype_code(task.dtype),
        "RUNS": runs,
        "ONE_LINE": lines.number == 1,
        "STAGED": tuning.DEQUANTIZE_STAGES_RECORDS and has_records and lines.number == 1,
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
