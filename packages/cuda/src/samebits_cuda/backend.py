"""The backend interface. CuPy and NVRTC are imported on first use."""

from collections.abc import Callable, Mapping, Sequence

from samebits import arrays
from samebits.backend import (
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
from samebits_cuda import binding, buffers, casts, center, compiler, repack, streaming, tuning
from samebits_cuda.kernel import Launch
from samebits_cuda.matmul import Matmul
from samebits_cuda.runtime import Runtime


class CudaBackend(Backend):
    name = "cuda"
    api_version = 1
    frameworks: tuple[str, ...] = ("cupy", "torch")

    def __init__(self, matmul_path: str | None = None, runtime: Runtime | None = None) -> None:
        """`matmul_path` forces one of `tuning.MATMUL_PATHS`, whatever the shape and the card."""
        self._matmul_path = matmul_path
        self._runtime = runtime or Runtime()

    def probe(self) -> Sequence[Device]:
        return self._runtime.devices()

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

    def supports_cast(self, cast: Cast) -> bool:
        return cast.name in casts.NAMES

    def private_buffers(self, task: Task) -> Mapping[str, Extent]:
        return self._matmul(task).workspace if task.multiplies else buffers.private(task)

    def _matmul(self, task: Task, has_floats: bool = False) -> Matmul:
        return Matmul(task, self._runtime.gpu(task.place), self._matmul_path, has_floats)

    def bind_matmul(self, quantize: Task, matmul: Task, inputs: Buffers) -> BoundMatmul:
        launches, workspace_bytes = binding.plan(
            quantize, self._matmul(matmul, has_floats=True), inputs
        )
        return BoundMatmul(workspace_bytes, self._bind(matmul.place, launches))

    def run(self, task: Task, inputs: Buffers, outputs: Buffers) -> None:
        self._bind(task.place, self._plan(task, {**inputs, **outputs}))()

    def run_cast(self, cast: Cast, inputs: Buffers, outputs: Buffers) -> None:
        self._bind(cast.place, [casts.plan(cast, {**inputs, **outputs})])()

    def _bind(self, place: Place, launches: Sequence[Launch]) -> Callable[..., None]:
        if place.device != arrays.HOST:  # There, kernels are only planned.
            self_check.require(CudaBackend, place, compiler.KERNELS, repr(compiler.OPTIONS))
        return self._runtime.bind(place, launches)

    def _plan(self, task: Task, operands: Buffers) -> list[Launch]:
        if task.multiplies:
            return self._matmul(task).launches(operands)
        planners = {
            "quantize": streaming.quantize,
            "center": center.plan,
            "dequantize": streaming.dequantize,
            "prepare": repack.prepare,
            "unprepare": repack.unprepare,
        }
        return planners[task.op](task, operands)

    def variants(self) -> Mapping[str, Backend]:
        gpu = self._runtime.gpu(Place(self.frameworks[0], self.probe()[0].id))
        return {path: CudaBackend(path, self._runtime) for path in tuning.matmul_paths(gpu)}
