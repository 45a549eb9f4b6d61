"""Allocation with little host overhead: `torch.empty` takes as long as a launch."""

import functools
import importlib
from collections.abc import Callable

from samebits import arrays
from samebits.arrays import striding
from samebits.backend import Array, Extent, Place

_EXTENTS_KEPT = 1024


@functools.lru_cache(_EXTENTS_KEPT)
def allocator(extent: Extent, place: Place) -> Callable[[], Array]:
    ordinary = functools.partial(arrays.empty, extent.shape, extent.dtype, place)
    if place.framework != "torch" or not place.device.startswith("cuda"):
        return ordinary
    torch = importlib.import_module("torch")
    # What torch's own compiled code calls: the same allocator, without the dispatcher.
    direct = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)
    if direct is None:
        return ordinary
    torch.cuda.init()
    selected, index = torch._C._cuda_getDevice, arrays.device_index(place)
    shape = tuple(map(int, extent.shape))
    steps, dtype = striding.dense_strides(shape), getattr(torch, extent.dtype)
    return lambda: direct(shape, steps, dtype) if selected() == index else ordinary()
