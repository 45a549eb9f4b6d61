"""The launches of write_cache and page_keys."""

from collections.abc import Iterable

from samebits import UnsupportedError
from samebits.backend import Extent, Request, Slot, Workspace
from samebits.backend.collected import plans
from samebits.formats.layout import ceil_div
from samebits_vulkan import windows
from samebits_vulkan.capabilities import BINDING_ALIGNMENT, Capabilities
from samebits_vulkan.kernel import Kernel, Launch
from samebits_vulkan.specialization import dtype_code
from samebits_vulkan.splitting import Axis, split
from samebits_vulkan.strided import Heads
from samebits_vulkan.tuning import THREADS

# A prompt's tokens are stored as whole words. A few tokens are quicker with more threads each.
_GROUP_TOKENS, _FEW_TOKENS, _FEW_GROUP_TOKENS = 32, 256, 8


def with_cache(launches: Iterable[Launch], cache: Slot, device: Capabilities) -> list[Launch]:
    """Any launch may need any page, so the cache is not split. It may fill a whole binding."""
    if cache.nbytes > (most := device.binding_bytes - BINDING_ALIGNMENT):
        raise UnsupportedError(
            f"the cache of keys and values has {cache.nbytes} bytes, and the device can bind "
            f"{most}; use fewer pages, or fewer keys or heads in one call"
        )
    whole = {"cache": windows.whole(cache)}
    return [launch._replace(windows={**launch.windows, **whole}) for launch in launches]


@plans("write_cache")
def write_cache(request: Request, work: Workspace, device: Capabilities) -> list[Launch] | None:
    cache, slots = request.buffers["cache"], request.buffers["slots"]
    if not cache.nbytes:
        return []
    k, v = (Heads.of(request.buffers[name]) for name in "kv")
    if k is None or v is None:
        return None
    pages, heads, page_size, _ = cache.shape
    is_short = slots.shape[0] <= _FEW_TOKENS and not device.is_cpu
    group_tokens = _FEW_GROUP_TOKENS if is_short else _GROUP_TOKENS
    arguments = {
        "heads": heads,
        "head_size": request.sizes["D"],
        "page_size": page_size,
        "all_slots": pages * page_size,
        "k_pitch": k.pitch,
        "k_head_pitch": k.head_pitch,
        "v_pitch": v.pitch,
        "v_head_pitch": v.head_pitch,
    }

    def part(tokens: range) -> Launch:
        floats = {"k": k.window(tokens, range(heads)), "v": v.window(tokens, range(heads))}
        pitch_bytes = k.pitch_bytes + v.pitch_bytes
        kernel = Kernel.of(
            "write_cache",
            None,
            DTYPE=dtype_code(k.slot.dtype),
            TOKENS=group_tokens,
            ALIGNED=windows.aligned(device, *floats.values(), pitch_bytes=pitch_bytes),
        )
        bound = floats | {"slots": windows.of_items(slots, (tokens, 1))}
        groups = ceil_div(len(tokens), group_tokens) * heads
        return Launch(kernel, groups, bound, arguments | {"tokens": len(tokens)})

    return with_cache(split(part, device, Axis(slots.shape[0])), cache, device)


@plans("page_keys")
def page_keys(request: Request, work: Workspace, device: Capabilities) -> list[Launch]:
    given, buffers = request.attributes, dict(request.buffers)
    buffers |= work.take({"first_keys": Extent((given["sequences"],), "int32")})
    either = buffers.get("q_lengths", buffers.get("k_lengths"))
    if either is not None:
        buffers = {"q_lengths": either, "k_lengths": either} | buffers
    slots = buffers.pop("slots")
    bound = {name: windows.whole(each) for name, each in buffers.items()}
    present = {"has_lengths": either is not None, "has_starts": "starts" in buffers}
    counting = Launch(Kernel.of("page_keys", None), 1, bound, {**given, **present})
    kernel = Kernel.of("page_slots", None)
    counted = {name: bound[name] for name in kernel.shader.inputs}

    def part(keys: range) -> Launch:
        own = counted | {"slots": windows.of_items(slots, (keys, 1))}
        arguments = {**given, "first_key": keys.start, "keys": len(keys)}
        return Launch(kernel, ceil_div(len(keys), THREADS), own, arguments)

    return [counting] * (given["sequences"] > 0) + split(part, device, Axis(given["keys"]))
