"""What is launched. Planning a launch needs no device, so that it can be compiled without one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from samebits import arrays
from samebits.arrays import striding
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
    """Of the file in kernels/, and of its function."""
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
        """Of dynamic shared memory."""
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


def is_aligned(buffers: Sequence[Array], counts: Sequence[int], run: int) -> bool:
    """Whether runs of so many elements are whole, and start at multiples of 16 bytes."""
    return not any(
        [*(pointer(each) % arrays.ALIGNMENT for each in buffers), *(n % run for n in counts)]
    )


def token_stride(array: Array, dimensions: int) -> int | None:
    """From one token to the next, if that is always the same, and each one's last so many
    dimensions are dense."""
    shape, steps = tuple(array.shape), arrays.strides(array)
    if not striding.is_dense(arrays.view(array, shape[-dimensions:], steps[-dimensions:])):
        return None
    tokens = striding.matrix_view(
        arrays.view(array, (*shape[:-dimensions], 1), (*steps[:-dimensions], 1))
    )
    return None if tokens is None else arrays.strides(tokens)[0] * (tokens.shape[0] > 1)


def planes(encoding: Encoding, operands: Buffers, prefix: str = "") -> list[int]:
    fields: list[Any] = [encoding.fields.get(name) for name in FIELD_NAMES]
    return [pointer(field and operands[prefix + field.plane]) for field in fields]


def weight(encoding: Encoding, operands: Buffers) -> list[int]:
    """A matmul's: the tiles, and the planes of nested scales as they are stored."""
    stored = {name: operands.get(field.plane) for name, field in encoding.fields.items()}
    return [pointer(operands.get(f"tile.{name}", stored.get(name))) for name in FIELD_NAMES]


def tiles(operands: Buffers, names: Sequence[str]) -> list[int]:
    return [pointer(operands.get(f"tile.{name}")) if name in names else 0 for name in FIELD_NAMES]
