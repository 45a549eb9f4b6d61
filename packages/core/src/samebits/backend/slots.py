"""Buffers as a planner sees them: without memory, so that one plan serves many calls."""

from collections.abc import Mapping
from typing import Any, NoReturn

from samebits import arrays
from samebits.arrays import Array, DeviceArray, Extent, Shape, dtypes, striding
from samebits.formats.layout import ceil_div

# A bulk copy is quickest from the start of a cache line.
_PART_ALIGNMENT = 128


class LateAddress(int):
    """An address that is known only when the plan runs: `offset` bytes into the named `buffer`.

    Its value as an int is no real address, but has the alignment of the real one, up to 16 bytes.
    """

    buffer: str
    offset: int

    def __new__(cls, buffer: str, offset: int, skew: int) -> "LateAddress":
        address = super().__new__(cls, offset + skew)
        address.buffer, address.offset = buffer, offset
        return address


class Slot(DeviceArray):
    """The shape, dtype, strides and alignment that a buffer has in every call of a plan."""

    address: LateAddress

    def __init__(self, address: LateAddress, extent: Extent, steps: Shape | None = None) -> None:
        self.address, (self.shape, self.dtype) = address, extent
        self.strides = striding.dense_strides(self.shape) if steps is None else steps
        self.itemsize, self.nbytes = dtypes.numpy_dtype(self.dtype).itemsize, extent.nbytes

    @staticmethod
    def dense(buffer: str, extent: Extent) -> "Slot":
        return Slot(LateAddress(buffer, 0, 0), extent)

    @staticmethod
    def like(buffer: str, array: Array) -> "Slot":
        skew = arrays.address(array) % arrays.ALIGNMENT
        return Slot(LateAddress(buffer, 0, skew), arrays.extent(array), arrays.strides(array))

    def view(self, shape: Shape, strides: Shape, offset: int) -> "Slot":
        start = self.address
        moved = LateAddress(
            start.buffer, start.offset + offset * self.itemsize, start - start.offset
        )
        return Slot(moved, Extent(shape, self.dtype), strides)

    def to_numpy(self) -> NoReturn:
        raise TypeError(f"{self.address.buffer} has no values while a call is planned")

    def copy_from(self, source: Any, columns: Any) -> None:
        self.to_numpy()


class Workspace:
    """Collects the buffers that a plan needs beside its operands.

    Each is an allocation of its own, which conformance can guard. Those of a `joined` workspace
    are parts of one, since an allocation costs the host as much as a launch.
    """

    def __init__(self, joined: bool = False) -> None:
        self.extents: dict[str, Extent] = {}
        self.prepared: dict[str, Extent] = {}
        self._joined = joined

    def take(self, extents: Mapping[str, Extent]) -> dict[str, Slot]:
        """Adds scratch buffers, which last for one call."""
        if self._joined:
            return {name: self._part(extent) for name, extent in extents.items()}
        self.extents |= extents
        return dense_slots(extents)

    def _part(self, extent: Extent) -> Slot:
        used = self.extents["workspace"].nbytes if self.extents else 0
        start = ceil_div(used, _PART_ALIGNMENT) * _PART_ALIGNMENT
        self.extents["workspace"] = Extent((start + extent.nbytes,), "uint8")
        return Slot(LateAddress("workspace", start, 0), extent)

    def keep(self, extents: Mapping[str, Extent]) -> dict[str, Slot]:
        """Adds buffers of the prepared weight, which outlive the call of prepare."""
        self.prepared |= extents
        return dense_slots(extents)


def dense_slots(extents: Mapping[str, Extent]) -> dict[str, Slot]:
    return {name: Slot.dense(name, extent) for name, extent in extents.items()}
