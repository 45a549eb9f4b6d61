"""The launches of the casts."""

import functools
import math

from samebits.backend import Array, Buffers, Cast
from samebits.formats.layout import ceil_div
from samebits_vulkan import specialization, tuning, windows
from samebits_vulkan.kernel import Kernel, Launch, Window
from samebits_vulkan.runtime import Capabilities
from samebits_vulkan.specialization import dtype_code
from samebits_vulkan.splitting import Axis, split

NAMES = (
    "extend_to_u8",
    "extend_to_u16",
    "compact_to_u4",
    "transpose_u4",
    "fuse_scales_and_zeros",
    "interleave_output_dims",
    "adjust_ue8m0_scale_for_half",
    "blockscale_to_groupscale",
)
_VECTOR_BITS = 8 * windows.VECTOR_BYTES
_WORD_NIBBLES = 8
_GROUP_PIECES = tuning.THREADS * tuning.CAST_CHUNKS


def plan(cast: Cast, inputs: Buffers, out: Array, device: Capabilities) -> list[Launch]:
    first, second, *_ = *inputs.values(), None
    assert first is not None
    if cast.name == "transpose_u4":
        return _transpose(first, out, cast.params["rows"], cast.params["cols"], device)
    if cast.name == "blockscale_to_groupscale":
        return _repeat(first, out, cast.params["block_size"], device)
    # The bits of an item in the first input, the second and the result.
    second_bits = 0 if second is None else 8 * second.itemsize
    kind, *bits = {
        "interleave_output_dims": ("interleave", second_bits, second_bits, 2 * second_bits),
        "fuse_scales_and_zeros": ("fuse", 16, second_bits, 32),
        "adjust_ue8m0_scale_for_half": ("adjust", 8, 0, 8),
    }.get(cast.name) or ("resize", cast.params["from_bits"], 0, cast.params["to_bits"])
    arrays = {"first": first, "second": second, "out": out}
    whole = {n: windows.whole(a) for n, a in arrays.items() if a is not None}
    return _map_items(kind, dict(zip(arrays, bits, strict=True)), whole, device)


def copy_bytes(source: Window, into: Window, device: Capabilities) -> list[Launch]:
    bits = {"first": 32, "second": 0, "out": 32}
    return _map_items("resize", bits, {"first": source, "out": into}, device)


def _map_items(
    kind: str, bits: dict[str, int], whole: dict[str, Window], device: Capabilities
) -> list[Launch]:
    items = _VECTOR_BITS // max(bits.values())
    piece_bytes = {name: items * size // 8 for name, size in bits.items()}
    kernel = functools.partial(
        Kernel.of,
        "cast",
        None,
        CAST=specialization.CASTS.index(kind),
        ITEMS=items,
        CHUNKS=tuning.CAST_CHUNKS,
        **{f"{name.upper()}_BYTES": size for name, size in piece_bytes.items()},
    )

    def part(pieces: range) -> Launch:
        bound = {}
        for name, (memory, start, stop) in whole.items():
            ends = (min(start + at * piece_bytes[name], stop) for at in (pieces.start, pieces.stop))
            bound[name] = Window(memory, *ends)
        sizes = {f"{name}_size": bound[name].nbytes if name in bound else 0 for name in bits}
        aligned = windows.aligned(device, *bound.values())
        return Launch(kernel(ALIGNED=aligned), ceil_div(len(pieces), _GROUP_PIECES), bound, sizes)

    return split(part, device, Axis(ceil_div(whole["out"].nbytes, piece_bytes["out"])))


def _repeat(scales: Array, out: Array, block: int, device: Capabilities) -> list[Launch]:
    types = {"X_DTYPE": dtype_code(scales.dtype), "OUT_DTYPE": dtype_code(out.dtype)}
    items = _VECTOR_BITS // 16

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
        return Launch(kernel, ceil_div(len(taken), items * _GROUP_PIECES), bound, arguments)

    return split(part, device, Axis(math.prod(out.shape), items))


def _transpose(
    packed: Array, out: Array, rows: int, columns: int, device: Capabilities
) -> list[Launch]:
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
