"""A matmul on floats, planned once (`Backend.bind_matmul`).

The ordinary launchers run with a launch that only takes notes, and with a `Slot` in place of each
buffer that differs from call to call. A call then has nothing to do but fill in addresses.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from samebits import arrays
from samebits.arrays import dtypes
from samebits.backend import Array, BoundMatmul, Buffers, Extent, Task
from samebits.formats.layout import ceil_div
from samebits_triton import buffers, kernels
from samebits_triton.launch import Gpu, Launch, Pointer, map_arguments

_X, _BIAS, _OUT, _WORKSPACE = range(4)
# Each part of the workspace starts a cache line, as an allocation of its own would.
_PART_ALIGNMENT = 128
_ADDRESSES_KEPT = 4

_Addresses = tuple[int, ...]


@dataclass(frozen=True)
class Slot:
    """A place in one of a call's operands. Triton takes it for a tensor that is as aligned."""

    operand: int
    dtype: torch.dtype
    offset: int = 0

    def data_ptr(self) -> int:
        return self.offset


class _Step(NamedTuple):
    kernel: Any
    programs: int
    args: tuple[Any, ...]
    constants: dict[str, Any]


class _Notes:
    def __init__(self, interpreted: bool, slots: dict[int, Slot]) -> None:
        """`slots` replace arrays, by their id, whose strides a launcher has to see."""
        self.interpreted, self._slots = interpreted, slots
        self.steps: list[_Step] = []

    def __call__(self, kernel: Any, programs: int, *args: Any, **constants: Any) -> None:
        args = map_arguments(lambda buffer: self._slots.get(id(buffer), buffer), args)
        self.steps.append(_Step(kernel, programs, args, constants))


class _Workspace:
    def __init__(self) -> None:
        self.nbytes = 0

    def take(self, extent: Extent) -> Slot:
        start = ceil_div(self.nbytes, _PART_ALIGNMENT) * _PART_ALIGNMENT
        self.nbytes = start + math.prod(extent.shape) * dtypes.numpy_dtype(extent.dtype).itemsize
        return Slot(_WORKSPACE, getattr(torch, extent.dtype), start)


def bind_matmul(
    launch: Launch, quantize: Task, matmul: Task, inputs: Buffers, forced_tile: str | None
) -> BoundMatmul:
    def slot(operand: int, dtype: str | None) -> Slot:
        return Slot(operand, getattr(torch, str(dtype)))

    workspace = _Workspace()
    planes = {name: workspace.take(extent) for name, extent in quantize.layout.planes.items()}
    operands = {**inputs, "out": slot(_OUT, matmul.dtype)}
    operands |= {f"x.{name}": plane for name, plane in planes.items()}
    operands |= {n: workspace.take(e) for n, e in buffers.private(matmul, forced_tile).items()}
    if "bias" in inputs:
        operands["bias"] = slot(_BIAS, arrays.dtype(inputs["bias"]))

    notes = _Notes(launch.interpreted, {id(inputs["x"]): slot(_X, quantize.dtype)})
    kernels.run(notes, quantize, {"x": inputs["x"], **planes}, forced_tile)
    kernels.run(notes, matmul, operands, forced_tile)
    steps = notes.steps
    replay = _compiled(launch, steps) if isinstance(launch, Gpu) else _in_turn(launch, steps)
    address = torch.Tensor.data_ptr if matmul.place.framework == "torch" else arrays.address

    def run(x: Array, bias: Array | None, out: Array, scratch: Array) -> None:
        replay((address(x), 0 if bias is None else address(bias), address(out), address(scratch)))

    return BoundMatmul(workspace.nbytes, run)


def _in_turn(launch: Launch, steps: list[_Step]) -> Callable[[_Addresses], None]:
    def replay(addresses: _Addresses) -> None:
        def locate(buffer: Any) -> Any:
            if isinstance(buffer, Slot):
                return Pointer(addresses[buffer.operand] + buffer.offset, buffer.dtype)
            return buffer

        for kernel, programs, args, constants in steps:
            launch(kernel, programs, *map_arguments(locate, args), **constants)

    return replay


def _compiled(gpu: Gpu, steps: list[_Step]) -> Callable[[_Addresses], None]:
    """Skips Triton's dispatch, which takes several times as long as the launch itself."""
    place, index, loaded = gpu.place, gpu.index, []
    for kernel, programs, args, constants in steps:
        start, before, after = gpu.load(kernel, programs, *args, **constants)
        # Given a number, Triton does not ask the driver where the buffer is.
        values = map_arguments(lambda b: b if isinstance(b, Slot) else arrays.address(b), args)
        loaded.append((start, _filler((*before, *values, *after))))

    # Token after token, a caching allocator hands out the same addresses.
    @functools.lru_cache(_ADDRESSES_KEPT)
    def filled(addresses: _Addresses) -> list[tuple[Callable[..., None], tuple[Any, ...]]]:
        return [(start, fill(addresses)) for start, fill in loaded]

    def start_all(addresses: _Addresses) -> None:
        stream = arrays.current_stream(place)
        for start, values in filled(addresses):
            start(stream, *values)

    def replay(addresses: _Addresses) -> None:
        if torch._C._cuda_getDevice() == index:
            start_all(addresses)
        else:
            with torch.cuda.device(index):
                start_all(addresses)

    return replay


def _filler(values: tuple[Any, ...]) -> Callable[[_Addresses], tuple[Any, ...]]:
    """Gives `values` with an address for each slot. It keeps no state, so threads can share it."""
    slots = [(i, v.operand, v.offset) for i, v in enumerate(values) if isinstance(v, Slot)]
    groups = [
        (i, _filler(value))
        for i, value in enumerate(values)
        if isinstance(value, tuple) and any(isinstance(item, Slot) for item in value)
    ]

    def fill(addresses: _Addresses) -> tuple[Any, ...]:
        filled = list(values)
        for i, operand, offset in slots:
            filled[i] = addresses[operand] + offset
        for i, fill_group in groups:
            filled[i] = fill_group(addresses)
        return tuple(filled)

    return fill
