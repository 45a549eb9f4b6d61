"""Launches as the words that kernels/pool.c runs in one call."""

import ctypes
import functools
import itertools
import struct
from array import array
from collections.abc import Callable, Sequence
from typing import Any

from samebits.arrays import HostArray
from samebits.backend import Buffers, LateAddress, Plan
from samebits_cpu import compiler, pool
from samebits_cpu.launch import Cpu, Launch
from samebits_cpu.targets import Target

_END = array("q", [0])


def _address(buffer: HostArray) -> int:
    return buffer.__array_interface__["data"][0]


class Program:
    """The `run` of a plan. Only the buffers' addresses are left to each call."""

    def __init__(self, launches: Sequence[Launch], cpu: Cpu, kernels: Sequence[int]) -> None:
        """`kernels` has the address of each launch's kernel."""
        self.words, self.threads = array("q"), 1
        self.pointers: dict[str, list[int]] = {}
        """For each buffer, the words that hold an offset into it."""
        for launch, kernel in zip(launches, kernels, strict=True):
            task_items, threads = cpu.divide(launch)
            self.threads = max(self.threads, threads)
            self.words.extend((kernel, launch.items, task_items, threads, len(launch.arguments)))
            for argument in launch.arguments:
                if isinstance(argument, LateAddress):
                    self.pointers.setdefault(argument.buffer, []).append(len(self.words))
                    self.words.append(argument.offset)
                else:
                    self.words.frombytes(
                        struct.pack("d" if isinstance(argument, float) else "q", argument)
                    )

    @staticmethod
    def loaded(launches: Sequence[Launch], cpu: Cpu, target: Target) -> "Program":
        kernels = (compiler.load(each.source, target)[each.kernel] for each in launches)
        return Program(launches, cpu, [ctypes.cast(k, ctypes.c_void_p).value or 0 for k in kernels])

    def bound(self, buffers: Buffers, locate: Callable[[Any], int] = _address) -> "array[int]":
        words = self.words[:]
        for name, places in self.pointers.items():
            address = locate(buffers[name])
            for place in places:
                words[place] += address
        return words

    def __call__(self, buffers: Buffers) -> None:
        _run(self.bound(buffers) + _END, self.threads)


def _run(words: "array[int]", threads: int) -> None:
    pool.run(words.buffer_info()[0], threads)


def record(calls: Sequence[tuple[Plan, Buffers]]) -> Callable[[], None]:
    """Programs that follow each other become one. Other plans, such as a copy, run in between."""
    steps: list[Callable[[], None]] = []
    for joins, group in itertools.groupby(calls, lambda call: isinstance(call[0].run, Program)):
        words, threads = array("q"), 1
        for plan, buffers in group:
            if isinstance(plan.run, Program):
                words += plan.run.bound(buffers)
                threads = max(threads, plan.run.threads)
            else:
                steps.append(functools.partial(plan.run, buffers))
        if joins:
            steps.append(functools.partial(_run, words + _END, threads))

    # The words hold only addresses, so the default argument keeps the buffers alive.
    def replay(kept: object = tuple(calls)) -> None:
        for step in steps:
            step()

    return replay
