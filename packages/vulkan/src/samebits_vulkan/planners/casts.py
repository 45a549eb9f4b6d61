"""The launches of the casts."""

import math

from samebits.backend import Array, Request, Workspace
from samebits.backend.collected import plans
from samebits.formats.layout import ceil_div
from samebits_vulkan import mapping, tuning, windows
from samebits_vulkan.capabilities import Capabilities
from samebits_vulkan.kernel import Kernel, Launch, Window
from samebits_vulkan.specialization import dtype_code
from samebits_vulkan.splitting import Axis, split

_WORD_NIBBLES = 8


@plans(
    "extend_to_u8",
    "extend_to_u16",
    "compact_to_u4",
    "fuse_scales_and_zeros",
    "interleave_output_dims",
    "adjust_ue8m0_scale_for_half",
)
def map_items(request: Request, work: Workspace, device: Capabilities) -> list[Launch]:
    out = request.buffers["out"]
    first, second, *_ = *(each for each in request.buffers.values() if each is not out), None
    # The bits of an item in the first input, the second and the result.
    second_bits = 0 if second is None else 8 * second.itemsize
    kind, *bits = {
        "interleave_output_dims": ("interleave", second_bits, second_bits, 2 * second_bits),
        "fuse_scales_and_zeros": ("fuse", 16, second_bits, 32),
        "adjust_ue8m0_scale_for_half": ("adjust", 8, 0, 8),
        "compact_to_u4": ("resize", 8, 0, 4),
    }.get(request.op) or ("resize", request.attributes.get("bits", 4), 0, 8 * out.itemsize)
    arrays = {"first": first, "second": second, "out": out}
    whole = {n: windows.whole(a) for n, a in arrays.items() if a is not None}
    return mapping.map_items(kind, dict(zip(arrays, bits, strict=True)), whole, device)


@plans("blockscale_to_groupscale")
def repeat(request: Request, work: Workspace, device: Capabilities) -> list[Launch]:
    scales, out = request.buffers["scales"], request.buffers["out"]
    block = request.attributes["block_size"]
    types = {"X_DTYPE": dtype_code(scales.dtype), "OUT_DTYPE": dtype_code(out.dtype)}
    items = mapping.VECTOR_BITS // 16

    def part(taken: range) -> Launch:
        bound = {
            "scales": windows.of_items(scales, (windows.covering(taken, block), 1)),
            "out": windows.of_items(out, (taken, 1)),
        }
        # A block longer than the part acts like one of the part's length, which fits 32 bits.
        short = min(block, len(taken))
        skipped = short - min(block - taken.start % block, short)
        arguments = {"block": short, "skipped": skipped, "count": len(taken)}
        aligned = windows.aligned(device, bound["out"])
        kernel = Kernel.of(
            "repeat_scales", None, ALIGNED=aligned, CHUNKS=tuning.CAST_CHUNKS, **types
        )
        return Launch(kernel, ceil_div(len(taken), items * mapping.GROUP_PIECES), bound, arguments)

    return split(part, device, Axis(math.prod(out.shape), items))


@plans("transpose_u4")
def transpose(request: Request, work: Workspace, device: Capabilities) -> list[Launch]:
    packed, out = request.buffers["packed"], request.buffers["out"]
    rows, columns = request.attributes["rows"], request.attributes["cols"]
    words = (rows | columns) % _WORD_NIBBLES == 0 and (packed.address | out.address) % 4 == 0
    # A square spans eight rows, on both sides.
    words = words and _WORD_NIBBLES * max(rows, columns) // 2 <= device.window_bytes
    kernel, side = Kernel.of("transpose_u4", None, WORDS=words), tuning.TRANSPOSE_SIDE

    def nibbles(array: Array, down: range, across: range, pitch: int) -> tuple[Window, int]:
        first, last = down.start * pitch + across.start, down[-1] * pitch + across[-1]
        return windows.of_bytes(array, first // 2, last // 2 + 1), first % 2

    def part(down: range, across: range) -> Launch:
        source, skipped = nibbles(packed, down, across, columns)
        target, out_skipped = nibbles(out, across, down, rows)
        if words:
            groups = math.prod(ceil_div(len(r), side * _WORD_NIBBLES) for r in (down, across))
        else:
            groups = ceil_div(len(across) * (len(down) // _WORD_NIBBLES + 2), tuning.THREADS)
        arguments = {
            "rows": len(down),
            "columns": len(across),
            "pitch": columns,
            "out_pitch": rows,
            "skipped": skipped,
            "out_skipped": out_skipped,
            "pad": (down.stop, across.stop) == (rows, columns) and rows * columns % 2,
        }
        return Launch(kernel, groups, {"packed": source, "out": target}, arguments)

    granule = _WORD_NIBBLES if words else 1
    return split(part, device, Axis(rows, granule), Axis(columns, granule))
