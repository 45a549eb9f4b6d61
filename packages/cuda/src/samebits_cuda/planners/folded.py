"""The launches of fold_activations, and of the products of a folded weight."""

from collections.abc import Sequence
from typing import Any

from samebits import arrays
from samebits.backend import Extent, Request, Workspace
from samebits.backend.collected import plans
from samebits.backend.request import FOLDED_PRODUCTS
from samebits.folding.tiling import COLUMNS, k_tiles
from samebits.formats import constants
from samebits.formats.layout import ceil_div
from samebits_cuda import folded_tuning, sizes, tuning
from samebits_cuda.folded_tuning import Decode, Prefill, Problem
from samebits_cuda.kernel import Constant, Kernel, Launch, cpp_type, pointer
from samebits_cuda.tuning import Gpu

_PLANES = ("codes", "multipliers", "steps")
_X_PLANES = tuple(f"x.{name}" for name in _PLANES)


@plans("fold_activations")
def fold_activations(request: Request, work: Workspace, gpu: Gpu) -> list[Launch]:
    return [_fold(request, [request.buffers[name] for name in _PLANES])]


def _fold(
    request: Request, into: Sequence[Any], tile: Prefill | None = None, slots: Any = None
) -> Launch:
    """Of the request's x into planes or, for a prefill kernel, into x tiles."""
    k, x = request.sizes["K"], request.buffers.get("x")
    source = [request.buffers.get(name) for name in _X_PLANES] if x is None else [x, None, None]
    runs = k_tiles(k) * COLUMNS // sizes.X_RUN
    # Small blocks fit beside a matmul that is still running, and so start at once when it ends.
    threads = min(max(1 << (ceil_div(runs, 4) - 1).bit_length(), 256 if runs > 128 else 128), 1024)
    kernel = Kernel.of(
        "fold_activations",
        None,
        X=cpp_type(x and x.dtype),
        THREADS=threads,
        RUNS=1 << (ceil_div(runs, threads) - 1).bit_length(),
        TILED=tile is not None,
        TOKENS=tile.tokens if tile else 1,
        ALIGNED=k % sizes.X_RUN == 0 and pointer(x) % arrays.ALIGNMENT == 0,
    )
    copies = 1 if slots is None else slots.shape[0] // request.tokens
    sizing = k, k_tiles(k), tile.split_k_tiles if tile else 0
    arguments = [*map(pointer, (*source, *into)), *sizing, pointer(slots), copies]
    return Launch(kernel, request.tokens, arguments, dependent=True)


@plans(*FOLDED_PRODUCTS, paths=folded_tuning.paths)
def product(request: Request, work: Workspace, gpu: Gpu) -> list[Launch]:
    *stack, k_count, row_tiles, tile_bytes = request.buffers["tiles"].shape
    m = request.sizes["M"] * request.sizes["T"] if stack else request.tokens
    problem = Problem(m, row_tiles, k_count, tile_bytes, stack[0] if stack else None)
    tile = folded_tuning.choose(problem, gpu, request.path)
    if isinstance(tile, Decode):
        return _decode(request, work, problem, tile)
    return _prefill(request, work, gpu, problem, tile)


def _decode(request: Request, work: Workspace, problem: Problem, tile: Decode) -> list[Launch]:
    before = []
    if request.folds_x:
        of_x, request = request.folding_x(work)
        before = [_fold(of_x, [of_x.buffers[name] for name in _PLANES])]
    own = {name.upper(): value for name, value in tile._asdict().items()}
    blocks = folded_tuning.decode_blocks(problem, tile.row_tiles, tile.tokens)
    return [*before, _launch("folded_decode", blocks, request, problem, **own)]


def _prefill(
    request: Request, work: Workspace, gpu: Gpu, problem: Problem, tile: Prefill
) -> list[Launch]:
    x_tiles, launches = folded_tuning.x_tile_count(problem, tile.tokens), []
    splits, padded_n = (
        ceil_div(problem.k_tiles, tile.split_k_tiles),
        problem.row_tiles * sizes.TILE_ROWS,
    )
    extents = {
        "x.codes": Extent(
            (x_tiles, problem.k_tiles, sizes.folded_x_tile_bytes(tile.tokens)), "uint8"
        ),
        "x.steps": Extent((x_tiles * tile.tokens,), "float32"),
    }
    if splits > 1:
        extents["partial_sums"] = Extent((splits, problem.m, padded_n), "int32")
    if problem.experts is not None:
        counts = {"slots": problem.m, "pairs": x_tiles * tile.tokens, "experts": 1 + x_tiles}
        extents |= {name: Extent((count,), "int32") for name, count in counts.items()}
    own = dict(
        zip(extents, work.take({f"tiled {n}": e for n, e in extents.items()}).values(), strict=True)
    )

    if problem.experts is not None:
        most = folded_tuning.MOST_SORTED_EXPERTS
        kernel = Kernel.of("sort_pairs", None, THREADS=1024, TOKENS=tile.tokens, MOST_EXPERTS=most)
        buffers = request.buffers["experts"], own["slots"], own["pairs"], own["experts"]
        launches.append(
            Launch(kernel, 1, [*map(pointer, buffers), problem.m, problem.experts], dependent=True)
        )
    launches.append(_fold(request, [own.get(name) for name in _X_PLANES], tile, own.get("slots")))
    request, jobs = request.with_buffers(own), folded_tuning.job_count(problem, tile)
    blocks = min(jobs, gpu.multiprocessors) if tile.kernel == "folded_wgmma" else jobs
    geometry = {"TOKENS": tile.tokens, "SPLIT": splits > 1, **tile.constants}
    launches.append(_launch(tile.kernel, blocks, request, problem, tile.split_k_tiles, **geometry))
    if splits > 1:
        blocks = ceil_div(problem.m * padded_n // 4, tuning.THREADS)
        launches.append(_launch("add_splits", blocks, request, problem, tile.split_k_tiles))
    return launches


def _launch(
    name: str,
    blocks: int,
    request: Request,
    problem: Problem,
    split_k_tiles: int = 0,
    **geometry: Constant,
) -> Launch:
    """Of a kernel with the arguments of folded_result.cuh."""
    buffers, n, fields = request.buffers, request.sizes["N"], request.tiling.fields
    bias, out = buffers.get("bias"), buffers["out"]
    format: dict[str, Any] = constants.of_tiling(request.tiling)
    for type_name, field in (("Scale", "scale"), ("SubScale", "sub_scale")):
        format[type_name] = cpp_type(fields[field].dtype if field in fields else "uint8")
    kernel = Kernel.of(
        name,
        None,
        Out=cpp_type(out.dtype),
        Bias=cpp_type(bias and bias.dtype),
        GROUPED=problem.experts is not None,
        # A prefill kernel's thread stores half a tile's rows at once.
        ALIGNED=bool(split_k_tiles) and pointer(out) % arrays.ALIGNMENT == n % 8 == 0,
        **({"TILE_BYTES": 0} if name == "add_splits" else format),
        **geometry,
    )
    names = ("tiles", "rows", "bias", "out", *_X_PLANES, "experts", "pairs", "partial_sums")
    sizing = problem.m, n, problem.k_tiles, problem.experts or 0, problem.m // request.tokens
    arguments = [*(pointer(buffers.get(each)) for each in names), *sizing, split_k_tiles]
    return Launch(kernel, blocks, arguments, dependent=True)
