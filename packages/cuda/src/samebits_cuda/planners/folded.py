"""The launches of fold_activations, and of the products of a folded weight."""

import functools
from collections.abc import Sequence
from typing import Any

from samebits import arrays
from samebits.arrays import dtypes
from samebits.arrays.striding import is_dense, token_stride
from samebits.backend import Extent, Request, Slot, Tiling, Workspace
from samebits.backend.collected import plans
from samebits.backend.request import FOLDED_PRODUCTS, FUSED_PRODUCTS
from samebits.folding.tiling import COLUMNS, EXPANDED, ROWS, k_tiles
from samebits.formats import constants
from samebits.formats.layout import ceil_div
from samebits.ops.fold import PLANES
from samebits_cuda import folded_tuning, sizes, tuning
from samebits_cuda.folded_tuning import Decode, Prefill, Problem
from samebits_cuda.kernel import Kernel, Launch, cpp_type, is_aligned, pointer
from samebits_cuda.tuning import Gpu

_X_PLANES = tuple(f"x.{name}" for name in PLANES)


@plans("fold_activations")
def fold_activations(request: Request, work: Workspace, gpu: Gpu) -> list[Launch]:
    return [_fold(request, gpu, [request.buffers[name] for name in PLANES])]


def _source(request: Request) -> tuple[list[int], dict[str, Any]]:
    """The `Source` of kernels/types.cuh, and the constants that go with it."""
    buffers = request.buffers
    x, other = buffers.get("x"), buffers.get("change", buffers.get("up"))
    floats = [x, other, buffers.get("weight"), buffers.get("sum")]
    strides = [0 if each is None else token_stride(each, 1) or 0 for each in (x, other)]
    constants = {
        "X": cpp_type(None if x is None else x.dtype),
        "NORMED": "change" in buffers,
        "GATED": "up" in buffers,
        "ALIGNED": is_aligned(floats, [request.sizes["K"], *strides], sizes.X_RUN),
    }
    eps = dtypes.f32_bits(request.attributes.get("eps", 0.0))
    return [*map(pointer, floats), *strides, eps], constants


def _fold(
    request: Request,
    gpu: Gpu,
    into: Sequence[Any],
    tile: Prefill | None = None,
    slots: Any = None,
    pairs: Any = None,
) -> Launch:
    """The launch that folds the request's x into planes or, for a prefill kernel, into x tiles."""
    k, (source, own) = request.sizes["K"], _source(request)
    folding = folded_tuning.folding(request.tokens, k_tiles(k), own["GATED"], tile is not None, gpu)
    own |= {name.upper(): value for name, value in folding._asdict().items()}
    own |= {"TOKENS": tile.tokens if tile else 1, "EXPANDED": tile is not None and tile.expanded}
    kernel = Kernel.of("fold_activations", None, TILED=tile is not None, **own)
    planes = [None if "x" in request.buffers else request.buffers[name] for name in _X_PLANES]
    copies = 1 if slots is None else slots.shape[0] // request.tokens
    sizing = k, k_tiles(k), tile.split_k_tiles if tile else 0
    arguments = [*map(pointer, (*planes, *into)), *sizing, pointer(slots), pointer(pairs), copies]
    return Launch(kernel, request.tokens * folding.cluster, arguments + source, dependent=True)


@plans(*FOLDED_PRODUCTS, *FUSED_PRODUCTS, paths=folded_tuning.paths)
def product(request: Request, work: Workspace, gpu: Gpu) -> list[Launch] | None:
    gated = request.op == "gated_matmul"
    if gated and any(token_stride(request.buffers[name], 1) is None for name in ("x", "up")):
        return None
    *stack, k_count, row_tiles, tile_bytes = request.buffers["tiles"].shape
    m = request.sizes["M"] * request.sizes["T"] if stack else request.tokens
    problem = Problem(
        m,
        row_tiles,
        k_count,
        tile_bytes,
        stack[0] if stack else None,
        request.folds_x and request.op not in FUSED_PRODUCTS,
    )
    tile = folded_tuning.choose(problem, gpu, request.path)
    if isinstance(tile, Decode):
        return _decode(request, work, gpu, problem, tile)
    return _prefill(request, work, gpu, problem, tile)


def _decode(
    request: Request, work: Workspace, gpu: Gpu, problem: Problem, tile: Decode
) -> list[Launch]:
    before, own = [], {name.upper(): value for name, value in tile._asdict().items()}
    if tile.runs:
        own |= _source(request)[1]
    else:
        own |= {"X": cpp_type(None), "NORMED": False, "GATED": False, "RUNS": 1}
    if request.folds_x and not tile.runs:
        of_x, request = request.folding_x(work)
        before = [_fold(of_x, gpu, [of_x.buffers[name] for name in PLANES])]
    launch, tiles = (
        _launch("folded_decode", tile.blocks(problem), request, problem, **own),
        request.buffers["tiles"],
    )
    if problem.experts is None and problem.m <= tile.tokens:
        span = ((problem.k_tiles - 1) * _pitch(tiles) + problem.row_tiles) * problem.tile_bytes
        launch = launch._replace(read_once=(pointer(tiles), span))
    return [*before, launch]


def _prefill(
    request: Request, work: Workspace, gpu: Gpu, problem: Problem, tile: Prefill
) -> list[Launch]:
    extents, launches, tiling = _workspace(problem, tile), [], request.tiling
    # An x that is folded already has buffers of some of these names.
    taken = work.take({f"own {name}": extent for name, extent in extents.items()})
    own = dict(zip(extents, taken.values(), strict=True))
    if problem.experts is not None:
        most = folded_tuning.MOST_SORTED_EXPERTS
        kernel = Kernel.of("sort_pairs", None, THREADS=1024, TOKENS=tile.tokens, MOST_EXPERTS=most)
        buffers = request.buffers["experts"], own["slots"], own["pairs"], own["experts"]
        arguments = [*map(pointer, buffers), problem.m, problem.experts]
        launches.append(Launch(kernel, 1, arguments, dependent=True))
    launches.append(
        _fold(
            request,
            gpu,
            [own.get(name) for name in _X_PLANES],
            tile,
            own.get("slots"),
            own.get("pairs"),
        )
    )
    if tile.expanded:
        blocks = ceil_div(problem.k_tiles * problem.row_tiles * sizes.WARP, tuning.THREADS)
        launches.append(
            _launch("expand_tiles", blocks, request.with_buffers({"out": own["tiles"]}), problem)
        )
        tiling = EXPANDED

    request, jobs, split = request.with_buffers(own), tile.jobs(problem), tile.splits(problem) > 1
    blocks = min(jobs, gpu.multiprocessors) if tile.kernel.endswith("wgmma") else jobs
    aligned = pointer(request.buffers["out"]) % arrays.ALIGNMENT == request.sizes["N"] % 8 == 0
    geometry: dict[str, Any] = {"TOKENS": tile.tokens, "SPLIT": split, "EXPANDED": tile.expanded}
    launch = functools.partial(
        _launch, request=request, problem=problem, split_k_tiles=tile.split_k_tiles, ALIGNED=aligned
    )
    geometry |= tile.constants
    launches.append(launch(tile.kernel, blocks, tiling=tiling, **geometry))
    if split:
        blocks = ceil_div(problem.m * problem.row_tiles * ROWS // 4, tuning.THREADS)
        launches.append(launch("add_splits", blocks, tiling=EXPANDED))
    return launches


def _workspace(problem: Problem, tile: Prefill) -> dict[str, Extent]:
    x_tiles, x_tile_bytes = tile.x_tiles(problem), sizes.folded_x_tile_bytes(tile.tokens)
    extents = {
        "x.codes": Extent((x_tiles, problem.k_tiles, x_tile_bytes), "uint8"),
        "x.steps": Extent((x_tiles * tile.tokens,), "float32"),
    }
    if tile.expanded:
        row_tiles = problem.row_tiles + problem.row_tiles % 2
        extents["tiles"] = Extent((problem.k_tiles, row_tiles, ROWS * COLUMNS), "uint8")
    if (splits := tile.splits(problem)) > 1:
        extents["partial_sums"] = Extent((splits, problem.m, problem.row_tiles * ROWS), "int32")
    if problem.experts is not None:
        counts = {"slots": problem.m, "pairs": x_tiles * tile.tokens, "experts": 1 + x_tiles}
        extents |= {name: Extent((count,), "int32") for name, count in counts.items()}
    return extents


def _pitch(tiles: Slot) -> int:
    """In tiles, from a K tile to the next. Only a single matrix can have gaps between those."""
    return tiles.shape[-2] if is_dense(tiles) else tiles.strides[0] // tiles.shape[-1]


def _launch(
    name: str,
    blocks: int,
    request: Request,
    problem: Problem,
    split_k_tiles: int = 0,
    tiling: Tiling | None = None,
    **geometry: Any,
) -> Launch:
    """The launch of a kernel with the arguments of folded_result.cuh."""
    buffers, tiling = request.buffers, tiling or request.tiling
    bias = buffers.get("bias")
    own: dict[str, Any] = constants.of_tiling(tiling) | geometry
    for type_name, field in (("Scale", "scale"), ("SubScale", "sub_scale")):
        own[type_name] = cpp_type(tiling.fields[field].dtype if field in tiling.fields else "uint8")
    own["Out"] = cpp_type(buffers["out"].dtype)
    own["Bias"] = cpp_type(None if bias is None else bias.dtype)
    kernel = Kernel.of(name, None, GROUPED=problem.experts is not None, **own)
    names = ("tiles", "rows", "bias", "out", *_X_PLANES, "experts", "pairs", "partial_sums")
    sizing = problem.m, request.sizes["N"], request.sizes["K"], problem.k_tiles
    routing = problem.experts or 0, problem.m // request.tokens
    arguments = [*(pointer(buffers.get(each)) for each in names), *sizing, *routing, split_k_tiles]
    pitch = _pitch(buffers["tiles"])
    return Launch(kernel, blocks, [*arguments, pitch, *_source(request)[0]], dependent=True)
