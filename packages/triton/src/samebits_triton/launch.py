"""Devices, and launching a kernel on the caller's device and stream."""

import functools
import re
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
import triton

from samebits import BackendUnavailableError, arrays
from samebits.backend import Device, Place
from samebits_triton import interpreter, static

_FIRST_WITH_INT8_DOT = (8, 0)
_FIRST_WITH_OVERLAP = _TUNED_FOR = 90
_OLDEST, _FIRST_RIGHT_ON_BLACKWELL = (3, 6), (3, 7, 1)
_BLACKWELL = 10
# Triton shows a kernel's launcher to other threads before its code is on the device.
_loading = threading.Lock()
# Triton unloads a kernel that leaves its cache, while a plan still has the handle.
_loaded: set[Any] = set()


class Launch(Protocol):
    interpreted: bool

    def __call__(self, kernel: Any, programs: int, *args: Any, **constants: Any) -> None:
        """Runs a kernel on a flat grid, the one axis that has no limit of 65,535."""


def devices() -> list[Device]:
    if _version() < _OLDEST:
        raise BackendUnavailableError(
            f"Triton {triton.__version__} is too old", "pip install -U torch"
        )
    driver = f"torch {torch.__version__}, Triton {triton.__version__}"
    if triton.knobs.runtime.interpret or not (
        torch.cuda.is_available() or torch.xpu.is_available()
    ):
        return [Device(arrays.HOST, "Triton's interpreter", f"Triton {triton.__version__}", True)]
    if not torch.cuda.is_available():
        names = map(torch.xpu.get_device_name, range(torch.xpu.device_count()))
        return [
            Device(f"xpu:{i}", name, f"XPU, untested, {driver}") for i, name in enumerate(names)
        ]
    toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    gpus = [torch.cuda.get_device_properties(i) for i in range(torch.cuda.device_count())]
    found = {i: gpu for i, gpu in enumerate(gpus) if (gpu.major, gpu.minor) >= _FIRST_WITH_INT8_DOT}
    if not found:
        raise BackendUnavailableError(
            f"the Triton kernels need compute capability 8.0, and {gpus[0].name} has less",
            "export TRITON_INTERPRET=1",
        )
    # If every GPU is refused, another backend can be chosen. Otherwise a launch raises.
    _refuse_fusing(min(found.values(), key=lambda gpu: gpu.major))
    return [Device(f"cuda:{i}", gpu.name, f"{toolkit}, {driver}") for i, gpu in found.items()]


def _version() -> tuple[int, ...]:
    return tuple(map(int, re.findall("[0-9]+", triton.__version__)[:3]))


def fuses_despite_the_option(major: int) -> bool:
    """Whether this Triton's ptxas contracts `mul.rn.f32x2` and `add.rn.f32x2` for such a GPU."""
    return major >= _BLACKWELL and _version() < _FIRST_RIGHT_ON_BLACKWELL


def _refuse_fusing(gpu: Any) -> None:
    if not torch.version.hip and fuses_despite_the_option(gpu.major):
        raise BackendUnavailableError(
            f"Triton {triton.__version__} fuses products with sums on {gpu.name}, which changes "
            "the bits; use the CUDA backend, or a torch whose Triton is 3.7.1 or later",
            "pip install -U torch",
        )


def launcher(place: Place) -> Launch:
    return interpreter.Interpreter() if place.device == arrays.HOST else _gpu(place)


@functools.cache
def _gpu(place: Place) -> "Gpu":
    if place.device.startswith("cuda"):
        _refuse_fusing(torch.cuda.get_device_properties(place.device))
    return Gpu(place)


def compiler_arguments(kernel: Any, constants: dict[str, Any], target: Any) -> dict[str, Any]:
    """The keyword arguments of a launch, with those that a kernel takes from the target.

    `PTX` allows a kernel NVIDIA's own instructions: it is the compute capability, such as 90, and 0
    elsewhere. `OVERLAP` is that of `kernels.overlap`.
    """
    capability = target.arch if target.backend == "cuda" else 0
    arguments = {name: static.for_compiler(value) for name, value in constants.items()}
    arguments["enable_fp_fusion"] = False  # arithmetic.steps: Triton would fuse a * b + c.
    if capability != _TUNED_FOR:
        arguments.pop("maxnreg", None)  # Elsewhere it would only make a kernel spill.
    if "PTX" in kernel.arg_names:
        arguments["PTX"] = capability
    if "OVERLAP" in kernel.arg_names:
        arguments["OVERLAP"] = capability >= _FIRST_WITH_OVERLAP
        if arguments["OVERLAP"]:
            arguments["launch_pdl"] = True
    return arguments


class Pointer:
    """All that Triton asks of a tensor. Unlike DLPack, it allows CuPy's negative strides."""

    def __init__(self, address: int, dtype: torch.dtype) -> None:
        self._address, self.dtype = address, dtype

    def data_ptr(self) -> int:
        return self._address


def map_arguments(function: Callable[[Any], Any], value: Any) -> Any:
    """Replaces each buffer among a kernel's arguments."""
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map_arguments(function, item) for item in value)
    return value if value is None or isinstance(value, int | float) else function(value)


class Loaded(NamedTuple):
    """Launched by `start(stream, *before, *arguments, *after)`, with addresses for the buffers."""

    start: Callable[..., None]
    before: tuple[Any, ...]
    after: tuple[Any, ...]


class Gpu:
    interpreted = False

    def __init__(self, place: Place) -> None:
        self.place, self.index = place, arrays.device_index(place)
        self._selected = functools.partial(torch.get_device_module(place.device).device, self.index)
        with self._selected():
            self._target = triton.runtime.driver.active.get_current_target()

    def __call__(self, kernel: Any, programs: int, *args: Any, **constants: Any) -> None:
        constants = compiler_arguments(kernel, constants, self._target)
        with self._selected():
            kernel[(programs,)](*map_arguments(_as_tensor, args), **constants)

    def load(self, kernel: Any, programs: int, *args: Any, **constants: Any) -> Loaded:
        """Compiles a launch, for any buffers that are as aligned as these."""
        constants = compiler_arguments(kernel, constants, self._target)
        with _loading, self._selected():
            tensors = map_arguments(_as_tensor, args)
            compiled = kernel.run(*tensors, grid=(programs,), warmup=True, **constants)
            start = functools.partial(compiled.run, programs, 1, 1)  # Loads it onto the device.
            _loaded.add(compiled)
        no_hooks, compiled_in = (None,) * 3, (None,) * (len(kernel.arg_names) - len(args))
        return Loaded(start, (compiled.function, compiled.packed_metadata, *no_hooks), compiled_in)


def _as_tensor(buffer: Any) -> Any:
    if hasattr(buffer, "data_ptr"):
        return buffer
    return Pointer(int(arrays.address(buffer)), getattr(torch, arrays.dtype(buffer)))
