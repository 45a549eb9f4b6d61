"""The backend interface. torch, Triton and the kernels are imported on first use."""

import importlib.util
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from samebits import BackendUnavailableError
from samebits.backend import (
    Array,
    Backend,
    BoundMatmul,
    Buffers,
    Cast,
    Device,
    Extent,
    Place,
    Task,
    self_check,
)
from samebits_triton import allocation, buffers, tuning

if TYPE_CHECKING:
    from samebits_triton.launch import Launch

_NEEDED = {
    "torch": ("torch is not installed", "pip install torch"),
    "triton": (
        "Triton is not installed, as a GPU build of torch would have it (on Windows, install "
        "triton-windows)",
        "pip install ./packages/core './packages/triton[interpreter]'",
    ),
}
_KERNELS = Path(__file__).with_name("kernels")
# Triton takes another ptxas, or options for it, from variables that start so.
_COMPILER_VARIABLES = ("TRITON_PTXAS", "PTXAS", "DISABLE_", "TRITON_OVERRIDE", "TRITON_LIBDEVICE")
_COMPILER = repr(
    sorted(pair for pair in os.environ.items() if pair[0].startswith(_COMPILER_VARIABLES))
)


class TritonBackend(Backend):
    name = "triton"
    api_version = 1
    frameworks = ("torch", "cupy")

    def __init__(self, matmul_tile: str | None = None) -> None:
        """`matmul_tile` forces one entry of the tuning tables, whatever the shape."""
        self._matmul_tile = matmul_tile

    def probe(self) -> Sequence[Device]:
        for module, (reason, fix) in _NEEDED.items():
            if importlib.util.find_spec(module) is None:
                raise BackendUnavailableError(reason, fix)
        from samebits_triton import launch

        return launch.devices()

    def supports(self, task: Task) -> bool:
        return task.op in (
            "quantize",
            "center",
            "dequantize",
            "prepare",
            "unprepare",
            "matmul",
            "slice_sums",
        )

    def private_buffers(self, task: Task) -> Mapping[str, Extent]:
        return buffers.private(task, self._matmul_tile)

    def run(self, task: Task, inputs: Buffers, outputs: Buffers) -> None:
        from samebits_triton import kernels

        operands = {**inputs, **outputs}
        kernels.run(self.launcher(task.place), task, operands, self._matmul_tile)

    def bind_matmul(self, quantize: Task, matmul: Task, inputs: Buffers) -> BoundMatmul | None:
        if matmul.place.device.startswith("xpu"):
            return None  # A bound call passes bare addresses, the way CUDA's launcher takes them.
        from samebits_triton import binding

        launch = self.launcher(matmul.place)
        return binding.bind_matmul(launch, quantize, matmul, inputs, self._matmul_tile)

    def supports_cast(self, cast: Cast) -> bool:
        return True

    def run_cast(self, cast: Cast, inputs: Buffers, outputs: Buffers) -> None:
        from samebits_triton.kernels import casts

        casts.run(self.launcher(cast.place), cast, {**inputs, **outputs})

    def alloc(self, extent: Extent, place: Place) -> Array:
        return allocation.allocator(extent, place)()

    def launcher(self, place: Place) -> "Launch":
        from samebits_triton import launch

        launcher = launch.launcher(place)
        self_check.require(TritonBackend, place, _KERNELS, _COMPILER)
        return launcher

    def variants(self) -> Mapping[str, Backend]:
        return {tile: type(self)(tile) for tile in tuning.MATMUL_TILES}
