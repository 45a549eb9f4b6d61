"""Device time of one call, with its operands out of the cache."""

import functools
import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

import samebits as sb
from samebits_vulkan.native import api, devices
from samebits_vulkan.native.queue import Queue

REPLAYS = 11
_HOST_CALLS = 200

Call = Callable[[], Any]
Multiplier = Callable[[torch.Tensor], list[Call]]
"""Given x, the calls that multiply it by each copy of one weight."""


class Timing(NamedTuple):
    """Microseconds per call."""

    median: float
    low: float
    high: float


def copies_for(nbytes: int) -> int:
    """How many copies of an operand it takes to fill the L2 cache three times over."""
    return max(2, -(-3 * torch.cuda.get_device_properties(0).L2_cache_size // nbytes))


def measure(
    calls: Sequence[Call], graph: bool = True, backend: str | None = None, least: int = 16
) -> Timing:
    """Times `calls` in turn, each on its own copy of the operands, in rounds of `least` or more.

    Without `graph` they are launched from Python, which is fair only to calls that outlast their
    launch. It is for peers that ignore the current stream, of which a graph captures nothing.
    """
    sequence = list(calls) * -(-least // len(calls))
    # Holding each result until its turn comes again keeps the outputs out of the cache too.
    results = [None] * len(calls)

    def launch_all() -> None:
        for index, call in enumerate(sequence):
            results[index % len(calls)] = call()

    launch_all()
    rounds = _vulkan_rounds(launch_all) if backend == "vulkan" else _cuda_rounds(launch_all, graph)
    times = [1e6 * seconds / len(sequence) for seconds in rounds]
    return Timing(statistics.median(times), min(times), max(times))


def measure_host(call: Call) -> Timing:
    """The time that an eager call takes to return. A round is too short to fill the GPU's queue."""
    times = []
    for _ in range(REPLAYS + 1):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(_HOST_CALLS):
            call()
        times.append(1e6 * (time.perf_counter() - start) / _HOST_CALLS)
    return Timing(statistics.median(times[1:]), min(times[1:]), max(times[1:]))


def _cuda_rounds(launch_all: Call, graph: bool) -> list[float]:
    replay: Call = launch_all
    if graph:
        captured = torch.cuda.CUDAGraph()
        with torch.cuda.graph(captured):
            launch_all()
        replay = captured.replay
    replay()
    events: Any = torch.cuda.Event
    marks = [events(enable_timing=True) for _ in range(REPLAYS + 1)]
    replay()
    for mark in marks[:-1]:
        mark.record()
        replay()
    marks[-1].record()
    torch.cuda.synchronize()
    return [1e-3 * a.elapsed_time(b) for a, b in itertools.pairwise(marks)]


def _vulkan_rounds(launch_all: Call) -> list[float]:
    """All rounds go in one batch, with a timestamp of the device's between each two."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()  # The two would take turns on the GPU.
    vk, runtime, count = api.binding(), devices.open_device("vulkan:0"), REPLAYS + 1
    info = vk.VkQueryPoolCreateInfo(queryType=vk.VK_QUERY_TYPE_TIMESTAMP, queryCount=count)
    pool, done = (
        api.create("QueryPool", runtime.device, info),
        vk.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT,
    )

    def stamp(mark: int, queue: Queue) -> None:
        commands = queue.recording().commands[0]
        if mark == 0:
            vk.vkCmdResetQueryPool(commands, pool, 0, count)
        vk.vkCmdWriteTimestamp(commands, done, pool, mark)

    with sb.batch("vulkan"):
        for mark in range(count):
            launch_all()
            runtime.with_queue(functools.partial(stamp, mark))
    runtime.with_queue(Queue.finish)
    ticks, wide = vk.ffi.new("uint64_t[]", count), vk.VK_QUERY_RESULT_64_BIT
    api.call("vkGetQueryPoolResults", runtime.device, pool, 0, count, 8 * count, ticks, 8, wide)
    vk.vkDestroyQueryPool(runtime.device, pool, None)
    return [(b - a) * runtime.adapter.tick_seconds for a, b in itertools.pairwise(ticks)]
