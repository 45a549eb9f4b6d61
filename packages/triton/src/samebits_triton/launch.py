"""Devices, and launching a kernel on the caller's device and stream."""

import contextlib
from collections.abc import Iterator
from typing import Any, Protocol

import torch
import triton

from samebits import BackendUnavailableError, arrays
from samebits.backend import Device, Place
from samebits_triton import interpreter, static

_FIRST_WITH_INT8_DOT = (8, 0)


class Launch(Protocol):
    interpreted: bool

    def __call__(self, kernel: Any, programs: int, *args: Any, **constants: Any) -> None:
        """Runs a kernel on a flat grid, the one axis that has no limit of 65,535."""


def devices() -> list[Device]:
    if triton.knobs.runtime.interpret or not torch.cuda.is_available():
        return [Device(arrays.HOST, "Triton's interpreter", f"Triton {triton.__version__}", True)]
    toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    driver = f"{toolkit}, torch {torch.__version__}, Triton {triton.__version__}"
    gpus = [torch.cuda.get_device_properties(i) for i in range(torch.cuda.device_count())]
    found = [
        Device(f"cuda:{index}", gpu.name, driver)
        for index, gpu in enumerate(gpus)
        if (gpu.major, gpu.minor) >= _FIRST_WITH_INT8_DOT
    ]
    if not found:
        raise BackendUnavailableError(
            f"the Triton kernels need compute capability 8.0, and {gpus[0].name} has less",
            "export TRITON_INTERPRET=1",
        )
    return found


def launcher(place: Place) -> Launch:
    if place.device == arrays.HOST:
        return interpreter.Interpreter()
    return _Gpu(place)


def compiler_arguments(kernel: Any, constants: dict[str, Any], ptx: bool) -> dict[str, Any]:
    """The keyword arguments of a launch. `PTX` allows a kernel NVIDIA's own instructions."""
    arguments = {name: static.for_compiler(value) for name, value in constants.items()}
    arguments["enable_fp_fusion"] = False  # arithmetic.steps: Triton would fuse a * b + c.
    if "PTX" in kernel.arg_names:
        arguments["PTX"] = ptx
    return arguments


class _Gpu:
    interpreted = False

    def __init__(self, place: Place) -> None:
        self._place = place

    def __call__(self, kernel: Any, programs: int, *args: Any, **constants: Any) -> None:
        constants = compiler_arguments(kernel, constants, ptx=torch.version.hip is None)
        with _callers_stream(self._place):
            kernel[(programs,)](*map(_as_argument, args), **constants)


@contextlib.contextmanager
def _callers_stream(place: Place) -> Iterator[None]:
    """Triton launches on torch's current device and stream."""
    index = arrays.device_index(place)
    with torch.cuda.device(index):
        if place.framework == "torch":
            yield
            return
        handle = arrays.current_stream(place)
        external: Any = torch.cuda.ExternalStream
        with torch.cuda.stream(external(handle, index) if handle else torch.cuda.default_stream()):
            yield


class _Pointer:
    """All that Triton asks of a tensor. Unlike DLPack, it allows CuPy's negative strides."""

    def __init__(self, array: Any) -> None:
        self.dtype = getattr(torch, arrays.dtype(array))
        self._address = arrays.address(array)

    def data_ptr(self) -> int:
        return self._address


def _as_argument(value: Any) -> Any:
    if value is None or isinstance(value, int | torch.Tensor):
        return value
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map(_as_argument, value))
    return _Pointer(value)
