"""The backend interface. CuPy and NVRTC are imported on first use."""

from collections.abc import Callable, Sequence
from typing import Any

from samebits import arrays
from samebits.backend import Device, Place, Request, Workspace, self_check
from samebits.backend.collected import CollectedBackend, Run
from samebits.backend.request import PRODUCTS
from samebits_cuda import compiler, tuning
from samebits_cuda.runtime import Runtime


class CudaBackend(CollectedBackend):
    name = "cuda"
    frameworks: tuple[str, ...] = ("cupy", "torch")
    _package = "samebits_cuda.planners"
    _released_paths = tuning.RELEASED_PATHS
    _strided_tiles = True

    def __init__(self, matmul_path: str | None = None, runtime: Runtime | None = None) -> None:
        """`matmul_path` forces one of `tuning.MATMUL_PATHS`, whatever the shape and the GPU."""
        if matmul_path is not None:
            by_released_name = {old: new for new, old in tuning.RELEASED_PATHS.items()}
            path = by_released_name.get(matmul_path, matmul_path)
            self._forced_paths = dict.fromkeys(PRODUCTS, path)
        self._runtime = runtime or Runtime()

    def probe(self) -> Sequence[Device]:
        return self._runtime.devices()

    def _default_device(self) -> tuning.Gpu:
        return self._runtime.gpu(Place(self.frameworks[0], self.probe()[0].id))

    def _check(self, place: Place) -> None:
        if place.device != arrays.HOST:  # There, kernels are only planned.
            self_check.require(CudaBackend, place, compiler.KERNELS, repr(compiler.OPTIONS))

    def _bind(self, function: Callable[..., Any], request: Request, work: Workspace) -> Run | None:
        self._check(place := request.place)
        launches = function(request, work, self._runtime.gpu(place))
        return None if launches is None else self._runtime.bind(place, launches)
