"""The public interface of a backend. docs/backends.md is its guide.

Core validates every call, sizes every buffer and gets it from `Backend.alloc`. A backend only runs
kernels, on buffers that are already on its device.
"""

import abc
import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from samebits import arrays
from samebits.arrays import Array, DeviceArray, Extent, HostArray, Place
from samebits.formats.encoding import Encoding, Field
from samebits.formats.layout import Layout
from samebits.formats.slicing import Cut

__all__ = [
    "API_VERSION",
    "Array",
    "Backend",
    "BoundMatmul",
    "Buffers",
    "Cast",
    "Cut",
    "Device",
    "DeviceArray",
    "Encoding",
    "Extent",
    "Field",
    "Layout",
    "Place",
    "Task",
]

API_VERSION = 1

Buffers = Mapping[str, Array]


@dataclass(frozen=True)
class Device:
    id: str
    """As in `Place.device`: "cpu", "cuda:0"."""
    name: str
    driver: str = ""
    emulated: bool = False
    """Whether GPU kernels run on the CPU here. Such a device is only used when asked for."""

    @property
    def is_accelerator(self) -> bool:
        return self.id != arrays.HOST and not self.emulated


@dataclass(frozen=True)
class Task:
    """One operation, and where it runs.

    | op         | inputs                                    | outputs              |
    |------------|-------------------------------------------|----------------------|
    | quantize   | x                                         | the planes           |
    | center     | scales                                    | centered, offset     |
    | dequantize | the planes                                | out                  |
    | prepare    | the planes                                | the private buffers  |
    | unprepare  | the private buffers of prepare            | the planes           |
    | matmul     | the weight, x.<plane> for x's, maybe bias | out, of M rows by N  |
    | slice_sums | the weight, x.<plane> for x's             | out, M x slices x N  |

    `x` is a matrix with any strides. Every other buffer is dense. Only private buffers are
    aligned beyond their element.
    The weight is the private buffers of prepare or, where there are none, its planes. One with
    g_idx adds the input `columns`, the stable order of its groups: x arrives in that order, and
    core fills the g_idx plane of unprepare. Likewise core keeps the two planes of nested scales,
    and a matmul gets them under their own names.
    slice_sums is a matmul by blocks on some columns of a longer one, which stops before the slices
    are added. Its blocks never cross rows, and its `dtype` is float32.
    quantize never has nested scales. Core makes those from the plain format's f32 `scales`: center
    gives their `offset` (quantize.nested_offset) and their differences from it, to be quantized.
    """

    op: Literal["quantize", "center", "dequantize", "prepare", "unprepare", "matmul", "slice_sums"]
    layout: Layout
    """Of the tensor that is quantized, dequantized or prepared, or of the weight. For center, the
    layout that the scales are going to have."""
    place: Place
    dtype: str | None = None
    """Of `x` in quantize, and of `out`."""
    activation: Layout | None = None
    """Of the quantized x in matmul and slice_sums."""
    cut: Cut | None = None
    """Of slice_sums: the slices that the operands' columns are."""

    @property
    def multiplies(self) -> bool:
        return self.activation is not None


@dataclass(frozen=True)
class Cast:
    """One function of `samebits.cast`. Its inputs are its array arguments, in order, all dense."""

    name: str
    place: Place
    params: Mapping[str, int]
    """from_bits and to_bits to extend or compact; rows and cols; block_size."""


class BoundMatmul(NamedTuple):
    """A matmul on floats whose every choice has been made. See `Backend.bind_matmul`."""

    workspace_bytes: int
    run: Callable[[Array, Array | None, Array, Array | None], None]
    """Takes x, the bias, out and the workspace, which is None if it has no bytes."""


class Backend(abc.ABC):
    """Subclass this, and name the class in the entry-point group `samebits.backends`."""

    name: str
    api_version: int
    """The `API_VERSION` that the backend was written for, as a literal."""
    frameworks: tuple[str, ...] = ("numpy",)
    """Whose arrays `run` takes. Host operands are uploaded into the first one's."""

    @abc.abstractmethod
    def probe(self) -> Sequence[Device]:
        """The devices, the default first. Raises `BackendUnavailableError` if there is none."""

    @abc.abstractmethod
    def supports(self, task: Task) -> bool:
        """Whether `run` takes this task. Answer False to operations that you do not know."""

    @abc.abstractmethod
    def run(self, task: Task, inputs: Buffers, outputs: Buffers) -> None:
        """Fills `outputs`, which also holds the task's private buffers, uninitialized."""

    def supports_cast(self, cast: Cast) -> bool:
        """Whether `run_cast` takes this cast. Answer False to names that you do not know."""
        return False

    def run_cast(self, cast: Cast, inputs: Buffers, outputs: Buffers) -> None:
        """Fills the one output, `out`."""
        raise NotImplementedError(f"backend {self.name} supports {cast.name} but cannot run it")

    def private_buffers(self, task: Task) -> Mapping[str, Extent]:
        """The workspace of a task or, for prepare, the buffers of the prepared weight."""
        return {}

    def bind_matmul(self, quantize: Task, matmul: Task, inputs: Buffers) -> BoundMatmul | None:
        """Both tasks as one call that costs the host little, or None to have them run in turn.

        `inputs` are the weight, the floats `x` as a matrix, and maybe `bias`. Core keeps the result
        with the weight, and runs it for every x and bias of those shapes and dtypes. These and
        `out` are always dense, aligned to 16 bytes and not empty, and may have more dimensions.
        """
        return None

    def reads_in_place(self, task: Task, x: Array) -> bool:
        """Whether quantize takes this strided `x`. If not, core passes it a dense copy."""
        return True

    def batch(self) -> contextlib.AbstractContextManager[None]:
        """For `samebits.batch`: within it, work may wait to be submitted together."""
        return contextlib.nullcontext()

    def alloc(self, extent: Extent, place: Place) -> Array:
        """A dense, uninitialized array, aligned to 16 bytes."""
        return arrays.empty(extent.shape, extent.dtype, place)

    def upload(self, host: HostArray, into: Array) -> None:
        """Copies a host array with any strides into a dense array of its shape and dtype."""
        arrays.copy(host, into)

    def download(self, array: Array) -> HostArray:
        """The content of a dense array, once the work queued for it is done."""
        return arrays.to_numpy(array)

    def notes(self, device: str) -> Sequence[str]:
        """For `samebits doctor`: what a user should know of a device that works."""
        return ()

    def variants(self) -> Mapping[str, "Backend"]:
        """Copies of this backend that each force one matmul path, for conformance to run too."""
        return {}
