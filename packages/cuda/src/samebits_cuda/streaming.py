"""The launches of quantize and dequantize."""

from samebits import arrays, geometry
from samebits.backend import Buffers, Task
from samebits.layout import ceil_div
from samebits_cuda import tuning
from samebits_cuda.kernel import Kernel, Launch, cpp_type, planes, pointer

_RUN = tuning.QUANTIZE_RUN_ELEMS


def quantize(task: Task, operands: Buffers) -> list[Launch]:
    layout, encoding, x = task.layout, task.layout.encoding, operands["x"]
    lines = geometry.lines_of(layout, x)
    block_threads = (encoding.block_elems or _RUN) // _RUN
    rows = min(tuning.TRANSPOSED_ROWS, tuning.THREADS // block_threads) if lines.transposed else 1
    sizes = (lines.number, lines.elems, lines.row_stride, lines.column_stride, lines.wrap or 0)
    arguments = [arrays.address(x), *sizes, *planes(encoding, operands)]

    def kernel(name: str, **more: int) -> Kernel:
        strided = lines.column_stride != 1 or lines.wrap is not None
        constants = {"RUN": _RUN, "ROWS": rows, "STRIDED": strided, **more}
        return Kernel.of(name, encoding, X=cpp_type(task.dtype), **constants)

    if encoding.encodes_records:
        run, records = encoding.sub_block_elems or 1, operands[encoding.fields["code"].plane]
        own = [arrays.address(x), *sizes, pointer(records), lines.elems // layout.block_elems]
        blocks = ceil_div(lines.number * lines.elems // run, tuning.THREADS)
        return [Launch(kernel("quantize_records", RUN=run, ROWS=1), blocks, own)]
    if encoding.format.blocks.rows > 1:
        arguments += [layout.line_blocks, layout.sheet_lines, layout.sheet_bands]
        return [Launch(kernel("quantize_bands"), layout.bands * layout.line_blocks, arguments)]
    row_groups = ceil_div(lines.number, rows)
    if encoding.block_elems is not None:
        line_blocks = ceil_div(lines.elems, encoding.block_elems)
        line_codes = layout.lines * layout.line_values("code") // lines.number
        blocks = ceil_div(row_groups * rows * line_blocks * block_threads, tuning.THREADS)
        return [
            Launch(
                kernel("quantize_blocks"),
                blocks,
                [*arguments, line_blocks, line_codes],
                dependent=True,
            )
        ]
    if encoding.format.blocks.size == "row":
        return [Launch(kernel("quantize_rows"), row_groups, arguments, dependent=True)]
    row_tiles = max(ceil_div(lines.elems, tuning.THREADS // rows * _RUN), 1)
    tiles = row_groups * row_tiles
    arguments += [pointer(operands["partial_amax"]), row_tiles, tiles]
    blocks = min(tiles, tuning.TENSOR_AMAX_BLOCKS)
    return [Launch(kernel("quantize_tensor", ENCODE=e), blocks, arguments) for e in (False, True)]


def dequantize(task: Task, operands: Buffers) -> list[Launch]:
    encoding, lines = task.layout.encoding, geometry.stored_lines(task.layout)
    run, shared_elems = tuning.DEQUANTIZE_RUN_ELEMS, encoding.sub_block_elems
    runs = min(tuning.DEQUANTIZE_RUNS, (shared_elems or tuning.DEQUANTIZE_RUNS * run) // run)
    runs = 1 if "group" in encoding.fields else runs
    kernel = Kernel.of(
        "dequantize",
        encoding,
        Out=cpp_type(task.dtype),
        RUN=run,
        RUNS=runs,
        ONE_LINE=lines.number == 1,
    )
    spans = lines.number * ceil_div(lines.elems, run * runs)
    arguments = [*planes(encoding, operands), pointer(operands["out"]), *lines]
    arguments += [task.layout.sheet_lines, task.layout.sheet_bands]
    return [Launch(kernel, ceil_div(spans, tuning.THREADS), arguments)]
