"""The launches of quantize, dequantize and center."""

from samebits import arrays, spec
from samebits.backend import Request, Workspace
from samebits.backend.collected import plans
from samebits.formats.layout import ceil_div
from samebits_cpu.launch import Cpu, Launch, floats, pointer, tensor
from samebits_cpu.preamble import SIZES, Source

# The sub-blocks of the widest vector.
_BATCH = 16


@plans("quantize")
def quantize(request: Request, work: Workspace, cpu: Cpu) -> list[Launch]:
    layout, x = request.layout, request.buffers["x"]
    encoding, blocks = layout.encoding, layout.scale_rows * layout.line_blocks
    of_x = [*floats(x), x.shape[1], *arrays.strides(x)]
    arguments = [*tensor(layout, request.buffers), *of_x]
    elem_ns = 6 if isinstance(encoding.format.encoder, spec.Searching) else 1
    block_ns = layout.block_elems * encoding.format.blocks.rows * elem_ns
    if not encoding.encodes_records:
        source = Source("quantize_blocks.c", encoding)
        scaling = _row_scales(request, of_x) if "row_scale" in encoding.fields else []
        return [*scaling, Launch(source, "quantize", arguments, blocks, block_ns)]
    together = ceil_div(_BATCH * (encoding.sub_block_elems or 1), layout.block_elems)
    source = Source("quantize_records.c", encoding)
    return [Launch(source, "quantize", arguments, blocks, block_ns, together)]


def _row_scales(request: Request, of_x: list[int]) -> list[Launch]:
    layout, source = request.layout, Source("row_scales.c", request.layout.encoding)
    plane = request.buffers[layout.encoding.fields["row_scale"].plane]
    arguments = [pointer(plane), layout.lines, layout.line_elems, *of_x]
    return [
        Launch(source, "measure_rows", arguments, layout.lines, layout.line_elems / 4),
        Launch(source, "share_scale", arguments, 1, 0),
    ]


@plans("dequantize")
def dequantize(request: Request, work: Workspace, cpu: Cpu) -> list[Launch]:
    layout, span = request.layout, SIZES["SPAN_ELEMS"]
    arguments = [*tensor(layout, request.buffers), *floats(request.buffers["out"])]
    items, span_ns = layout.lines * ceil_div(layout.line_elems, span), min(layout.line_elems, span)
    return [
        Launch(Source("dequantize.c", layout.encoding), "dequantize", arguments, items, span_ns)
    ]


@plans("center")
def center(request: Request, work: Workspace, cpu: Cpu) -> list[Launch]:
    arguments = [pointer(request.buffers[name]) for name in ("scales", "centered", "offset")]
    arguments += [request.sizes["B"], request.layout.block_elems]
    return [Launch(Source("center.c"), "center", arguments, 1, 0)]
