"""The launches of dequantize."""

from samebits.backend import Buffers, Layout, Request, Workspace
from samebits.backend.collected import plans
from samebits.formats import geometry
from samebits.formats.layout import ceil_div
from samebits_vulkan import tuning, windows
from samebits_vulkan.capabilities import Capabilities
from samebits_vulkan.kernel import Kernel, Launch
from samebits_vulkan.specialization import dtype_code
from samebits_vulkan.splitting import Axis, split


def _scale_rows(layout: Layout, lines: range) -> range:
    """Those that some lines lie in."""
    if not lines:
        return lines
    first, last = (
        matrix * layout.matrix_scale_rows + line // layout.encoding.format.blocks.rows
        for matrix, line in (divmod(end, layout.matrix_rows) for end in (lines[0], lines[-1]))
    )
    return range(first, last + 1)


def _plan_records(
    request: Request, operands: Buffers, device: Capabilities, length: int
) -> list[Launch]:
    """For one line of records that hold every field."""
    encoding, runs = request.layout.encoding, tuning.DEQUANTIZE_RUNS
    code, group_elems = encoding.fields["code"], tuning.THREADS * runs * tuning.DEQUANTIZE_RUN_ELEMS

    def part(elems: range) -> Launch:
        bound = {
            "code": windows.of_field(operands[code.plane], code, (elems, 1)),
            "out": windows.of_items(operands["out"], (elems, 1)),
        }
        kernel = Kernel.of(
            "dequantize_records",
            encoding,
            OUT_DTYPE=dtype_code(operands["out"].dtype),
            RUNS=runs,
            ALIGNED=windows.aligned(device, *bound.values()),
        )
        if "lookup" in operands:
            bound["lookup"] = windows.whole(operands["lookup"])
        return Launch(kernel, ceil_div(len(elems), group_elems), bound, {"line_elems": len(elems)})

    return split(part, device, Axis(length, code.record_values))


@plans("dequantize")
def plan(request: Request, work: Workspace, device: Capabilities) -> list[Launch]:
    operands = request.buffers
    encoding, lines = request.layout.encoding, geometry.stored_lines(request.layout)
    if lines.number == 1 and len({field.plane for field in encoding.fields.values()}) == 1:
        return _plan_records(request, operands, device, lines.elems)
    grouped, sub_block = "group" in encoding.fields, encoding.sub_block_elems
    most_runs = (sub_block or 2**30) // tuning.DEQUANTIZE_RUN_ELEMS
    runs = 1 if grouped else min(tuning.DEQUANTIZE_RUNS, most_runs)
    span = tuning.DEQUANTIZE_RUN_ELEMS * runs
    constants = {
        "OUT_DTYPE": dtype_code(operands["out"].dtype),
        "RUNS": runs,
        "ONE_LINE": lines.number == 1,
    }
    matrix_rows, outer = max(request.layout.matrix_rows, 1), encoding.nested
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
                    (_scale_rows(request.layout, rows), pitch),
                    (range(pitch) if grouped else windows.covering(elems, field.elems), 1),
                ]
            bound[name] = windows.of_field(operands[field.plane], field, *parts)
        arguments = {
            "lines": len(rows),
            "line_elems": len(elems),
            "out_pitch": lines.elems,
            "code_pitch": lines.codes,
            "sub_block_pitch": lines.sub_blocks,
            "matrix_rows": matrix_rows,
            "skipped_lines": rows.start % matrix_rows,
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
