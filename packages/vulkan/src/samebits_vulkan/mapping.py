"""The launches of glsl/cast.comp, which maps items to items. Copying bytes is one such map."""

import functools

from samebits.formats.layout import ceil_div
from samebits_vulkan import specialization, tuning, windows
from samebits_vulkan.capabilities import Capabilities
from samebits_vulkan.kernel import Kernel, Launch, Window
from samebits_vulkan.splitting import Axis, split

VECTOR_BITS = 8 * windows.VECTOR_BYTES
GROUP_PIECES = tuning.THREADS * tuning.CAST_CHUNKS


def copy_bytes(source: Window, into: Window, device: Capabilities) -> list[Launch]:
    bits = {"first": 32, "second": 0, "out": 32}
    return map_items("resize", bits, {"first": source, "out": into}, device)


def map_items(
    kind: str, bits: dict[str, int], whole: dict[str, Window], device: Capabilities
) -> list[Launch]:
    items = VECTOR_BITS // max(bits.values())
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
        return Launch(kernel(ALIGNED=aligned), ceil_div(len(pieces), GROUP_PIECES), bound, sizes)

    return split(part, device, Axis(ceil_div(whole["out"].nbytes, piece_bytes["out"])))
