"""The launches of add, silu_mul and rotary."""

import math

from samebits.arrays import striding
from samebits.backend import Request, Slot, Workspace
from samebits.backend.collected import plans
from samebits.formats.layout import ceil_div
from samebits_vulkan import strided, windows
from samebits_vulkan.capabilities import Capabilities
from samebits_vulkan.kernel import Kernel, Launch
from samebits_vulkan.specialization import dtype_code
from samebits_vulkan.splitting import Axis, split
from samebits_vulkan.strided import Heads
from samebits_vulkan.tuning import RUN_ELEMS, THREADS

_VECTOR_ELEMS = 4
# A thread takes several heads only once there are enough threads to fill a GPU.
_MANY_ELEMS, _THREAD_HEADS = 1 << 21, 4


@plans("add")
def add(request: Request, work: Workspace, device: Capabilities) -> list[Launch]:
    flat = (1, math.prod(request.buffers["out"].shape))
    a, b, out = (striding.reshape(request.buffers[name], flat) for name in ("a", "b", "out"))
    return _pointwise({"a": a, "b": b, "out": out}, device, gated=False)


@plans("silu_mul")
def silu_mul(request: Request, work: Workspace, device: Capabilities) -> list[Launch] | None:
    gate, up, out = (strided.as_rows(request.buffers[name]) for name in ("gate", "up", "out"))
    if gate is None or up is None or out is None:
        return None
    return _pointwise({"a": gate, "b": up, "out": out}, device, gated=True)


def _pointwise(matrices: dict[str, Slot], device: Capabilities, gated: bool) -> list[Launch]:
    out, pitches = matrices["out"], {name: each.strides[0] for name, each in matrices.items()}

    def part(rows: range, columns: range) -> Launch:
        bound = {
            name: windows.of_items(each, (rows, pitches[name]), (columns, 1))
            for name, each in matrices.items()
        }
        pitch_bytes = [each * out.itemsize for each in pitches.values()]
        kernel = Kernel.of(
            "pointwise",
            None,
            DTYPE=dtype_code(out.dtype),
            GATED=gated,
            ALIGNED=len(columns) % RUN_ELEMS == 0
            and windows.aligned(device, *bound.values(), pitch_bytes=pitch_bytes),
        )
        groups = ceil_div(len(rows) * ceil_div(len(columns), RUN_ELEMS), THREADS)
        arguments = {f"{name}_pitch": pitch for name, pitch in pitches.items()}
        return Launch(
            kernel, groups, bound, arguments | {"rows": len(rows), "columns": len(columns)}
        )

    return split(part, device, Axis(out.shape[0]), Axis(out.shape[1], RUN_ELEMS))


@plans("rotary")
def rotary(request: Request, work: Workspace, device: Capabilities) -> list[Launch] | None:
    x, out = (Heads.of(request.buffers[name]) for name in ("x", "out"))
    if x is None or out is None:
        return None
    positions, table = request.buffers["positions"], request.buffers["table"]
    all_heads, d, all_positions, pairs = (request.sizes[name] for name in "HDPR")
    head_items = ceil_div(pairs, _VECTOR_ELEMS) + ceil_div(d - 2 * pairs, RUN_ELEMS)
    is_large = not device.is_cpu and math.prod(out.slot.shape) >= _MANY_ELEMS
    constants = {
        "DTYPE": dtype_code(x.slot.dtype),
        "HEADS": _THREAD_HEADS if is_large else 1,
        "INTERLEAVED": request.attributes["interleaved"],
    }

    def part(tokens: range, heads: range, own: range) -> Launch:
        vectors = {
            "x": x.window(tokens, heads),
            "table_rows": windows.of_items(table, (own, 2 * pairs), (range(2 * pairs), 1)),
            "out": out.window(tokens, heads),
        }
        pitch_bytes = (*x.pitch_bytes, d * x.slot.itemsize, pairs * x.slot.itemsize)
        aligned = windows.aligned(device, *vectors.values(), pitch_bytes=pitch_bytes)
        aligned &= d % RUN_ELEMS == 0
        arguments = {
            "tokens": len(tokens),
            "heads": len(heads),
            "head_size": d,
            "pairs": pairs,
            "token_pitch": x.pitch,
            "head_pitch": x.head_pitch,
            "out_pitch": all_heads * d,
            "first_position": own.start,
            "own_positions": len(own),
            "all_positions": min(all_positions, 2**31),
        }
        return Launch(
            Kernel.of("rotary", None, ALIGNED=aligned, **constants),
            ceil_div(len(tokens) * ceil_div(len(heads), constants["HEADS"]) * head_items, THREADS),
            vectors | {"positions": windows.of_items(positions, (tokens, 1))},
            arguments,
        )

    axes = Axis(math.prod(positions.shape)), Axis(all_heads), Axis(all_positions)
    return split(part, device, *axes)
