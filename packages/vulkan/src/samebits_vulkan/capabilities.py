"""What a device can do, which is all that a planner knows of it."""

from typing import NamedTuple

# Shaders count nibbles in 32 bits.
_LARGEST_WINDOW = 2**30
# A binding starts at a multiple of this, the most that Vulkan lets a device ask for.
BINDING_ALIGNMENT = 256
# All that Vulkan guarantees in one dimension.
MOST_GROUPS = 65535

# A system resets a GPU whose submission runs for some seconds. In multiply-adds, these take the
# slowest discrete and integrated GPUs about a third of a second.
MOST_WORK, MOST_INTEGRATED_WORK = 2**38, 2**35


class MatrixShape(NamedTuple):
    """The shape of an int8 cooperative product, and the subgroup size that it runs with."""

    rows: int
    tokens: int
    elems: int
    subgroup_size: int
    most_subgroups: int
    """In a workgroup."""

    @property
    def constants(self) -> dict[str, int]:
        return {"MMA_ROWS": self.rows, "MMA_TOKENS": self.tokens, "MMA_ELEMS": self.elems}


class Capabilities(NamedTuple):
    binding_bytes: int
    shared_bytes: int
    is_cpu: bool
    dot_product: bool = False
    matrices: MatrixShape | None = None
    groups: int = MOST_GROUPS
    work: int = MOST_WORK
    """The most `Launch.work` in one submission."""
    dropped: frozenset[str] = frozenset()
    """The paths that failed the self-check."""

    @property
    def window_bytes(self) -> int:
        """What is left of a binding once both its ends are aligned."""
        return min(self.binding_bytes, _LARGEST_WINDOW) - BINDING_ALIGNMENT - 4
