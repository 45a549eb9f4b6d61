"""The launches of paged_attention, write_cache and page_keys."""

from samebits import spec
from samebits.arrays import dtypes
from samebits.backend import Extent, Request, Workspace, scalars
from samebits.backend.collected import plans
from samebits.formats.layout import ceil_div
from samebits_cuda import sizes, tuning
from samebits_cuda.kernel import Kernel, Launch, cpp_type, is_aligned, pointer, token_stride
from samebits_cuda.tuning import Gpu

_RUN, _WARPS, _MOST_STAGES = 16, 4, 3
# Tiles are split between thread blocks if whole sequences would leave the card idle, or most of a
# block's rows empty. The terms must fit this workspace.
_MOST_STORED_BYTES = 1 << 28


@plans("page_keys")
def page_keys(request: Request, work: Workspace, gpu: Gpu) -> list[Launch]:
    buffers, operation = request.buffers, spec.load().operations[request.op]
    either = buffers.get("q_lengths", buffers.get("k_lengths"))
    inputs = either, buffers.get("k_lengths", either), buffers.get("starts")
    pointers = map(pointer, (*inputs, *(buffers[name] for name in operation.results)))
    arguments = [*pointers, *(request.attributes[name] for name in operation.attributes)]
    blocks = request.attributes["sequences"] + 1
    return [Launch(Kernel.of("page_keys", None), blocks, arguments, dependent=True)]


@plans("write_cache")
def write_cache(request: Request, work: Workspace, gpu: Gpu) -> list[Launch] | None:
    _, k, v, _ = buffers = [request.buffers[name] for name in ("cache", "k", "v", "slots")]
    tokens, heads, size, pages, page = (request.sizes[name] for name in "TGDPS")
    k_stride, v_stride = token_stride(k, 2), token_stride(v, 2)
    if k_stride is None or v_stride is None:
        return None
    aligned = is_aligned([k, v], [k_stride, v_stride], _RUN)
    kernel = Kernel.of(
        "write_cache", None, X=cpp_type(k.dtype), HEAD=size, PAGE=page, ALIGNED=aligned
    )
    arguments = [*map(pointer, buffers), tokens, heads, pages, k_stride, v_stride]
    return [Launch(kernel, ceil_div(tokens, sizes.WARP) * heads, arguments, dependent=True)]


@plans("paged_attention", paths=("prefill", "decode", "dp4a"))
def paged_attention(request: Request, work: Workspace, gpu: Gpu) -> list[Launch] | None:
    q, out, given = request.buffers["q"], request.buffers["out"], request.attributes
    queries, heads, size, key_heads, pages, page, sequences, width = (
        request.sizes[n] for n in "THDGPSBW"
    )
    if (q_stride := token_stride(q, 2)) is None:
        return None
    window = scalars.window_keys(given["window"])
    most_keys = min(page * (pages if given["consecutive"] else width), window)
    tiles = most_keys // spec.load().constants(request.op).tile_keys + 2
    stored = Extent((queries, heads, tiles, size + 4), "float32")
    rows = queries * heads // key_heads
    few = rows * key_heads < _WARPS * sizes.TILE_ROWS * gpu.multiprocessors or queries <= sequences
    split = (
        request.path == "decode" if request.path else few and stored.nbytes <= _MOST_STORED_BYTES
    )
    warps = 1 if split and rows <= sizes.TILE_ROWS * sequences else _WARPS
    # Each sequence, and the padding, may end in a job that is not full.
    jobs = rows // (warps * sizes.TILE_ROWS) + min(sequences + 1, queries)
    stage_bytes = ceil_div(size, 64) * 8192 + 512
    stages = min(gpu.shared_bytes // stage_bytes, _MOST_STAGES)

    names = ("q", "cache", "page_table", "q_lengths", "k_lengths", "starts", "out", "stored")
    buffers = {**request.buffers, **work.take({"stored": stored} if split else {})}
    factor = dtypes.f32_bits(scalars.score_factor(given["scale"], size))
    arguments = [*(pointer(buffers.get(name)) for name in names), queries, q_stride, key_heads]
    arguments += [heads // key_heads, pages, sequences, width, int(given["consecutive"])]
    arguments += [factor, window, tiles]
    x = cpp_type(q.dtype)
    kernel = Kernel.of(
        "attention",
        None,
        X=x,
        HEAD=size,
        PAGE=page,
        SPLIT=split,
        TENSOR_CORES=tuning.has_tensor_cores(gpu, request.path),
        THREADS=warps * sizes.WARP,
        STAGES=stages,
        SHARED_BYTES=stages * stage_bytes,
        ALIGNED=is_aligned([q, out], [q_stride], _RUN),
    )
    blocks = jobs * (tiles + 1 if split else 1) * key_heads
    launches = [Launch(kernel, blocks, arguments, dependent=True)]
    if split:
        threads = ceil_div(size, sizes.WARP) * sizes.WARP
        kernel = Kernel.of("add_tiles", None, X=x, HEAD=size, PAGE=0, THREADS=threads)
        launches.append(Launch(kernel, queries * heads, arguments, dependent=True))
    return launches
