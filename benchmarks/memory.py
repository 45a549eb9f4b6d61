"""Whether memory stays flat over many Vulkan calls, each of which uploads, allocates and drops."""

import argparse
import json
import os
from pathlib import Path

import numpy as np

import samebits as sb
from results import today
from samebits.backend import registry
from samebits_vulkan.native import api, devices

_REPORTS = 5
_MIB = 1 << 20


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def _driver_bytes(runtime: devices.NativeRuntime) -> int | None:
    """What the driver says that this process has on the device, if it says."""
    vk, handle = api.binding(), runtime.adapter.handle
    offered = vk.vkEnumerateDeviceExtensionProperties(handle, None)
    if "VK_EXT_memory_budget" not in {each.extensionName for each in offered}:
        return None
    budget = vk.VkPhysicalDeviceMemoryBudgetPropertiesEXT()
    found = vk.VkPhysicalDeviceMemoryProperties2(pNext=budget)
    vk.vkGetPhysicalDeviceMemoryProperties2(handle, found)
    heaps = found.memoryProperties.memoryHeaps[0 : found.memoryProperties.memoryHeapCount]
    local = vk.VK_MEMORY_HEAP_DEVICE_LOCAL_BIT
    return sum(budget.heapUsage[i] for i, heap in enumerate(heaps) if heap.flags & local)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=10_000)
    parser.add_argument("--output", type=Path, help="write the rows as JSON")
    options = parser.parse_args()
    floats = np.random.default_rng(0).standard_normal((256, 1024)).astype(np.float32)
    w = sb.prepare(sb.quantize(floats, "nf4"), backend="vulkan")
    runtime = devices.open_device(w.device)

    def call(number: int) -> None:
        """The batch size changes with each call, through all three matmul shaders."""
        y = sb.matmul(sb.to_device(floats[: 1 + number % 80], backend="vulkan"), w)
        if number % 7 == 0:
            sb.to_host(sb.dequantize(sb.quantize(y, "nf4")))

    for number in range(7 * 80):  # Every shape once, which builds the pipelines.
        call(number)
    rows = []
    for number in range(options.calls + 1):
        if number % max(options.calls // _REPORTS, 1) == 0:
            sizes = {
                "host_mib": _resident_bytes(),
                "reserved_mib": runtime.heap.reserved_bytes,
                "driver_mib": _driver_bytes(runtime),
            }
            rows.append({"calls": number} | {n: s and round(s / _MIB, 2) for n, s in sizes.items()})
            print(rows[-1], flush=True)
        call(number)
    if options.output:
        device = registry.devices(registry.get_backend("vulkan"))[0]
        result = {"date": today(), "device": device.name, "driver": device.driver, "rows": rows}
        options.output.write_text(json.dumps(result, indent=1) + "\n")


if __name__ == "__main__":
    main()
