"""The machine's physical devices, and what each can do. Listing them opens none."""

import dataclasses
import os
from typing import Any, NamedTuple

from samebits import BackendUnavailableError, Error, spec
from samebits.backend import Device
from samebits.caching import unique
from samebits_vulkan import tuning
from samebits_vulkan.capabilities import MOST_INTEGRATED_WORK, MOST_WORK, Capabilities, MatrixShape
from samebits_vulkan.native import api
from samebits_vulkan.specialization import BINDINGS

DEVICE_VARIABLE = "SAMEBITS_VULKAN_DEVICE"
MATRIX_EXTENSION = "VK_KHR_cooperative_matrix"
# By VkPhysicalDeviceType: discrete, integrated, virtual, other, CPU.
_PREFERENCE = (2, 1, 3, 0, 4)


class Adapter(NamedTuple):
    handle: Any
    number: int
    """In the loader's order."""
    device: Device
    kind: int
    capabilities: Capabilities
    float_modes: tuple[str, ...]
    """Those of `spirv.FLOAT_MODES` that it takes."""
    queue_family: int
    extensions: tuple[str, ...]
    """Those that must be enabled if it has them."""
    heap_bytes: int
    """The size of the largest heap on the device."""
    buffer_bytes: int
    """The most that one buffer may have."""
    tick_seconds: float
    lacks: str | None
    """What the shaders need and it does not have."""


def _version(major: int, minor: int) -> int:
    return major << 22 | minor << 12


@unique
def instance() -> Any:
    vk = api.binding()
    offered = {each.extensionName for each in vk.vkEnumerateInstanceExtensionProperties(None)}
    # Without this, the loader hides drivers such as MoltenVK.
    portability = sorted(offered & {"VK_KHR_portability_enumeration"})
    application = vk.VkApplicationInfo(pEngineName="samebits", apiVersion=_version(1, 3))
    info = vk.VkInstanceCreateInfo(
        flags=vk.VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR if portability else 0,
        pApplicationInfo=application,
        ppEnabledExtensionNames=portability,
    )
    handle = vk.ffi.new("VkInstance*")
    try:
        api.call("vkCreateInstance", api.pointer(info), vk.ffi.NULL, handle)
    except Error as error:
        raise BackendUnavailableError(f"no Vulkan driver works ({error})", api.DRIVER_FIX) from None
    return handle[0]


@unique
def listed() -> tuple[Adapter, ...]:
    vk = api.binding()
    try:
        handles = list(vk.vkEnumeratePhysicalDevices(instance()))
    except vk.VkError:
        handles = []
    if not handles:
        raise BackendUnavailableError("no Vulkan driver finds a device", api.DRIVER_FIX)
    return tuple(_describe(handle, number) for number, handle in enumerate(handles))


@unique
def preferred() -> tuple[Adapter, ...]:
    """Those that can run the shaders, the default first. Their ids count in this order."""
    usable = sorted((a for a in listed() if not a.lacks), key=lambda a: _PREFERENCE.index(a.kind))
    if not usable:
        reasons = "; ".join(f"{adapter.device.name} lacks {adapter.lacks}" for adapter in listed())
        raise BackendUnavailableError(reasons)
    if wanted := os.environ.get(DEVICE_VARIABLE, "").strip():
        usable.sort(key=lambda adapter: wanted.lower() not in adapter.device.name.lower())
        if wanted.lower() not in usable[0].device.name.lower():
            names = ", ".join(adapter.device.name for adapter in usable)
            raise BackendUnavailableError(
                f"{DEVICE_VARIABLE} is {wanted!r}; expected part of one of {names}"
            )
    return tuple(
        adapter._replace(device=dataclasses.replace(adapter.device, id=f"vulkan:{index}"))
        for index, adapter in enumerate(usable)
    )


def _query(handle: Any, what: str, name: str) -> Any:
    """One structure of the device's Properties or Features."""
    vk = api.binding()
    found = getattr(vk, f"VkPhysicalDevice{name}")()
    getattr(vk, f"vkGetPhysicalDevice{what}2")(
        handle, getattr(vk, f"VkPhysicalDevice{what}2")(pNext=found)
    )
    return found


def _describe(handle: Any, number: int) -> Adapter:
    vk = api.binding()
    properties = vk.vkGetPhysicalDeviceProperties(handle)
    limits, version = properties.limits, properties.apiVersion
    extensions = {
        each.extensionName for each in vk.vkEnumerateDeviceExtensionProperties(handle, None)
    }
    families = vk.vkGetPhysicalDeviceQueueFamilyProperties(handle)
    computing = [
        i for i, family in enumerate(families) if family.queueFlags & vk.VK_QUEUE_COMPUTE_BIT
    ]
    # On NVIDIA's graphics queue, all workgroups of a multiprocessor seem to share 48 KiB.
    computing.sort(key=lambda i: families[i].queueFlags & vk.VK_QUEUE_GRAPHICS_BIT)
    threads = min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0])
    needs = {
        "Vulkan 1.1": version >= _version(1, 1),
        "a compute queue": bool(computing),
        f"workgroups of {tuning.THREADS} threads": threads >= tuning.THREADS,
        f"{BINDINGS} storage buffers": limits.maxPerStageDescriptorStorageBuffers >= BINDINGS,
    }
    is_cpu = properties.deviceType == vk.VK_PHYSICAL_DEVICE_TYPE_CPU
    is_discrete = properties.deviceType == vk.VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU
    capabilities = Capabilities(
        limits.maxStorageBufferRange,
        limits.maxComputeSharedMemorySize,
        is_cpu,
        work=MOST_WORK if is_discrete or is_cpu else MOST_INTEGRATED_WORK,
    )
    driver, modes = f"Vulkan {version >> 22}.{version >> 12 & 0x3FF}", []
    if version >= _version(1, 2):
        more = _query(handle, "Properties", "Vulkan12Properties")
        driver += (
            f", {vk.ffi.string(more.driverName).decode()} {vk.ffi.string(more.driverInfo).decode()}"
        )
        modes += ["RoundingModeRTE"] * more.shaderRoundingModeRTEFloat32
        modes += ["SignedZeroInfNanPreserve"] * more.shaderSignedZeroInfNanPreserveFloat32
    buffer_bytes = 2**63
    if version >= _version(1, 3):
        buffer_bytes = _query(handle, "Properties", "Vulkan13Properties").maxBufferSize
        capabilities = capabilities._replace(
            dot_product=bool(
                _query(handle, "Features", "Vulkan13Features").shaderIntegerDotProduct
                and _query(handle, "Features", "Vulkan12Features").shaderInt8
            ),
            matrices=_matrices(handle, threads) if MATRIX_EXTENSION in extensions else None,
        )
    memory = vk.vkGetPhysicalDeviceMemoryProperties(handle)
    heaps = memory.memoryHeaps[0 : memory.memoryHeapCount]
    return Adapter(
        handle,
        number,
        Device("", properties.deviceName, driver, emulated=is_cpu),
        properties.deviceType,
        capabilities,
        tuple(modes),
        computing[0] if computing else 0,
        tuple(extensions & {"VK_KHR_portability_subset"}),
        max(heap.size for heap in heaps if heap.flags & vk.VK_MEMORY_HEAP_DEVICE_LOCAL_BIT),
        buffer_bytes,
        limits.timestampPeriod * 1e-9,
        " and ".join(need for need, met in needs.items() if not met) or None,
    )


def _matrices(handle: Any, most_threads: int) -> MatrixShape | None:
    """The largest int8 product that the shader can use, if the device has all else it needs."""
    vk = api.binding()
    old, new = (_query(handle, "Features", f"Vulkan1{minor}Features") for minor in (2, 3))
    sizes = _query(handle, "Properties", "Vulkan13Properties")
    subgroup_size = _query(handle, "Properties", "Vulkan11Properties").subgroupSize
    most_subgroups = min(sizes.maxComputeWorkgroupSubgroups, most_threads // subgroup_size)
    needs = (
        _query(handle, "Features", "CooperativeMatrixFeaturesKHR").cooperativeMatrix,
        *(old.shaderInt8, old.vulkanMemoryModel, old.vulkanMemoryModelDeviceScope),
        *(new.maintenance4, new.subgroupSizeControl, new.computeFullSubgroups),
        sizes.requiredSubgroupSizeStages & vk.VK_SHADER_STAGE_COMPUTE_BIT,
        most_subgroups >= spec.load().matmul.slices,
    )
    if not all(needs):
        return None
    # The binding's own wrapper of this call leaves sType unset.
    name = "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"
    query = vk.ffi.cast(f"PFN_{name}", vk.lib.vkGetInstanceProcAddr(instance(), name.encode()))
    count, blank = (
        vk.ffi.new("uint32_t*"),
        {"sType": vk.VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR},
    )
    query(handle, count, vk.ffi.NULL)
    offered = vk.ffi.new("VkCooperativeMatrixPropertiesKHR[]", [blank] * count[0])
    query(handle, count, offered)
    plain = [
        p for p in offered if p.scope == vk.VK_SCOPE_SUBGROUP_KHR and not p.saturatingAccumulation
    ]
    float_sums = {(p.MSize, p.NSize) for p in plain if p.CType == vk.VK_COMPONENT_TYPE_FLOAT32_KHR}
    shapes = [
        MatrixShape(p.MSize, p.NSize, p.KSize, subgroup_size, most_subgroups)
        for p in plain
        if p.AType == p.BType == vk.VK_COMPONENT_TYPE_SINT8_KHR
        and p.CType == p.ResultType == vk.VK_COMPONENT_TYPE_SINT32_KHR
        and (p.MSize, p.NSize) in float_sums
        and {p.MSize, p.NSize} <= {8, 16}
        and p.KSize in (8, 16, 32)
    ]
    return max(shapes, default=None)
