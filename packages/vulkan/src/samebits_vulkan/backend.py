"""The backend interface, over either runtime."""

import abc
import contextlib
import copy
from collections.abc import Mapping, Sequence

from samebits import ArgumentError, ShapeError, UnsupportedError
from samebits.backend import Array, Backend, BoundMatmul, Buffers, Cast, Device, Extent, Place, Task
from samebits_vulkan import (
    buffers,
    casts,
    center,
    dequantize,
    lookups,
    matmul,
    quantize,
    repack,
    self_check,
    tuning,
)
from samebits_vulkan.array import VulkanArray
from samebits_vulkan.native import adapters, devices
from samebits_vulkan.runtime import Capabilities, Runtime

_PLANNERS = {
    "quantize": quantize.plan,
    "center": center.plan,
    "dequantize": dequantize.plan,
    "prepare": repack.plan,
    "unprepare": repack.plan,
}


class ShaderBackend(Backend):
    """All but finding devices, which is what the two runtimes do differently."""

    api_version = 1
    frameworks = ("vulkan",)

    def __init__(self, matmul_path: str | None = None) -> None:
        if matmul_path is not None and matmul_path not in tuning.MATMUL_PATHS:
            paths = ", ".join(tuning.MATMUL_PATHS)
            raise ArgumentError(f"matmul_path is {matmul_path!r}; expected one of {paths}")
        self._matmul_path = matmul_path

    @abc.abstractmethod
    def _open(self, place: Place) -> Runtime:
        """The device's one runtime."""

    def _runtime(self, place: Place) -> Runtime:
        runtime = self._open(place)
        self_check.require_passed(self._forcing, runtime)
        return runtime

    def _forcing(self, matmul_path: str) -> Backend:
        forced = copy.copy(self)
        forced._matmul_path = matmul_path
        return forced

    def notes(self, device: str) -> Sequence[str]:
        return self._runtime(Place(self.frameworks[0], device)).notes

    def _capabilities(self, place: Place) -> Capabilities:
        return self._runtime(place).capabilities

    def supports(self, task: Task) -> bool:
        if (task.op == "prepare" or task.multiplies) and task.layout.shape[1] > matmul.LONGEST_K:
            raise ShapeError(
                f"w has K = {task.layout.shape[1]}; backend {self.name} allows at most "
                f"{matmul.LONGEST_K}"
            )
        if task.multiplies and self._matmul_path is not None:
            paths = tuning.matmul_paths(self._capabilities(task.place))
            if self._matmul_path not in paths:
                raise UnsupportedError(
                    f"matmul_path is {self._matmul_path!r}; {task.place.device} has only "
                    f"{', '.join(paths)}"
                )
        if task.op == "center":
            return center.supports(task.layout)
        return task.op in ("matmul", "slice_sums", *_PLANNERS)

    def supports_cast(self, cast: Cast) -> bool:
        return cast.name in casts.NAMES

    def private_buffers(self, task: Task) -> Mapping[str, Extent]:
        return center.workspaces(task.layout) if task.op == "center" else buffers.private(task)

    def reads_in_place(self, task: Task, x: Array) -> bool:
        return quantize.reads_in_place(task, x, self._capabilities(task.place))

    def alloc(self, extent: Extent, place: Place) -> VulkanArray:
        runtime = self._runtime(place)
        return VulkanArray(self, runtime, runtime.allocate(extent.nbytes), extent)

    def run(self, task: Task, inputs: Buffers, outputs: Buffers) -> None:
        operands, device = {**inputs, **outputs}, self._capabilities(task.place)
        runtime = self._runtime(task.place)
        if content := lookups.of(task.op, task.layout.encoding):
            extent = Extent((len(content),), "uint8")
            operands["lookup"] = VulkanArray(self, runtime, runtime.constant(content), extent)
        if task.multiplies:
            launches = matmul.plan(task, operands, device, self._matmul_path)
        else:
            launches = _PLANNERS[task.op](task, operands, device)
        runtime.launch(launches)

    def bind_matmul(self, quantize: Task, matmul: Task, inputs: Buffers) -> BoundMatmul | None:
        tokens, device = quantize.layout.matrix[0], self._capabilities(matmul.place)
        if tuning.fused_tile(tokens, matmul.layout, device, self._matmul_path) is None:
            return None
        weight = {name: each for name, each in inputs.items() if name not in ("x", "bias")}

        def run(x: Array, bias: Array | None, out: Array, _: Array | None) -> None:
            given = {"x": x} if bias is None else {"x": x, "bias": bias}
            self.run(matmul, weight | given, {"out": out})

        return BoundMatmul(0, run)

    def run_cast(self, cast: Cast, inputs: Buffers, outputs: Buffers) -> None:
        launches = casts.plan(cast, inputs, outputs["out"], self._capabilities(cast.place))
        self._runtime(cast.place).launch(launches)


class VulkanBackend(ShaderBackend):
    """`backend="vulkan"`. `matmul_path` forces one of `tuning.MATMUL_PATHS`, for any M."""

    name = "vulkan"

    def probe(self) -> Sequence[Device]:
        return [adapter.device for adapter in adapters.preferred()]

    def _open(self, place: Place) -> Runtime:
        return devices.open_device(place.device)

    def batch(self) -> contextlib.AbstractContextManager[None]:
        return devices.batch()

    def variants(self) -> Mapping[str, Backend]:
        # A path that the self-check has dropped stays here, so that conformance shows it.
        paths = tuning.matmul_paths(adapters.preferred()[0].capabilities)
        return {path: VulkanBackend(path) for path in paths}
