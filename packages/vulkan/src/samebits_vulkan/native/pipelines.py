"""One pipeline per kernel, made on first use. All share one layout."""

import functools
import weakref
from typing import Any

from samebits_vulkan import spirv
from samebits_vulkan.kernel import PUSH_WORDS, Kernel
from samebits_vulkan.native import api
from samebits_vulkan.native.adapters import Adapter
from samebits_vulkan.shaders import COOPERATIVE, Shader
from samebits_vulkan.specialization import BINDINGS

# A flag of a shader stage, which the binding does not name.
_REQUIRE_FULL_SUBGROUPS = 2
MOST_PIPELINES, MOST_CPU_PIPELINES = 4096, 256
"""How many of the most recently used are kept. On a CPU, each takes megabytes."""


class Pipelines:
    def __init__(self, adapter: Adapter, device: Any) -> None:
        vk = api.binding()
        self._adapter, self._device = adapter, device
        self._modules: dict[str, Any] = {}
        most = MOST_CPU_PIPELINES if adapter.capabilities.is_cpu else MOST_PIPELINES
        self.of = functools.lru_cache(most)(self._create)
        stage, kind = vk.VK_SHADER_STAGE_COMPUTE_BIT, vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER
        bindings = [
            vk.VkDescriptorSetLayoutBinding(slot, kind, 1, stage) for slot in range(BINDINGS)
        ]
        info = vk.VkDescriptorSetLayoutCreateInfo(pBindings=bindings)
        self.set_layout = api.create("DescriptorSetLayout", device, info)
        pushed = [vk.VkPushConstantRange(stage, 0, 4 * PUSH_WORDS)]
        info = vk.VkPipelineLayoutCreateInfo(
            pSetLayouts=[self.set_layout], pPushConstantRanges=pushed
        )
        self.layout = api.create("PipelineLayout", device, info)

    def _module(self, shader: Shader) -> Any:
        if shader.name not in self._modules:
            code = spirv.with_float_modes(shader.binary(), self._adapter.float_modes)
            info = api.binding().VkShaderModuleCreateInfo(codeSize=len(code), pCode=code)
            self._modules[shader.name] = api.create("ShaderModule", self._device, info)
        return self._modules[shader.name]

    def _create(self, kernel: Kernel) -> Any:
        """A pointer to the handle, which is destroyed when nothing holds that pointer."""
        vk, count = api.binding(), len(kernel.constants)
        entries = [vk.VkSpecializationMapEntry(index, 4 * index, 4) for index in range(count)]
        words = vk.ffi.new("uint32_t[]", kernel.constants)
        constants = vk.VkSpecializationInfo(pMapEntries=entries, dataSize=4 * count, pData=words)
        matrices, subgroups = self._adapter.capabilities.matrices, {}
        if matrices is not None and kernel.shader.name in COOPERATIVE:
            # Some devices choose among sizes, and the workgroup was sized for this one.
            size = vk.VkPipelineShaderStageRequiredSubgroupSizeCreateInfo(
                requiredSubgroupSize=matrices.subgroup_size
            )
            subgroups = {
                "pNext": size,
                "flags": _REQUIRE_FULL_SUBGROUPS,
            }
        stage = vk.VkPipelineShaderStageCreateInfo(
            stage=vk.VK_SHADER_STAGE_COMPUTE_BIT,
            module=self._module(kernel.shader),
            pName="main",
            pSpecializationInfo=constants,
            **subgroups,
        )
        info = vk.VkComputePipelineCreateInfo(stage=stage, layout=self.layout)
        null, pipeline = vk.ffi.NULL, vk.ffi.new("VkPipeline*")
        api.call(
            "vkCreateComputePipelines", self._device, null, 1, api.pointer(info), null, pipeline
        )
        destroy = vk.lib.vkDestroyPipeline
        weakref.finalize(pipeline, destroy, self._device, pipeline[0], null).atexit = False
        return pipeline
