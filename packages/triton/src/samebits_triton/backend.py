"""The backend interface. torch, Triton and the kernels are imported on first use."""

import importlib.util
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from samebits import BackendUnavailableError
from samebits.backend import Array, Device, Extent, Place, Request, Workspace, self_check
from samebits.backend.collected import CollectedBackend, Run
from samebits.backend.request import PRODUCTS
from samebits_triton import allocation, strides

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


class TritonBackend(CollectedBackend):
    name = "triton"
    frameworks = ("torch", "cupy")
    _package = "samebits_triton.kernels"

    def __init__(self, matmul_tile: str | None = None) -> None:
        """`matmul_tile` forces one entry of the tuning tables, whatever the shape."""
        self._forced_paths = dict.fromkeys(PRODUCTS, matmul_tile) if matmul_tile else {}

    def probe(self) -> Sequence[Device]:
        for module, (reason, fix) in _NEEDED.items():
            if importlib.util.find_spec(module) is None:
                raise BackendUnavailableError(reason, fix)
        from samebits_triton import launch

        return launch.devices()

    def _bind(self, function: Callable[..., Any], request: Request, work: Workspace) -> Run | None:
        from samebits_triton import replay

        launch = self.launcher(request.place)
        recorder = replay.Recorder(launch.interpreted)
        try:
            function(request, work, recorder)
        except strides.DeclinedError:
            return None
        return replay.bind(launch, recorder.steps)

    def alloc(self, extent: Extent, place: Place) -> Array:
        return allocation.allocator(extent, place)()

    def launcher(self, place: Place) -> "Launch":
        from samebits_triton import launch

        launcher = launch.launcher(place)
        self_check.require(TritonBackend, place, _KERNELS, _COMPILER)
        return launcher
