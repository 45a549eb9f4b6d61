"""The strided operands that the shaders take as they are. Core copies any other."""

from typing import NamedTuple

from samebits.arrays import striding
from samebits.backend import Slot
from samebits_vulkan import windows
from samebits_vulkan.kernel import Window


def as_rows(slot: Slot) -> Slot | None:
    """As a matrix whose rows are contiguous and one stride apart."""
    matrix: Slot | None = striding.matrix_view(slot)
    return matrix if matrix is not None and _is_contiguous(matrix) else None


class Heads(NamedTuple):
    """An operand of [..., heads, head size], whose tokens are one stride apart."""

    slot: Slot
    pitch: int
    head_pitch: int

    @staticmethod
    def of(slot: Slot) -> "Heads | None":
        starts = striding.matrix_view(slot.view(slot.shape[:-1], slot.strides[:-1], 0))
        return Heads(slot, *starts.strides) if starts is not None and _is_contiguous(slot) else None

    @property
    def pitch_bytes(self) -> tuple[int, ...]:
        return self.pitch * self.slot.itemsize, self.head_pitch * self.slot.itemsize

    def window(self, tokens: range, heads: range) -> Window:
        elems = range(self.slot.shape[-1])
        return windows.of_items(
            self.slot, (tokens, self.pitch), (heads, self.head_pitch), (elems, 1)
        )


def _is_contiguous(slot: Slot) -> bool:
    return slot.strides[-1] == 1 or slot.shape[-1] == 1
