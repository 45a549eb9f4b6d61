"""What is launched. Planning a launch needs no device, so that it can be compiled without one."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from samebits import arrays
from samebits.backend import Array, Buffers, Encoding
from samebits.spec import FIELD_NAMES
from samebits_cuda import tuning

Constant = bool | int | str
"""A string is a C++ type."""

_TYPES = {
    "float32": "float",
    "float16": "F16",
    "bfloat16": "BF16",
    "uint8": "u8",
    "int8": "i8",
    "int32": "int",
    None: "Absent",
}
_DEFAULTS: dict[str, Constant] = {"THREADS": tuning.THREADS, "CLUSTER": 1, "ALIGNED": False}


@dataclass(frozen=True)
class Kernel:
    name: str
    """The name of the file in kernels/, and of its function."""
    encoding: Encoding | None
    constants: tuple[tuple[str, Constant], ...]

    @staticmethod
    def of(name: str, encoding: Encoding | None, **constants: Constant) -> "Kernel":
        return Kernel(name, encoding, tuple((_DEFAULTS | constants).items()))

    @property
    def threads(self) -> int:
        return int(dict(self.constants)["THREADS"])

    @property
    def shared_bytes(self) -> int:
        """The size of its dynamic shared memory."""
        return int(dict(self.constants).get("SHARED_BYTES", 0))


class Launch(NamedTuple):
    kernel: Kernel
    blocks: int
    arguments: Sequence[int]
    """The members of the kernel's struct `Arguments`, all of which are 8 bytes wide.

    A pointer is a `LateAddress`, which each call fills in.
    """
    dependent: bool = False
    """Whether the kernel waits for the one ahead of it by itself, and so may start early."""
    read_once: tuple[int, int] | None = None
    """The address and the size of bytes that L2 should drop first.

    A model's weights would otherwise push out the code of the kernels that follow.
    """


def cpp_type(dtype: str | None) -> str:
    return _TYPES[dtype]


def pointer(array: Array | None) -> int:
    return 0 if array is None else arrays.address(array)


def is_aligned(buffers: Iterable[Array], counts: Sequence[int], run: int) -> bool:
    """Whether runs of so many elements are whole, and start at multiples of 16 bytes."""
    return not any(
        [*(pointer(each) % arrays.ALIGNMENT for each in buffers), *(n % run for n in counts)]
    )


def planes(encoding: Encoding, buffers: Buffers, prefix: str = "") -> list[int]:
    fields: list[Any] = [encoding.fields.get(name) for name in FIELD_NAMES]
    return [pointer(field and buffers[prefix + field.plane]) for field in fields]


def weight(encoding: Encoding, buffers: Buffers) -> list[int]:
    """The pointers to a matmul's weight: its tiles, and nested scales as they are stored."""
    stored = {name: buffers.get(field.plane) for name, field in encoding.fields.items()}
    return [pointer(buffers.get(f"tile.{name}", stored.get(name))) for name in FIELD_NAMES]


def tiles(buffers: Buffers, names: Sequence[str]) -> list[int]:
    return [pointer(buffers.get(f"tile.{name}")) if name in names else 0 for name in FIELD_NAMES]
