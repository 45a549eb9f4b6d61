"""Device time of one call, with its operands out of the cache."""

import itertools
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

REPLAYS = 15
_LEAST_CALLS = 16

Call = Callable[[], Any]


class Timing(NamedTuple):
    """Microseconds per call."""

    median: float
    low: float
    high: float


def copies_for(nbytes: int) -> int:
    """How many copies of an operand it takes to fill the L2 cache three times over."""
    return max(2, -(-3 * torch.cuda.get_device_properties(0).L2_cache_size // nbytes))


def measure(calls: Sequence[Call], graph: bool = True) -> Timing:
    """Times `calls` in turn, each on its own copy of the operands.

    Without `graph` they are launched from Python, which is fair only to calls that outlast their
    launch. It is for peers that ignore the current stream, of which a graph captures nothing.
    """
    sequence = list(calls) * -(-_LEAST_CALLS // len(calls))

    def launch_all() -> None:
        # Holding each result until the round ends keeps the outputs out of the cache too.
        results = [None] * len(calls)
        for index, call in enumerate(sequence):
            results[index % len(calls)] = call()

    launch_all()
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
    times = [1e3 * a.elapsed_time(b) / len(sequence) for a, b in itertools.pairwise(marks)]
    return Timing(statistics.median(times), min(times), max(times))
