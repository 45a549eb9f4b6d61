"""The `vulkan` binding, imported on first use, with its failures as samebits' errors."""

import functools
import importlib
import itertools
from typing import Any

from samebits import BackendUnavailableError, DeviceLostError, OutOfMemoryError
from samebits_vulkan.runtime import DriverError

DRIVER_FIX = "sudo apt-get install libvulkan1 mesa-vulkan-drivers  # or your GPU's own driver"


@functools.cache
def binding() -> Any:
    try:
        return importlib.import_module("vulkan")
    except ImportError as error:
        fix = "pip install ./packages/core ./packages/vulkan"
        raise BackendUnavailableError("the package vulkan is not installed", fix) from error
    except OSError as error:
        raise BackendUnavailableError("no Vulkan loader is installed", DRIVER_FIX) from error


def call(name: str, *arguments: Any) -> None:
    """A function that returns a VkResult. Its arguments are cffi's, which is far quicker."""
    _check(name, getattr(binding().lib, name)(*arguments))


def call_once(results: list[int], name: str, *arguments: Any) -> None:
    """The same, unless `results` shows that it was called already.

    No Python code runs between the call and the note of it, so Ctrl-C cannot come between them.
    """
    if not results:
        results.extend(itertools.starmap(getattr(binding().lib, name), [arguments]))
    _check(name, results[0])


def _check(name: str, result: int) -> None:
    if result >= 0:
        return
    vk = binding()
    if result == vk.VK_ERROR_DEVICE_LOST:
        raise DeviceLostError(f"the Vulkan device was lost in {name}, and its arrays with it")
    if result in (vk.VK_ERROR_OUT_OF_DEVICE_MEMORY, vk.VK_ERROR_OUT_OF_HOST_MEMORY):
        side = "device" if result == vk.VK_ERROR_OUT_OF_DEVICE_MEMORY else "host"
        raise OutOfMemoryError(f"Vulkan ran out of {side} memory in {name}")
    reason = getattr(vk.exception_codes.get(result), "__name__", f"error {result}")
    raise DriverError(f"{name} failed with {reason}")


def pointer(structure: Any) -> Any:
    """It does not keep the structure alive."""
    return binding().ffi.addressof(structure)


def create(kind: str, parent: Any, info: Any) -> Any:
    """vkCreate<kind>, for a device or for something that belongs to one."""
    ffi = binding().ffi
    handle = ffi.new(f"Vk{kind}*")
    call(f"vkCreate{kind}", parent, pointer(info), ffi.NULL, handle)
    return handle[0]
