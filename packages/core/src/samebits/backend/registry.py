"""Finds backends, and chooses one where the caller names none."""

import contextlib
import functools
import importlib.metadata
import importlib.util
import pkgutil
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from samebits import arrays
from samebits.arrays import HOST, Place
from samebits.backend import API_VERSION, Backend, Device
from samebits.caching import unique
from samebits.errors import ArgumentError, BackendUnavailableError, DeviceError

ENTRY_POINT_GROUP = "samebits.backends"
REFERENCE = "reference"

# Known by module name too, so that a source tree works uninstalled. In order of preference.
_OWN = {
    REFERENCE: "samebits.reference:ReferenceBackend",
    "cpu": "samebits_cpu:CpuBackend",
    "triton": "samebits_triton:TritonBackend",
    "cuda": "samebits_cuda:CudaBackend",
    "vulkan": "samebits_vulkan:VulkanBackend",
}
_INSTALL_AS = {"cuda": "'./packages/cuda[cuda13]'"}

_probed: "weakref.WeakKeyDictionary[Backend, Sequence[Device]]" = weakref.WeakKeyDictionary()
_cuda_works: dict[Place, bool] = {}


@dataclass(frozen=True)
class BackendStatus:
    name: str
    devices: tuple[Device, ...] = ()
    reason: str | None = None
    """Why the backend is unavailable."""
    fix: str | None = None
    """The command that makes it available, if one does."""

    @property
    def available(self) -> bool:
        return bool(self.devices)


def backends() -> dict[str, BackendStatus]:
    """Each known backend's devices, or why it is unavailable."""
    statuses = {}
    for name in _factories():
        try:
            statuses[name] = BackendStatus(name, tuple(devices(get_backend(name))))
        except BackendUnavailableError as error:
            statuses[name] = BackendStatus(name, reason=error.reason, fix=error.fix)
    return statuses


def batch(backend: str | Backend) -> contextlib.AbstractContextManager[None]:
    """Within `with batch(...)`, this thread's operations go to the device in one submission.

    No result changes, and reading one works at any time. Backends that submit nothing ignore it.
    """
    found = get_backend(backend)
    devices(found)
    return found.batch()


def get_backend(backend: str | Backend) -> Backend:
    """The backend of that name, loaded but not probed."""
    if isinstance(backend, Backend):
        return backend
    if not isinstance(backend, str) or backend not in _factories():
        raise ArgumentError(f"backend is {backend!r}; expected one of {', '.join(_factories())}")
    return _load(backend)


def devices(backend: Backend) -> Sequence[Device]:
    """The backend's devices. Raises `BackendUnavailableError` if it has none."""
    found = _probed.get(backend)
    if found is None:
        version = getattr(backend, "api_version", None)
        if version not in range(1, API_VERSION + 1):
            raise BackendUnavailableError(
                f"backend {backend.name} is written for interface version {version}, and this "
                f"samebits knows versions 1 to {API_VERSION}"
            )
        try:
            found = tuple(backend.probe())
        except BackendUnavailableError:
            raise
        except Exception as error:
            reason = f"backend {backend.name} failed to probe its devices: {error!r}"
            raise BackendUnavailableError(reason) from error
        if not found:
            raise BackendUnavailableError(f"backend {backend.name} found no device")
        _probed[backend] = found
    return found


def backend_for(device: str, framework: str | None = None) -> Backend:
    """The preferred backend for data on `device`. Host data opens no device.

    A torch tensor on a GPU goes to the CUDA backend, which is the fastest, if that works there.
    """
    if device == HOST:
        return host_backend()
    if framework == "torch" and device.startswith("cuda"):
        place = Place(framework, device)
        # A device cannot be tried while a graph is captured, so that is left to a later call.
        if place not in _cuda_works and not arrays.is_capturing(place):
            _cuda_works[place] = _try_cuda(place)
        if _cuda_works.get(place):
            return get_backend("cuda")
    return own_backend_for(device, framework)


@functools.cache
def host_backend() -> Backend:
    """The CPU backend if it is installed and works, or else the reference."""
    try:
        devices(backend := get_backend("cpu"))
    except BackendUnavailableError as error:
        if error.fix is None:  # A package that is not installed needs no warning.
            warnings.warn(f"the reference is used, which is slower: {error}", stacklevel=2)
        return get_backend(REFERENCE)
    return backend


def _try_cuda(place: Place) -> bool:
    try:
        backend: Any = get_backend("cuda")
        if place.device not in (found.id for found in devices(backend)):
            return False
    except BackendUnavailableError:
        return False
    try:
        backend._check(place)
    except Exception as error:  # CuPy and the driver have errors of their own.
        warnings.warn(f"the CUDA backend does not work on {place.device}: {error}", stacklevel=2)
        return False
    return True


@functools.cache
def own_backend_for(device: str, framework: str | None = None) -> Backend:
    """The backend built on the data's own library or, failing that, any that takes such arrays."""
    if device == HOST:
        return get_backend(REFERENCE)
    for own_library in (framework, None):
        for backend, found in _available(own_library):
            if found.id == device and framework in (None, *backend.frameworks):
                return backend
    # A backend that is installed and has refused the device knows best what to do.
    reasons = [
        f"; {name}: {BackendUnavailableError(status.reason, status.fix)}"
        for name, status in backends().items()
        if status.reason and framework and _takes(name, framework)
    ]
    raise DeviceError(
        f"no available backend runs on {device}{''.join(reasons)}; `samebits doctor` lists them"
    )


def _takes(name: str, framework: str) -> bool:
    with contextlib.suppress(BackendUnavailableError):
        return framework in get_backend(name).frameworks
    return False


def best_backend() -> Backend:
    """The preferred backend that has a real accelerator, or else that of the host."""
    for backend, found in _available():
        if found.is_accelerator:
            return backend
    return host_backend()


def fastest(device: Any = None) -> Backend:
    """The fastest backend for a device, where the caller has no arrays that tie it to a library."""
    # An index, or a CuPy device, rules out no backend.
    wanted = (
        "" if device is None or isinstance(device, int) or hasattr(device, "id") else str(device)
    )
    for name in ("cuda", "triton", "vulkan") if wanted != HOST else ():
        with contextlib.suppress(BackendUnavailableError):
            if name == "triton" and not _torch_may_have_gpu():
                continue
            found = devices(backend := get_backend(name))
            if any(each.is_accelerator and each.id.startswith(wanted) for each in found):
                return backend
    return backend_for(wanted or HOST)


def _torch_may_have_gpu() -> bool:
    """Goes by the version of torch, since importing it takes seconds."""
    return not any(
        "+cpu" in each.version for each in importlib.metadata.distributions(name="torch")
    )


def _available(own_library: str | None = None) -> Iterator[tuple[Backend, Device]]:
    for name in _factories():
        try:
            backend = get_backend(name)
            if own_library in (None, backend.frameworks[0]):
                yield from ((backend, device) for device in devices(backend))
        except BackendUnavailableError:
            continue


@functools.cache
def _factories() -> dict[str, Callable[[], type[Backend]]]:
    factories: dict[str, Callable[[], type[Backend]]] = {
        name: functools.partial(_import_own, name) for name in _OWN
    }
    for entry in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP):
        factories.setdefault(entry.name, entry.load)
    return factories


def _import_own(name: str) -> type[Backend]:
    if importlib.util.find_spec(_OWN[name].partition(":")[0]) is None:
        raise BackendUnavailableError(
            f"the package samebits-{name} is not installed",
            f"pip install ./packages/core {_INSTALL_AS.get(name, f'./packages/{name}')}",
        )
    return pkgutil.resolve_name(_OWN[name])


@unique
def _load(name: str) -> Backend:
    return instantiate(name, _factories()[name])


def instantiate(name: str, import_class: Callable[[], type[Backend]]) -> Backend:
    """Makes a backend. Any failure, of its import too, is a `BackendUnavailableError`."""
    try:
        backend = import_class()()
    except BackendUnavailableError:
        raise
    except Exception as error:
        raise BackendUnavailableError(f"backend {name} failed to load: {error!r}") from error
    if not isinstance(backend, Backend):
        raise BackendUnavailableError(f"backend {name} is not a samebits.backend.Backend")
    return backend
