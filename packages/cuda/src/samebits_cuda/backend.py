"""The backend interface. CuPy and NVRTC are imported on first use."""

from collections.abc import Mapping, Sequence

from samebits.backend import Backend, Buffers, Cast, Device, Extent, Task
from samebits_cuda import buffers, casts, center, matmul, repack, streaming, tuning
from samebits_cuda.kernel import Launch
from samebits_cuda.runtime import Runtime
from samebits_cuda.tuning import Gpu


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
        return task.op in ("quantize", "center", "dequantize", "prepare", "unprepare", "matmul")

    def supports_cast(self, cast: Cast) -> bool:
        return cast.name in casts.NAMES

    def private_buffers(self, task: Task) -> Mapping[str, Extent]:
        return buffers.private(task)

    def run(self, task: Task, inputs: Buffers, outputs: Buffers) -> None:
        gpu = self._runtime.gpu(task.place)
        self._runtime.launch(task.place, self._plan(task, {**inputs, **outputs}, gpu))

    def run_cast(self, cast: Cast, inputs: Buffers, outputs: Buffers) -> None:
        self._runtime.launch(cast.place, [casts.plan(cast, {**inputs, **outputs})])

    def _plan(self, task: Task, operands: Buffers, gpu: Gpu) -> list[Launch]:
        if task.op == "matmul":
            return [matmul.plan(task, operands, gpu, self._matmul_path)]
        planners = {
            "quantize": streaming.quantize,
            "center": center.plan,
            "dequantize": streaming.dequantize,
            "prepare": repack.prepare,
            "unprepare": repack.unprepare,
        }
        return planners[task.op](task, operands)

    def variants(self) -> Mapping[str, Backend]:
        return {path: CudaBackend(path, self._runtime) for path in tuning.MATMUL_PATHS}
