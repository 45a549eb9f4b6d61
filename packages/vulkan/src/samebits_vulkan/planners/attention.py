"""The launches of paged_attention."""

from samebits import spec
from samebits.arrays import dtypes
from samebits.backend import Extent, Request, Slot, Workspace, scalars
from samebits.backend.collected import plans
from samebits.formats.layout import ceil_div
from samebits_vulkan import attention_tuning, windows
from samebits_vulkan.attention_tuning import DECODE, RowBlock
from samebits_vulkan.capabilities import Capabilities
from samebits_vulkan.kernel import Kernel, Launch
from samebits_vulkan.planners.cache import with_cache
from samebits_vulkan.planners.paths import require_path
from samebits_vulkan.specialization import LATE_DTYPE, dtype_code
from samebits_vulkan.splitting import Axis, split
from samebits_vulkan.strided import Heads

# Three of bytes make a score, and two a weighted value.
_PRODUCTS = 5
_VECTOR_WORDS = 4
_SUM_COLUMNS = 16


@plans("paged_attention", paths=attention_tuning.paths)
def plan(request: Request, work: Workspace, device: Capabilities) -> list[Launch] | None:
    require_path(request, attention_tuning.paths(device), "attention's path")
    buffers, sizes = request.buffers, request.sizes
    if not buffers["out"].nbytes:
        return []
    if (q := Heads.of(buffers["q"])) is None:
        return None
    # The terms of glsl/attention_order.glsl.
    row_words = _VECTOR_WORDS + _most_tiles(request, 1) * (_VECTOR_WORDS + sizes["D"])
    terms = Extent((sizes["T"], sizes["H"], row_words), "float32")
    block = _choose(request, terms, device)
    target = work.take({"terms": terms})["terms"] if block.decodes else buffers["out"]
    launches = with_cache(_tiles(request, block, q, target, device), buffers["cache"], device)
    return launches + (_sums(target, buffers["out"], device) if block.decodes else [])


def _most_tiles(request: Request, queries: int) -> int:
    """The most tiles that neighbouring queries can see. The host does not know the lengths."""
    sizes, given = request.sizes, request.attributes
    slots = sizes["S"] * (sizes["P"] if given["consecutive"] else sizes["W"])
    keys = min(slots, scalars.window_keys(given["window"]) + queries - 1)
    tile: int = spec.load().constants("attention").tile_keys
    return ceil_div(max(keys - 1, 0), tile) + 1


def _choose(request: Request, terms: Extent, device: Capabilities) -> RowBlock:
    """A path that cannot take the sizes gives way to the next, even if it is forced."""
    sizes, paths = request.sizes, attention_tuning.paths(device)
    rows = ceil_div(sizes["T"] * sizes["H"] // sizes["G"], max(sizes["B"], 1))
    tiles = _most_tiles(request, 1)
    if request.path is None:
        decodes = attention_tuning.decodes(sizes["T"] * sizes["H"], tiles)
        if rows < attention_tuning.LEAST_MATRIX_ROWS:
            paths = tuple(path for path in paths if path != "cooperative")
    else:
        decodes = request.path.endswith(DECODE)
        paths = (request.path, request.path.removesuffix(DECODE), *paths)
    decodes &= terms.nbytes <= min(attention_tuning.MOST_TERM_BYTES, device.window_bytes)
    blocks = (
        attention_tuning.row_block(path, rows, sizes["D"], tiles, device)
        for path in paths
        if path.endswith(DECODE) == decodes
    )
    return next(filter(None, blocks))


def _dtype(floats: Slot, device: Capabilities) -> int:
    """On a CPU each pipeline takes long to compile, so all dtypes share one."""
    return LATE_DTYPE if device.is_cpu else dtype_code(floats.dtype)


def _tiles(
    request: Request, block: RowBlock, q: Heads, target: Slot, device: Capabilities
) -> list[Launch]:
    """The rows of q past the last sequence count as one more."""
    sizes, given, table = request.sizes, request.attributes, request.buffers["page_table"]
    lengths = {
        name: windows.whole(request.buffers[name])
        for name in ("q_lengths", "k_lengths", "starts")
        if name in request.buffers
    }
    group_heads, width, row_items = sizes["H"] // sizes["G"], sizes["W"], target.shape[-1]
    out = Heads(target, sizes["H"] * row_items, row_items)
    tiles = _most_tiles(request, block.rows)
    tile_work = _PRODUCTS * block.rows * spec.load().constants("attention").tile_keys * sizes["D"]
    common = {
        "late_dtype": dtype_code(q.slot.dtype),
        "head_size": sizes["D"],
        "q_pitch": q.pitch,
        "q_head_pitch": q.head_pitch,
        "out_pitch": out.pitch,
        "out_head_pitch": out.head_pitch,
        "all_sequences": sizes["B"],
        "has_starts": "starts" in lengths,
        "all_kv_heads": sizes["G"],
        "group_heads": group_heads,
        "pages": sizes["P"],
        "page_size": sizes["S"],
        "table_width": width,
        "consecutive": given["consecutive"],
        "window": scalars.window_keys(given["window"]),
        "factor_bits": dtypes.f32_bits(scalars.score_factor(given["scale"], sizes["D"])),
    }

    def part(queries: range, own: range, kv_heads: range) -> Launch:
        heads = range(kv_heads.start * group_heads, kv_heads.stop * group_heads)
        real = range(own.start, min(own.stop, sizes["B"]))
        # See first_block in glsl/attention_rows.glsl.
        groups = len(kv_heads) * min(
            len(queries) * group_heads // block.rows + len(own),
            len(queries) * ceil_div(group_heads, block.rows),
        )
        parts = attention_tuning.decode_parts(groups, tiles, device) if block.decodes else 1
        floats = {"q": q.window(queries, heads), "out": out.window(queries, heads)}
        aligned = windows.aligned(device, *floats.values(), pitch_bytes=q.pitch_bytes)
        kernel = Kernel.of(
            block.shader, None, DTYPE=_dtype(q.slot, device), ALIGNED=aligned, **block.constants
        )
        bound = floats | lengths
        bound["page_table"] = windows.of_items(table, (real, width), (range(width), 1))
        arguments = common | {
            "first_query": queries.start,
            "queries": len(queries),
            "sequences": len(own),
            "first_sequence": own.start,
            "first_kv_head": kv_heads.start,
            "kv_heads": len(kv_heads),
            "parts": parts,
        }
        return Launch(kernel, groups * parts, bound, arguments, ceil_div(tiles * tile_work, parts))

    return split(part, device, Axis(sizes["T"]), Axis(sizes["B"] + 1), Axis(sizes["G"]))


def _sums(terms: Slot, out: Slot, device: Capabilities) -> list[Launch]:
    (queries, heads, d), row_words = out.shape, terms.shape[-1]
    threads = attention_tuning.sum_threads(row_words // (_VECTOR_WORDS + d), device)
    kernel = Kernel.of(
        "attention_sum",
        None,
        GROUP_THREADS=threads,
        DTYPE=_dtype(out, device),
        ALIGNED=windows.aligned(device, windows.whole(out)),
    )
    arguments = {"head_size": d, "row_words": row_words, "late_dtype": dtype_code(out.dtype)}

    def part(rows: range) -> Launch:
        bound = {
            "terms": windows.of_items(terms, (rows, row_words), (range(row_words), 1)),
            "out": windows.of_items(out, (rows, d), (range(d), 1)),
        }
        return Launch(kernel, len(rows) * d // _SUM_COLUMNS, bound, arguments)

    return split(part, device, Axis(queries * heads))
