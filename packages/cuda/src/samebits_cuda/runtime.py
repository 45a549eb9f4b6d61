"""Devices, and launching kernels on the caller's device and stream, through CuPy."""

import ctypes
import functools
import importlib
import importlib.metadata
import threading
from collections.abc import Sequence
from typing import Any

from samebits import BackendUnavailableError, DeviceError, arrays
from samebits.backend import Buffers, Device, LateAddress, Place
from samebits.backend.collected import Run
from samebits_cuda import compiler, tuning
from samebits_cuda.kernel import Kernel, Launch
from samebits_cuda.tuning import Gpu

_INSTALL = "pip install ./packages/core './packages/cuda[cuda13]'  # or cuda12"


@functools.cache
def _cupy() -> Any:
    try:
        return importlib.import_module("cupy")
    except ImportError as error:
        missing = isinstance(error, ModuleNotFoundError) and error.name == "cupy"
        reason = "CuPy is not installed" if missing else "CuPy is installed but fails to import"
        raise BackendUnavailableError(reason, _INSTALL) from error


@functools.cache
def _cupy_build() -> str:
    """Asks by name: `packages_distributions` reads every package's file list, for seconds."""
    for name in ("cupy-cuda13x", "cupy-cuda12x"):
        if any(importlib.metadata.distributions(name=name)):
            return f"{name} {_cupy().__version__}"
    return f"cupy {_cupy().__version__}"


class Runtime:
    def __init__(self) -> None:
        self._gpus: dict[str, Gpu] = {}
        self._functions: dict[tuple[str, Kernel], int] = {}

    def devices(self) -> Sequence[Device]:
        runtime = _cupy().cuda.runtime
        try:
            count = runtime.getDeviceCount()
        except runtime.CUDARuntimeError as error:
            raise BackendUnavailableError(
                f"CuPy finds no NVIDIA GPU with a driver recent enough for {_cupy_build()} "
                f"({str(error).partition(':')[0]})"
            ) from error
        try:
            capabilities = compiler.capabilities()
        except (ImportError, RuntimeError) as error:
            raise BackendUnavailableError("NVRTC is not installed", _INSTALL) from error

        major, minor = divmod(runtime.driverGetVersion() // 10, 100)
        driver = f"CUDA driver {major}.{minor}, {_cupy_build()}, NVRTC {compiler.version()}"
        found = []
        for index in range(count):
            properties = runtime.getDeviceProperties(index)
            gpu = Gpu(
                10 * properties["major"] + properties["minor"],
                properties["multiProcessorCount"],
                properties["sharedMemPerBlockOptin"],
            )
            if gpu.capability >= tuning.FIRST_WITH_DP4A and gpu.capability in capabilities:
                self._gpus[f"cuda:{index}"] = gpu
                found.append(Device(f"cuda:{index}", properties["name"].decode(), driver))
        if not found:
            raise BackendUnavailableError(
                f"no GPU here has compute capability 6.1 or later and is known to NVRTC "
                f"{compiler.version()}; GPUs before 7.5 need the extra cuda12"
            )
        return found

    def gpu(self, place: Place) -> Gpu:
        return self._gpus[place.device]

    def bind(self, place: Place, launches: Sequence[Launch]) -> Run:
        """A function that launches them all."""
        runtime, index = _cupy().cuda.runtime, arrays.device_index(place)
        early = self.gpu(place).capability >= tuning.FIRST_WITH_DEPENDENT_LAUNCH
        with _cupy().cuda.Device(index):
            runtime.setDevice(index)  # This gives a new thread the device's context.
            window = runtime.deviceGetAttribute(int(_window_limit()), index) if early else 0
            ready = [
                _Ready(each, self._function(each.kernel, place), early, window)
                for each in launches
                if each.blocks
            ]
        one_at_a_time = threading.Lock()

        def launch(buffers: Buffers) -> None:
            stream, previous = arrays.current_stream(place), runtime.getDevice()
            runtime.setDevice(index)
            try:
                with one_at_a_time:
                    for each in ready:
                        each.launch(stream, buffers)
            finally:
                if previous != index:
                    runtime.setDevice(previous)

        return launch

    def _function(self, kernel: Kernel, place: Place) -> int:
        function = self._functions.get((place.device, kernel))
        if function is None:
            driver = _cupy().cuda.driver
            module = driver.moduleLoadData(compiler.cubin(kernel, self.gpu(place).capability))
            function = driver.moduleGetFunction(module, kernel.name)
            if kernel.shared_bytes:
                limit = driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                driver.funcSetAttribute(function, limit, kernel.shared_bytes)
            self._functions[place.device, kernel] = function
        return function


@functools.cache
def _driver() -> Any:
    return importlib.import_module("cuda.bindings.driver")


def _window_limit() -> Any:
    return _driver().CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_ACCESS_POLICY_WINDOW_SIZE


def _streaming(size: int) -> Any:
    """The kernels cannot give this hint: NVRTC 13.0 miscompiles a cp.async that has one."""
    driver = _driver()
    attribute = driver.CUlaunchAttribute()
    attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW
    window = attribute.value.accessPolicyWindow
    window.num_bytes, window.hitRatio = size, 1.0
    window.hitProp = window.missProp = driver.CUaccessProperty.CU_ACCESS_PROPERTY_STREAMING
    return attribute


class _Ready:
    """A launch as the driver takes it. CuPy has no call for a programmatic dependent launch."""

    def __init__(
        self, launch: Launch, function: int, may_start_early: bool, most_window_bytes: int
    ) -> None:
        driver = _driver()
        self._function, self._stream = driver.CUfunction(function), 0
        self._struct = (ctypes.c_int64 * len(launch.arguments))(*launch.arguments)
        self._pointer = ctypes.c_void_p(ctypes.addressof(self._struct))
        self._parameters = ctypes.addressof(self._pointer)
        self._late = [
            (index, each.buffer, each.offset)
            for index, each in enumerate(launch.arguments)
            if isinstance(each, LateAddress)
        ]
        config = self._config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = launch.blocks, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = launch.kernel.threads, 1, 1
        config.sharedMemBytes = launch.kernel.shared_bytes
        self._attributes, self._read_once = [], launch.read_once if most_window_bytes else None
        if self._read_once is not None:
            self._attributes.append(_streaming(min(self._read_once[1], most_window_bytes)))
        if launch.dependent and may_start_early:
            early = driver.CUlaunchAttribute()
            early.id = (
                driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            )
            early.value.programmaticStreamSerializationAllowed = 1
            self._attributes.append(early)
        config.attrs, config.numAttrs = self._attributes, len(self._attributes)

    def launch(self, stream: int, buffers: Buffers) -> None:
        for index, name, offset in self._late:
            self._struct[index] = arrays.address(buffers[name]) + offset
        if self._read_once is not None:
            start: Any = self._read_once[0]
            window = self._attributes[0].value.accessPolicyWindow
            if (address := arrays.address(buffers[start.buffer]) + start.offset) != window.base_ptr:
                window.base_ptr = address
                self._config.attrs = self._attributes
        if stream != self._stream:
            self._config.hStream = self._stream = stream
        (status,) = _driver().cuLaunchKernelEx(self._config, self._function, self._parameters, 0)
        if status:
            raise DeviceError(f"a CUDA launch failed with {status.name}")
