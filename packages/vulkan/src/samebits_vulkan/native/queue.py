"""Records commands, with barriers between them, and submits them without waiting.

Ctrl-C may end any method between two statements. Each is written so that the next call then picks
up where it stopped, since the commands that are recorded belong to calls that have returned.
"""

import collections
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from samebits.formats.layout import ceil_div
from samebits_vulkan.capabilities import BINDING_ALIGNMENT
from samebits_vulkan.heap import Block
from samebits_vulkan.kernel import PUSH_WORDS, Launch
from samebits_vulkan.native import api
from samebits_vulkan.native.adapters import Adapter
from samebits_vulkan.native.pipelines import Pipelines
from samebits_vulkan.specialization import BINDINGS

# Together they bound the memory that queued work takes, however many calls are made.
_MOST_IN_FLIGHT = 8
MOST_DISPATCHES = 1024
_FOREVER = 2**64 - 1
_POLL_SECONDS = 0.02


class _Access(NamedTuple):
    """The bytes of a block that a binding covers."""

    block: Block
    start: int
    stop: int
    writes: bool

    def conflicts_with(self, other: "_Access") -> bool:
        overlaps = self.block is other.block and self.start < other.stop and other.start < self.stop
        return overlaps and (self.writes or other.writes)


def _accesses(launch: Launch) -> list[_Access]:
    inputs = len(launch.kernel.shader.inputs)
    return [
        _Access(
            memory.block,
            memory.offset + start // BINDING_ALIGNMENT * BINDING_ALIGNMENT,
            memory.offset + stop,
            slot >= inputs,
        )
        for slot, (memory, start, stop) in enumerate(launch.bound())
    ]


class _Submission:
    """A command buffer with its fence and descriptor sets, all used again once it is done."""

    def __init__(self, device: Any, family: int, set_layout: Any, level: int) -> None:
        vk = api.binding()
        self._device, self._set_layout = device, set_layout
        self.pool = api.create(
            "CommandPool", device, vk.VkCommandPoolCreateInfo(queueFamilyIndex=family)
        )
        self.commands = vk.ffi.new("VkCommandBuffer[1]")
        info = vk.VkCommandBufferAllocateInfo(
            commandPool=self.pool, level=level, commandBufferCount=1
        )
        api.call("vkAllocateCommandBuffers", device, api.pointer(info), self.commands)
        self.info = vk.VkSubmitInfo(commandBufferCount=1, pCommandBuffers=self.commands)
        self.fence = vk.ffi.new("VkFence[1]", [api.create("Fence", device, vk.VkFenceCreateInfo())])
        sizes = [
            vk.VkDescriptorPoolSize(
                vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, BINDINGS * MOST_DISPATCHES
            )
        ]
        info = vk.VkDescriptorPoolCreateInfo(maxSets=MOST_DISPATCHES, pPoolSizes=sizes)
        self._descriptors = api.create("DescriptorPool", device, info)
        self._sets: list[Any] = []
        self.pipelines: list[Any] = []
        """The pipelines that its commands bind, held so that none is destroyed while in use."""
        self.dispatches = self.work = 0
        self.ended: list[int] = []
        self.submitted: list[int] = []

    def begin(self, info: Any) -> None:
        api.call("vkResetFences", self._device, 1, self.fence)
        api.call("vkResetCommandPool", self._device, self.pool, 0)
        self.pipelines.clear()
        self.dispatches, self.work, self.ended, self.submitted = 0, 0, [], []
        api.call("vkBeginCommandBuffer", self.commands[0], api.pointer(info))

    def next_set(self) -> Any:
        if self.dispatches == len(self._sets):
            vk = api.binding()
            info = vk.VkDescriptorSetAllocateInfo(
                descriptorPool=self._descriptors, pSetLayouts=[self._set_layout]
            )
            new = vk.ffi.new("VkDescriptorSet[1]")
            api.call("vkAllocateDescriptorSets", self._device, api.pointer(info), new)
            self._sets.append(new)
        self.dispatches += 1
        return self._sets[self.dispatches - 1]

    def has_room(self, work: int, most_work: int) -> bool:
        return self.dispatches < MOST_DISPATCHES and self.work + work <= most_work


class Queue:
    """Not safe for threads: its runtime holds a lock."""

    def __init__(self, adapter: Adapter, device: Any) -> None:
        self._vk = vk = api.binding()
        self._device, self._family = device, adapter.queue_family
        self._queue = vk.vkGetDeviceQueue(device, self._family, 0)
        self.pipelines = Pipelines(adapter, device)
        self.most_work = adapter.capabilities.work
        self._poll_seconds = 0.0 if adapter.capabilities.is_cpu else _POLL_SECONDS
        self.submissions = 0
        """How many were made so far."""
        self._recording: _Submission | None = None
        self._in_flight: collections.deque[_Submission] = collections.deque()
        self._idle: list[_Submission] = []
        self.reusable: list[_Submission] = []
        """What `record_secondary` gave, once nobody will replay it."""

        # Filled anew for each command, since building a structure takes tens of microseconds.
        self._begin = vk.VkCommandBufferBeginInfo(
            flags=vk.VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT
        )
        self._barrier = vk.VkMemoryBarrier()
        self._buffers = vk.ffi.new("VkDescriptorBufferInfo[]", BINDINGS)
        self._write = vk.VkWriteDescriptorSet(descriptorType=vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER)
        self._write.pBufferInfo = self._buffers
        # Each as its stage, and the accesses that write and that read in it.
        self._shader = (
            vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT,
            vk.VK_ACCESS_SHADER_WRITE_BIT,
            vk.VK_ACCESS_SHADER_READ_BIT,
        )
        self._transfer = (
            vk.VK_PIPELINE_STAGE_TRANSFER_BIT,
            vk.VK_ACCESS_TRANSFER_WRITE_BIT,
            vk.VK_ACCESS_TRANSFER_READ_BIT,
        )
        self._host = (vk.VK_PIPELINE_STAGE_HOST_BIT, 0, vk.VK_ACCESS_HOST_READ_BIT)
        self._last = self._transfer

    @property
    def pending(self) -> bool:
        return self._recording is not None

    @property
    def broken(self) -> bool:
        """Whether commands were recorded and cannot be submitted."""
        stuck = self._recording
        return stuck is not None and min([0, *stuck.ended, *stuck.submitted]) < 0

    def recording(self) -> _Submission:
        if self._recording is not None and self._recording.ended:
            self.submit()
        if self._recording is None:
            while self._in_flight and (
                len(self._in_flight) >= _MOST_IN_FLIGHT or self._status() == self._vk.VK_SUCCESS
            ):
                self._retire()
            if not self._idle:
                self._idle.append(self._new(self._vk.VK_COMMAND_BUFFER_LEVEL_PRIMARY))
            self._idle[-1].begin(self._begin)
            self._recording = self._idle.pop()
        return self._recording

    def _new(self, level: int) -> _Submission:
        return _Submission(self._device, self._family, self.pipelines.set_layout, level)

    def _order_before(self, kind: tuple[int, int, int]) -> Any:
        """Lets the next command, of that kind, see all earlier ones. Gives the command buffer.

        Each barrier waits only for the kind before it. They form a chain, which covers the rest.
        """
        commands = self.recording().commands[0]
        self._order(commands, self._last, kind)
        self._last = self._last if kind is self._host else kind
        return commands

    def _order(self, commands: Any, first: tuple[int, ...], then: tuple[int, ...]) -> None:
        null = self._vk.ffi.NULL
        self._barrier.srcAccessMask, self._barrier.dstAccessMask = first[1], then[1] | then[2]
        barriers = (1, api.pointer(self._barrier), 0, null, 0, null)
        self._vk.lib.vkCmdPipelineBarrier(commands, first[0], then[0], 0, *barriers)

    def copy(self, source: Any, source_offset: int, target: Any, offset: int, nbytes: int) -> None:
        region = self._vk.ffi.new("VkBufferCopy*", (source_offset, offset, nbytes))
        self._vk.lib.vkCmdCopyBuffer(self._order_before(self._transfer), source, target, 1, region)

    def show_to_host(self) -> None:
        self._order_before(self._host)

    def dispatch(self, launch: Launch) -> None:
        if not self.recording().has_room(launch.work, self.most_work):
            self.submit()
        self._order_before(self._shader)
        self._dispatch_in(self.recording(), launch)

    def record_secondary(self, launches: Sequence[Launch]) -> list[_Submission]:
        """The launches in secondary command buffers, for `replay`.

        Neighbours that do not depend on each other get no barrier, and so may run together.
        """
        vk, secondaries = self._vk, list[_Submission]()
        info = vk.VkCommandBufferBeginInfo(
            flags=vk.VK_COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT,
            pInheritanceInfo=vk.VkCommandBufferInheritanceInfo(),
        )
        unordered: list[_Access] = []
        for launch in launches:
            own = _accesses(launch)
            if not (secondaries and secondaries[-1].has_room(launch.work, self.most_work)):
                secondaries.append(self._secondary())
                secondaries[-1].begin(info)
                unordered.clear()
            elif any(a.conflicts_with(b) for a in own for b in unordered):
                self._order(secondaries[-1].commands[0], self._shader, self._shader)
                unordered.clear()
            unordered += own
            self._dispatch_in(secondaries[-1], launch)
        for each in secondaries:
            api.call("vkEndCommandBuffer", each.commands[0])
        return secondaries

    def _secondary(self) -> _Submission:
        if not self.reusable:
            return self._new(self._vk.VK_COMMAND_BUFFER_LEVEL_SECONDARY)
        self.finish()  # Its last replay may still be running.
        return self.reusable.pop()

    def replay(self, secondaries: Sequence[_Submission]) -> None:
        for each in secondaries:
            if not self.recording().has_room(each.work, self.most_work):
                self.submit()
            self.recording().work += each.work
            self._vk.lib.vkCmdExecuteCommands(self._order_before(self._shader), 1, each.commands)

    def _dispatch_in(self, own: _Submission, launch: Launch) -> None:
        vk, pipeline, layout = self._vk, self.pipelines.of(launch.kernel), self.pipelines.layout
        own.work += launch.work
        own.pipelines.append(pipeline)
        starts, bound = [], launch.bound()
        for slot, (memory, start, stop) in enumerate(bound):
            first = start // BINDING_ALIGNMENT * BINDING_ALIGNMENT
            size = ceil_div(stop - first, 4) * 4
            self._buffers[slot] = (memory.block.buffer.handle, memory.offset + first, size)
            starts.append(start - first)
        descriptors, commands = own.next_set(), own.commands[0]
        self._write.dstSet, self._write.descriptorCount = descriptors[0], len(bound)
        lib, null, point = vk.lib, vk.ffi.NULL, vk.VK_PIPELINE_BIND_POINT_COMPUTE
        lib.vkUpdateDescriptorSets(self._device, 1, api.pointer(self._write), 0, null)
        words = vk.ffi.new("uint32_t[]", launch.push_words(starts))
        lib.vkCmdBindPipeline(commands, point, pipeline[0])
        lib.vkCmdBindDescriptorSets(commands, point, layout, 0, 1, descriptors, 0, null)
        lib.vkCmdPushConstants(
            commands, layout, vk.VK_SHADER_STAGE_COMPUTE_BIT, 0, 4 * PUSH_WORDS, words
        )
        lib.vkCmdDispatch(commands, launch.groups, 1, 1)

    def submit(self) -> None:
        if (own := self._recording) is not None:
            api.call_once(own.ended, "vkEndCommandBuffer", own.commands[0])
            api.call_once(
                own.submitted, "vkQueueSubmit", self._queue, 1, api.pointer(own.info), own.fence[0]
            )
            if own not in self._in_flight:
                self._in_flight.append(own)
            self._recording, self.submissions = None, self.submissions + 1

    def finish(self) -> None:
        self.submit()
        while self._in_flight:
            self._retire()

    def _status(self) -> int:
        """The status of the oldest submission in flight."""
        return int(self._vk.lib.vkGetFenceStatus(self._device, self._in_flight[0].fence[0]))

    def _retire(self) -> None:
        # A thread that sleeps takes long to wake, which a model would pay for each token.
        end = time.perf_counter() + self._poll_seconds
        while time.perf_counter() < end and self._status() == self._vk.VK_NOT_READY:
            pass
        api.call("vkWaitForFences", self._device, 1, self._in_flight[0].fence, True, _FOREVER)
        self._in_flight[0].pipelines.clear()
        self._idle.append(self._in_flight.popleft())
