"""The launches of quantize and dequantize."""

from samebits import arrays, spec
from samebits.backend import Extent, Layout, Request, Workspace
from samebits.backend.collected import plans
from samebits.formats import geometry
from samebits.formats.geometry import FloatLines
from samebits.formats.layout import ceil_div
from samebits_cuda import tuning
from samebits_cuda.kernel import Kernel, Launch, cpp_type, is_aligned, planes, pointer
from samebits_cuda.tuning import Gpu

_RUN = tuning.QUANTIZE_RUN_ELEMS
# A chunk of 16 bytes must lie within a tile's column.
_LEAST_TRANSPOSED_ROWS = 8


def _tile_rows(layout: Layout, lines: FloatLines) -> int:
    """The constant ROWS of kernels/runs.cuh."""
    encoding = layout.encoding
    rows = min(tuning.TRANSPOSED_ROWS, tuning.THREADS * _RUN // (encoding.block_elems or _RUN))
    tiled = lines.transposed and not encoding.encodes_records and rows >= _LEAST_TRANSPOSED_ROWS
    return rows if tiled else 1


@plans("quantize")
def quantize(request: Request, work: Workspace, gpu: Gpu) -> list[Launch]:
    buffers = request.buffers
    layout, encoding, x = request.layout, request.layout.encoding, buffers["x"]
    lines = geometry.lines_of(layout, x)
    rows, itemsize = _tile_rows(layout, lines), x.itemsize
    sizes = (lines.number, lines.elems, lines.row_stride, lines.column_stride, lines.wrap or 0)
    arguments = [pointer(x), *sizes, *planes(encoding, buffers)]
    # Half the elements, since a byte may hold two codes.
    pitches = [lines.elems % 2 or lines.elems // 2]
    if rows > 1:
        whole_lines = layout.matrix_rows if encoding.format.blocks.rows > 1 else lines.number
        pitches += [lines.column_stride * itemsize, whole_lines * itemsize]
    elif lines.number > 1:
        pitches.append(lines.row_stride * itemsize)

    def kernel(name: str, **more: int) -> Kernel:
        constants = {
            "RUN": _RUN,
            "ROWS": rows,
            "STRIDED": lines.column_stride != 1 or lines.wrap is not None,
            "ONE_LINE": lines.number == 1,
            "ALIGNED": is_aligned(buffers.values(), pitches, arrays.ALIGNMENT),
        }
        return Kernel.of(name, encoding, X=cpp_type(x.dtype), **constants | more)

    if encoding.encodes_records:
        run, records = encoding.sub_block_elems or 1, buffers[encoding.fields["code"].plane]
        own = [pointer(x), *sizes, pointer(records), lines.elems // layout.block_elems]
        blocks = ceil_div(lines.number * lines.elems // run, tuning.THREADS)
        searches = isinstance(encoding.format.encoder, spec.Searching)
        name = "quantize_records" if searches else "quantize_extremes"
        return [Launch(kernel(name, RUN=run), blocks, own)]
    if encoding.format.blocks.rows > 1:
        arguments += [layout.line_blocks, layout.matrix_rows, layout.matrix_scale_rows]
        return [
            Launch(
                kernel(
                    "quantize_2d",
                    THREADS=tuning.BLOCK_2D_THREADS,
                    ROWS=tuning.BLOCK_2D_THREADS * _RUN // layout.block_elems if rows > 1 else 1,
                ),
                layout.scale_rows * layout.line_blocks,
                arguments,
            )
        ]
    row_groups, tile_elems = ceil_div(lines.number, rows), tuning.THREADS // rows * _RUN
    if encoding.block_elems is not None and "row_scale" not in encoding.fields:
        line_blocks = ceil_div(lines.elems, encoding.block_elems)
        arguments += [line_blocks, layout.lines * layout.line_values("code") // lines.number]
        padded = line_blocks * encoding.block_elems
        blocks = (
            row_groups * ceil_div(padded, tile_elems)
            if rows > 1
            else ceil_div(lines.number * padded, tile_elems)
        )
        return [Launch(kernel("quantize_blocks"), blocks, arguments, dependent=True)]
    if encoding.format.blocks.size == "row":
        return [Launch(kernel("quantize_rows"), row_groups, arguments, dependent=True)]
    row_tiles = max(ceil_div(lines.elems, tile_elems), 1)
    tiles = row_groups * row_tiles
    (partial,) = work.take({"amax": Extent((tuning.TENSOR_AMAX_BLOCKS,), "float32")}).values()
    arguments += [pointer(partial), row_tiles, tiles, layout.matrix[0]]
    blocks = min(tiles, tuning.TENSOR_AMAX_BLOCKS)
    return [
        Launch(kernel("quantize_tensor", ENCODE=e), blocks, arguments, dependent=True)
        for e in (False, True)
    ]


@plans("dequantize")
def dequantize(request: Request, work: Workspace, gpu: Gpu) -> list[Launch]:
    buffers = request.buffers
    layout, encoding, lines = (
        request.layout,
        request.layout.encoding,
        geometry.stored_lines(request.layout),
    )
    if encoding.format.blocks.rows > 1 and lines.elems % layout.block_elems == 0:
        lines = lines._replace(number=1, elems=lines.number * lines.elems)
    run, runs = (
        tuning.DEQUANTIZE_RUN_ELEMS,
        1 if "group" in encoding.fields else tuning.DEQUANTIZE_RUNS,
    )
    runs = min(runs, (encoding.sub_block_elems or runs * run) // run)
    kernel = Kernel.of(
        "dequantize",
        encoding,
        Out=cpp_type(buffers["out"].dtype),
        RUN=run,
        RUNS=runs,
        ONE_LINE=lines.number == 1,
        ALIGNED=is_aligned(buffers.values(), [lines.elems], arrays.ALIGNMENT),
    )
    spans = lines.number * ceil_div(lines.elems, run * runs)
    arguments = [*planes(encoding, buffers), pointer(buffers["out"]), *lines]
    arguments += [layout.matrix_rows, layout.matrix_scale_rows, layout.line_elems]
    return [Launch(kernel, ceil_div(spans, tuning.THREADS), arguments)]
