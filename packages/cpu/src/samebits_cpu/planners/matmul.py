"""The launches of matmul and slice_sums. They read the stored planes, so nothing is prepared."""

from samebits import spec
from samebits.backend import Cut, Request, Workspace
from samebits.backend.collected import plans
from samebits.backend.request import PRODUCTS
from samebits.formats.layout import ceil_div
from samebits_cpu.launch import Cpu, Launch, floats, pointer, tensor
from samebits_cpu.planners.streaming import quantize
from samebits_cpu.preamble import SIZES, Source

# Where x has one scale for a row, the columns that are multiplied at a time.
_WHOLE_ROW_STEP = 128


@plans(*PRODUCTS)
def product(request: Request, work: Workspace, cpu: Cpu) -> list[Launch]:
    launches = []
    if request.quantizes_x:
        of_x, request = request.quantizing_x(work)
        launches = quantize(of_x, work, cpu)
    layout, x, buffers, tokens = request.layout, request.activation, request.buffers, request.tokens
    (n, k), encoding = layout.shape, layout.encoding
    x_planes = (x.encoding.fields.get(name) for name in ("code", "scale", "sum"))
    is_flat = encoding.format.blocks.span == "flat"
    row_pitch = k if is_flat else layout.line_blocks * layout.block_elems
    terms = 2 if layout.blocks_cross_rows else encoding.terms_per_block
    edges = (request.cut or Cut.whole(k)).edges

    arguments = [*tensor(layout, buffers), pointer(buffers.get("columns"))]
    arguments += [pointer(buffers[f"x.{each.plane}"]) if each else 0 for each in x_planes]
    arguments += [*floats(buffers.get("bias")), *floats(buffers["out"]), tokens, n, k]
    arguments += [x.line_values("code"), x.encoding.block_elems or _WHOLE_ROW_STEP]
    arguments += [layout.row_codes, row_pitch, terms, request.cut is not None, len(edges) - 1]
    arguments += edges + [k] * (spec.load().matmul.slices + 1 - len(edges))

    rows, block = SIZES["MATMUL_ROWS"], SIZES["MATMUL_TOKENS"]
    items = ceil_div(n, rows) * ceil_div(tokens, block)
    item_ns = rows * k * (0.4 + min(tokens, block) / 50)
    return [*launches, Launch(Source("matmul.c", encoding), "product", arguments, items, item_ns)]
