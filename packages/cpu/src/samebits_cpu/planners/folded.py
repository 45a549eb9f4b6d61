"""The launches of fold_activations and of the folded products."""

import math

from samebits.backend import Extent, Request, Workspace
from samebits.backend.collected import plans
from samebits.backend.request import FOLDED_PRODUCTS
from samebits.folding.tiling import COLUMNS, ROWS, k_tiles
from samebits.formats.layout import ceil_div
from samebits_cpu.launch import Cpu, Launch, floats, pointer
from samebits_cpu.preamble import SIZES, Source

_PLANES = ("codes", "multipliers", "steps")
# The time that a tile takes to fold, and to multiply by one token.
_FOLD_NS, _DOT_NS = 100, 6
# The row tiles of the widest panel.
_PANEL_TILES = 4


@plans("fold_activations")
def fold_activations(request: Request, work: Workspace, cpu: Cpu) -> list[Launch]:
    buffers, k = request.buffers, request.sizes["K"]
    planes = (pointer(buffers[name]) for name in _PLANES)
    arguments = [*floats(buffers["x"]), *planes, k, k_tiles(k)]
    source = Source("fold_activations.c")
    return [Launch(source, "fold_activations", arguments, request.tokens, k * 0.5)]


@plans(*FOLDED_PRODUCTS)
def product(request: Request, work: Workspace, cpu: Cpu) -> list[Launch]:
    launches = []
    if request.folds_x:
        fold, request = request.folding_x(work)
        launches = fold_activations(fold, work, cpu)
    buffers, tokens, n = request.buffers, request.tokens, request.sizes["N"]
    rows, columns, experts = ceil_div(n, ROWS), k_tiles(request.sizes["K"]), buffers.get("experts")
    results = tokens if experts is None else math.prod(experts.shape)
    # Blocks of tokens are equally long, so that none folds the weight for just a few.
    blocks = ceil_div(results, SIZES["FOLDED_BLOCK_TOKENS"])
    block_results = ceil_div(results, blocks or 1)

    (excess,) = work.take({"excess": Extent((tokens,), "int32")}).values()
    inputs = buffers["tiles"], buffers["rows"], *(buffers[f"x.{name}"] for name in _PLANES)
    arguments = [*map(pointer, (*inputs, excess, experts))]
    arguments += [*floats(buffers.get("bias")), *floats(buffers["out"])]
    arguments += [request.op == "folded_sums", n, rows, columns, results]
    arguments += [results // (tokens or 1), request.sizes.get("E", 1), block_results]

    source = Source("folded.c", request.tiling)
    if cpu.isa in ("avx512", "amx"):
        launches.append(Launch(source, "sum_excess", arguments, tokens, columns * COLUMNS / 50))
    if experts is None:
        kernel, row_ns = "product", columns * (_FOLD_NS + _DOT_NS * block_results)
    else:
        kernel, blocks = "grouped_product", request.sizes["E"] + 1
        row_ns = columns * (_FOLD_NS * min(results, blocks) + _DOT_NS * results) // blocks
    together = 1 if results == 1 else _PANEL_TILES
    return [*launches, Launch(source, kernel, arguments, blocks * rows, row_ns, together)]
