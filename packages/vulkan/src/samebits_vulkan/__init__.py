"""The Vulkan backend of samebits. Importing it loads no driver."""

from samebits_vulkan.array import VulkanArray
from samebits_vulkan.backend import VulkanBackend
from samebits_vulkan.kompute.backend import KomputeBackend

__all__ = ["KomputeBackend", "VulkanArray", "VulkanBackend"]
