"""Records a planner's launches, and replays them on each call's buffers."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from samebits import arrays
from samebits.backend import Buffers, LateAddress, Slot
from samebits.backend.collected import Run
from samebits_triton.launch import Gpu, Launch, Pointer, map_arguments

# Token after token, a caching allocator hands out the same addresses to each layer of a model.
_CALLS_KEPT = 8192

_Addresses = tuple[int, ...]


class Step(NamedTuple):
    kernel: Any
    programs: int
    args: tuple[Any, ...]
    constants: dict[str, Any]


class Recorder:
    """A `Launch` that only lists what it is asked to launch."""

    def __init__(self, interpreted: bool) -> None:
        self.interpreted = interpreted
        self.steps: list[Step] = []

    def __call__(self, kernel: Any, programs: int, *args: Any, **constants: Any) -> None:
        self.steps.append(Step(kernel, programs, args, constants))


def bind(launch: Launch, steps: list[Step]) -> Run:
    if isinstance(launch, Gpu) and launch.place.device.startswith("cuda"):
        return _Direct(launch, steps)

    def in_turn(buffers: Buffers) -> None:
        def locate(buffer: Any) -> Any:
            if not isinstance(buffer, Slot):
                return buffer
            start = arrays.address(buffers[buffer.address.buffer])
            return Pointer(start + buffer.address.offset, getattr(torch, buffer.dtype))

        for kernel, programs, args, constants in steps:
            launch(kernel, programs, *map_arguments(locate, args), **constants)

    return in_turn


class _Direct:
    """Skips Triton's dispatch, which takes several times as long as the launch itself."""

    def __init__(self, gpu: Gpu, steps: list[Step]) -> None:
        self._place, self._index = gpu.place, gpu.index
        names: dict[str, int] = {}
        self._loaded = []
        for kernel, programs, args, constants in steps:
            start, before, after = gpu.load(kernel, programs, *args, **constants)
            # Given a number, Triton does not ask the driver where the buffer is.
            values = (*before, *map_arguments(arrays.address, args), *after)
            self._loaded.append((start, _filler(values, names)))
        # With a single name, itemgetter would give no tuple.
        self._pick = operator.itemgetter(*names, *list(names)[:1]) if names else lambda _: ()

    @functools.lru_cache(_CALLS_KEPT)  # noqa: B019  (One bound for all plans.)
    def _filled(self, addresses: _Addresses) -> list[tuple[Callable[..., None], tuple[Any, ...]]]:
        return [(start, fill(addresses)) for start, fill in self._loaded]

    def __call__(self, buffers: Buffers) -> None:
        if torch._C._cuda_getDevice() != self._index:
            with torch.cuda.device(self._index):
                return self(buffers)
        try:
            addresses = tuple(map(torch.Tensor.data_ptr, self._pick(buffers)))
        except TypeError:  # Some are CuPy's.
            addresses = tuple(map(arrays.address, self._pick(buffers)))
        stream = arrays.current_stream(self._place)
        for start, values in self._filled(addresses):
            start(stream, *values)


def _filler(
    values: tuple[Any, ...], names: dict[str, int]
) -> Callable[[_Addresses], tuple[Any, ...]]:
    """Gives `values` with their late addresses filled in, and numbers those buffers in `names`."""
    late = [
        (i, names.setdefault(value.buffer, len(names)), value.offset)
        for i, value in enumerate(values)
        if isinstance(value, LateAddress)
    ]
    groups = [
        (i, _filler(value, names))
        for i, value in enumerate(values)
        if isinstance(value, tuple) and any(isinstance(item, LateAddress) for item in value)
    ]

    def fill(addresses: _Addresses) -> tuple[Any, ...]:
        filled = list(values)
        for i, number, offset in late:
            filled[i] = addresses[number] + offset
        for i, fill_group in groups:
            filled[i] = fill_group(addresses)
        return tuple(filled)

    return fill
