"""Compiles the kernels for a GPU that is not there, to check them and to read their code."""

from typing import Any
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from samebits.backend import Place
from samebits_triton import launch
from samebits_triton.backend import TritonBackend

TARGETS = {
    **{f"sm_{capability}": GPUTarget("cuda", capability, 32) for capability in (90, 100, 120)},
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


class _Compiler:
    """A launcher that compiles, and all that Triton asks of a driver before it loads a kernel."""

    interpreted = False

    def __init__(self, target: str) -> None:
        self._target = target
        self.compiled: list[Any] = []

    def __call__(self, kernel: Any, programs: int, *args: Any, **constants: Any) -> None:
        constants = launch.compiler_arguments(kernel, constants, TARGETS[self._target])
        with mock.patch.object(triton.runtime.driver, "_active", self):
            self.compiled.append(kernel.run(*args, grid=(programs,), warmup=True, **constants))

    def get_current_device(self) -> str:
        return self._target

    def get_current_stream(self, device: str) -> int:
        return 0

    def get_current_target(self) -> Any:
        return TARGETS[self._target]


class CompilingBackend(TritonBackend):
    """Compiles what each call would launch, as it would be launched, and computes nothing."""

    def __init__(self, target: str, matmul_tile: str | None = None) -> None:
        super().__init__(matmul_tile)
        self._compiler = _Compiler(target)
        self.compiled = self._compiler.compiled

    def launcher(self, place: Place) -> launch.Launch:
        return self._compiler
