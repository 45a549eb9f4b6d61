"""The launches of paged_attention, write_cache and page_keys."""

from samebits import spec
from samebits.arrays import dtypes
from samebits.arrays.striding import token_stride
from samebits.backend import Extent, Request, Workspace, scalars
from samebits.backend.collected import plans
from samebits.formats.layout import ceil_div, power_of_two
from samebits_cuda import attention_tuning, sizes, tuning
from samebits_cuda.kernel import Constant, Kernel, Launch, cpp_type, is_aligned, pointer
from samebits_cuda.tuning import Gpu

_RUN, _TOKEN_THREADS = 16, 8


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
    # The tokens of a step have slots far apart, and one block would store their bytes one by one.
    threads = sizes.WARP if tokens * heads <= 16 * gpu.multiprocessors else tuning.THREADS
    kernel = Kernel.of(
        "write_cache",
        None,
        X=cpp_type(k.dtype),
        HEAD=size,
        PAGE=page,
        THREADS=threads,
        ALIGNED=aligned,
    )
    arguments = [*map(pointer, buffers), tokens, heads, pages, k_stride, v_stride]
    return [
        Launch(
            kernel, ceil_div(tokens, threads // _TOKEN_THREADS) * heads, arguments, dependent=True
        )
    ]


@plans("paged_attention", paths=attention_tuning.paths)
def paged_attention(request: Request, work: Workspace, gpu: Gpu) -> list[Launch] | None:
    q, out, given = request.buffers["q"], request.buffers["out"], request.attributes
    queries, heads, size, key_heads, pages, page, sequences, width = (
        request.sizes[n] for n in "THDGPSBW"
    )
    if (q_stride := token_stride(q, 2)) is None:
        return None
    window = scalars.window_keys(given["window"])
    most_keys = min(page * (pages if given["consecutive"] else width), window)
    tiles = ceil_div(most_keys, spec.load().constants(request.op).tile_keys)
    # Keys that start within a tile reach into one more.
    stored = Extent((queries, heads, tiles + 1, size + 8), "float32")
    problem = attention_tuning.Problem(
        queries, sequences, key_heads, heads // key_heads, size, tiles, stored.nbytes
    )
    tile = attention_tuning.choose(problem, gpu, request.path)

    names = ("q", "cache", "page_table", "q_lengths", "k_lengths", "starts", "out", "stored")
    buffers = {**request.buffers, **work.take({"stored": stored} if tile.parts else {})}
    factor = dtypes.f32_bits(scalars.score_factor(given["scale"], size))
    arguments = [*(pointer(buffers.get(name)) for name in names), queries, q_stride, key_heads]
    arguments += [pages, sequences, width, int(given["consecutive"])]
    arguments += [factor, window, stored.shape[2], problem.jobs(tile.rows), tile.parts]
    common: dict[str, Constant] = {
        "X": cpp_type(q.dtype),
        "HEAD": size,
        "GQA_GROUP": problem.gqa_group,
    }
    kernel = Kernel.of(
        tile.kernel,
        None,
        PAGE=page,
        TENSOR_CORES=tuning.has_tensor_cores(gpu, request.path),
        ALIGNED=is_aligned([q, out], [q_stride], _RUN),
        **common | tile.constants,
    )
    launches = [Launch(kernel, tile.blocks, arguments, dependent=True)]
    if tile.parts:
        threads = power_of_two(tiles, 2 * sizes.WARP, tuning.THREADS)
        kernel = Kernel.of(
            "add_tiles", None, PAGE=16, TENSOR_CORES=False, THREADS=threads, **common
        )
        blocks = queries * heads * ceil_div(size, sizes.WARP)
        launches.append(Launch(kernel, blocks, arguments, dependent=True))
    return launches
