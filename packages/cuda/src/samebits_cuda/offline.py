"""Plans launches for a GPU that is not there, so that the kernels can be compiled and read."""

from collections.abc import Sequence

from samebits import arrays
from samebits.backend import Device, Place
from samebits.backend.collected import Run
from samebits_cuda.backend import CudaBackend
from samebits_cuda.kernel import Launch
from samebits_cuda.runtime import Runtime
from samebits_cuda.tuning import Gpu


class _AbsentRuntime(Runtime):
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self.launches: list[Launch] = []

    def devices(self) -> Sequence[Device]:
        return [Device(arrays.HOST, "no device: compiled, not run", emulated=True)]

    def gpu(self, place: Place) -> Gpu:
        return self._gpu

    def bind(self, place: Place, launches: Sequence[Launch]) -> Run:
        return lambda *_: self.launches.extend(launch for launch in launches if launch.blocks)


class PlanningBackend(CudaBackend):
    """Records in `launches` what each call on NumPy arrays would launch, and computes nothing."""

    frameworks = ("numpy",)

    def __init__(self, gpu: Gpu, matmul_path: str | None = None) -> None:
        runtime = _AbsentRuntime(gpu)
        super().__init__(matmul_path, runtime)
        self.launches = runtime.launches
