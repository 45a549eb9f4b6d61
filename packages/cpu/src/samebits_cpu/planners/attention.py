"""The launches of paged_attention, write_cache and page_keys."""

from samebits import spec
from samebits.arrays.striding import token_stride
from samebits.backend import Request, Workspace, scalars
from samebits.backend.collected import plans
from samebits_cpu.launch import Cpu, Launch, floats, pointer
from samebits_cpu.preamble import Source


def _source(file: str, request: Request) -> Source:
    return Source(file, constants=(("HEAD", request.sizes["D"]),))


def _cache(request: Request) -> list[int]:
    """The Cache of cache.h."""
    return [pointer(request.buffers["cache"]), *(request.sizes[name] for name in "PGS")]


@plans("page_keys")
def page_keys(request: Request, work: Workspace, cpu: Cpu) -> list[Launch]:
    buffers, operation = request.buffers, spec.load().operations[request.op]
    either = buffers.get("q_lengths", buffers.get("k_lengths"))
    inputs = either, buffers.get("k_lengths", either), buffers.get("starts")
    arguments = [*map(pointer, inputs), *(pointer(buffers[name]) for name in operation.results)]
    arguments += [request.attributes[name] for name in operation.attributes]
    return [Launch(Source("page_keys.c"), "page_keys", arguments, 1, 0)]


@plans("write_cache")
def write_cache(request: Request, work: Workspace, cpu: Cpu) -> list[Launch] | None:
    k, v, slots = (request.buffers[name] for name in ("k", "v", "slots"))
    tokens, heads, size = k.shape
    k_stride, v_stride = token_stride(k, 2), token_stride(v, 2)
    if k_stride is None or v_stride is None:
        return None
    arguments = [*_cache(request), *floats(k), *floats(v), pointer(slots), k_stride, v_stride]
    source = _source("write_cache.c", request)
    return [Launch(source, "write_cache", arguments, tokens * heads, size * 2)]


@plans("paged_attention")
def paged_attention(request: Request, work: Workspace, cpu: Cpu) -> list[Launch] | None:
    buffers, given = request.buffers, request.attributes
    queries, heads, size, key_heads, pages, page, sequences, width = (
        request.sizes[name] for name in "THDGPSBW"
    )
    if (q_stride := token_stride(buffers["q"], 2)) is None:
        return None
    group, window = heads // key_heads, scalars.window_keys(given["window"])
    arguments: list[float] = [*_cache(request), *floats(buffers["q"]), *floats(buffers["out"])]
    arguments += [
        pointer(buffers.get(n)) for n in ("page_table", "q_lengths", "k_lengths", "starts")
    ]
    arguments += [queries, q_stride, group, sequences, width, given["consecutive"], window]
    arguments.append(scalars.score_factor(given["scale"], size))
    keys = min(page * (pages if given["consecutive"] else width), window)
    # The rows that share keys stay together, unless that would leave threads idle.
    together = group if queries * key_heads >= 2 * cpu.threads else 1
    source, row_ns = _source("attention.c", request), 200 + keys * size / 30
    return [Launch(source, "paged_attention", arguments, queries * heads, row_ns, together)]
