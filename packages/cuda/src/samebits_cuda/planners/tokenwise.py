"""The launches of the operations on each token alone, but for rms_norm."""

import math

from samebits.arrays import dtypes, striding
from samebits.backend import Request, Workspace
from samebits.backend.collected import plans
from samebits.backend.scalars import Sampling
from samebits.formats.layout import ceil_div, power_of_two
from samebits_cuda import sizes, tuning
from samebits_cuda.kernel import Kernel, Launch, cpp_type, is_aligned, pointer
from samebits_cuda.tuning import Gpu

_RUN, _MOST_THREADS = 8, 1024
_POINTWISE_THREADS, _GATED_RUNS, _MANY_ELEMS = 128, 4, 1 << 21
# A thread has runs of so many logits, and keeps at most so many bytes of them in registers.
_LOGIT_RUN, _MOST_KEPT_BYTES = 4, 128
# Up to here, a thread of linear has a whole row of the weight.
_LONGEST_SHORT_ROW = 64
_LINEAR_THREADS, _MOST_SHARED_TOKENS = 128, 128


def _per_thread(kernel: Kernel, count: int, *arguments: int) -> list[Launch]:
    return [Launch(kernel, ceil_div(count, kernel.threads), arguments, dependent=True)]


@plans("add", "silu_mul")
def pointwise(request: Request, work: Workspace, gpu: Gpu) -> list[Launch] | None:
    names = ("a", "b", "out") if request.op == "add" else ("gate", "up", "out")
    buffers = [request.buffers[name] for name in names]
    (m, k), (first, second) = (
        striding.as_matrix(buffers[0].shape),
        (striding.token_stride(each, 1) for each in buffers[:2]),
    )
    if first is None or second is None:
        return None
    aligned = is_aligned(buffers, [k, first, second], _RUN)
    if first == second == k:  # Dense rows are one long row.
        m, k = 1, m * k
    # The gate's arithmetic takes about as long as its memory, so a thread shares its own steps.
    runs = _GATED_RUNS if request.op != "add" and m * k >= _MANY_ELEMS else 1
    threads = power_of_two(ceil_div(k, _RUN * runs), sizes.WARP, _POINTWISE_THREADS)
    kernel = Kernel.of(
        "pointwise",
        None,
        X=cpp_type(buffers[0].dtype),
        RUN=_RUN,
        RUNS=runs,
        THREADS=threads,
        GATED=request.op != "add",
        ALIGNED=aligned,
    )
    row_blocks = ceil_div(k, threads * runs * _RUN)
    arguments = [*map(pointer, buffers), k, row_blocks, first, second]
    return [Launch(kernel, m * row_blocks, arguments, dependent=True)]


@plans("rotary")
def rotary(request: Request, work: Workspace, gpu: Gpu) -> list[Launch] | None:
    x, positions, table, out = (request.buffers[n] for n in ("x", "positions", "table", "out"))
    heads, size, rows, pairs = (request.sizes[name] for name in "HDPR")
    if (stride := striding.token_stride(x, 2)) is None:
        return None
    aligned = is_aligned([x, table, out], [size, pairs, stride], _RUN)
    run, tokens = _RUN if aligned else 1, math.prod(positions.shape)
    together = 1 if heads % 4 or tokens * heads * size < _MANY_ELEMS else 4
    kernel = Kernel.of(
        "rotary",
        None,
        X=cpp_type(x.dtype),
        RUN=run,
        HEADS=together,
        THREADS=_POINTWISE_THREADS,
        INTERLEAVED=request.attributes["interleaved"],
        ALIGNED=aligned,
    )
    pointers = map(pointer, (x, positions, table, out))
    return _per_thread(
        kernel,
        tokens * heads // together * size // run,
        *pointers,
        tokens,
        heads,
        size,
        stride,
        rows,
        pairs,
    )


@plans("linear", paths=("warp", "thread"))
def linear(request: Request, work: Workspace, gpu: Gpu) -> list[Launch]:
    x, weight, _ = buffers = [request.buffers[name] for name in ("x", "weight", "out")]
    m, (n, k) = request.tokens, weight.shape
    types = {"X": cpp_type(x.dtype), "Weight": cpp_type(weight.dtype)}
    arguments = *map(pointer, buffers), m, n, k
    if k > _LONGEST_SHORT_ROW or request.path == "warp":
        tile = 4 if request.path or m >= 32 else 1
        kernel = Kernel.of("linear", None, **types, TILE=tile, THREADS=_LINEAR_THREADS)
        return _per_thread(kernel, ceil_div(m, tile) * ceil_div(n, tile) * sizes.WARP, *arguments)
    columns = power_of_two(k, 8)
    rows = min(_LONGEST_SHORT_ROW // columns, 2)
    across = ceil_div(n, _LINEAR_THREADS * rows)
    # The more tokens share a block's loads of the weight the better, once the GPU is full.
    tokens = min(ceil_div(m * across, 4 * gpu.multiprocessors), _MOST_SHARED_TOKENS)
    shape = {"COLUMNS": columns, "ROWS": rows, "MOST_TOKENS": _MOST_SHARED_TOKENS}
    kernel = Kernel.of("linear_short", None, **types, **shape, THREADS=_LINEAR_THREADS)
    return [Launch(kernel, ceil_div(m, tokens) * across, (*arguments, tokens), dependent=True)]


def _logit_cluster(request: Request, gpu: Gpu, rows: int) -> int:
    if request.path is not None:
        return tuning.cluster(gpu, 1, 2 if request.path == "cluster" else 1)
    return tuning.cluster(gpu, rows, request.sizes["V"] // (_MOST_THREADS * _LOGIT_RUN))


@plans("log_softmax", paths=("block", "cluster", "streamed"))
def log_softmax(request: Request, work: Workspace, gpu: Gpu) -> list[Launch]:
    x, out, size = request.buffers["x"], request.buffers["out"], request.sizes["V"]
    cluster, most_runs = (
        _logit_cluster(request, gpu, request.tokens),
        _MOST_KEPT_BYTES // (_LOGIT_RUN * x.itemsize),
    )
    block_runs = ceil_div(size, _LOGIT_RUN * cluster)
    threads = power_of_two(
        ceil_div(block_runs, 4 if cluster > 1 else most_runs), 128, _MOST_THREADS
    )
    runs = power_of_two(ceil_div(block_runs, threads))
    kernel = Kernel.of(
        "log_softmax",
        None,
        X=cpp_type(x.dtype),
        THREADS=threads,
        CLUSTER=cluster,
        RUNS=runs if runs <= most_runs and request.path != "streamed" else 0,
        ALIGNED=is_aligned([x, out], [size], _LOGIT_RUN),
    )
    return [
        Launch(kernel, request.tokens * cluster, [pointer(x), pointer(out), size], dependent=True)
    ]


@plans("sample", paths=("block", "cluster"))
def sample(request: Request, work: Workspace, gpu: Gpu) -> list[Launch]:
    logits, *_ = buffers = [request.buffers[n] for n in ("logits", "seeds", "positions", "out")]
    rows, size = striding.as_matrix(logits.shape)
    how, cluster = Sampling.of(size, **request.attributes), _logit_cluster(request, gpu, rows)
    kernel = Kernel.of(
        "sample",
        None,
        X=cpp_type(logits.dtype),
        THREADS=_MOST_THREADS,
        CLUSTER=cluster,
        RUNS=0,
        ALIGNED=is_aligned([logits], [size], _LOGIT_RUN),
    )
    arguments = [*map(pointer, buffers), size, dtypes.f32_bits(how.factor), how.top_k, how.share]
    return [Launch(kernel, rows * cluster, arguments, dependent=True)]
