"""What the host gives a recorded step, in few uploads."""

from collections.abc import Mapping

import numpy as np

from samebits import arrays
from samebits.arrays import Array, HostArray, striding
from samebits.formats.layout import ceil_div
from samebits.ops.call import Call


class Inputs:
    """Named arrays on the device. Those of one dtype share a buffer, and so take one upload."""

    def __init__(self, call: Call, like: Mapping[str, HostArray]) -> None:
        self._upload, self.arrays = call.backend.upload, dict[str, Array]()
        self._staged: dict[str, HostArray] = {}
        self._buffers: list[tuple[HostArray, Array]] = []
        self._uploaded: dict[int, bytes] = {}
        for dtype in {each.dtype for each in like.values()}:
            own = {name: each for name, each in like.items() if each.dtype == dtype}
            # Each starts at a multiple of 16 elements, and so is aligned.
            ends = np.cumsum([0, *(ceil_div(each.size, 16) * 16 for each in own.values())]).tolist()
            host = np.zeros(ends[-1], dtype)
            self._buffers.append((host, device := call.alloc(arrays.extent(host))))
            for (name, each), start in zip(own.items(), ends, strict=False):
                where = each.shape, striding.dense_strides(each.shape), start
                self._staged[name] = arrays.view(host, *where)
                self.arrays[name] = arrays.view(device, *where)

    def fill(self, values: Mapping[str, HostArray]) -> None:
        for name, each in values.items():
            self._staged[name][...] = each
        for index, (host, device) in enumerate(self._buffers):
            # The seeds seldom change, and the device idles during each upload.
            if (content := host.tobytes()) != self._uploaded.get(index):
                self._upload(host, device)
                self._uploaded[index] = content
