"""The backend interface."""

import os
from collections.abc import Callable, Sequence
from typing import Any

from samebits import ArgumentError, BackendUnavailableError
from samebits.arrays import HOST
from samebits.backend import Buffers, Device, Plan, Request, Workspace
from samebits.backend.collected import CollectedBackend, Run
from samebits_cpu import compiler, machine, pool, program
from samebits_cpu.launch import Cpu, Launch
from samebits_cpu.targets import ISAS, Target

ISA_VARIABLE = "SAMEBITS_CPU_ISA"


class CpuBackend(CollectedBackend):
    name = "cpu"
    _package = "samebits_cpu.planners"

    def __init__(self, isa: str | None = None, threads: int | None = None) -> None:
        """By default, the best instruction set of the machine, and `machine.threads`."""
        self._isa, self._threads = isa or os.environ.get(ISA_VARIABLE) or None, threads
        if self._isa is not None and self._isa not in ISAS:
            given = "isa" if isa else ISA_VARIABLE
            raise ArgumentError(f"{given} is {self._isa!r}; expected one of {', '.join(ISAS)}")
        if threads is not None and (
            type(threads) is not int or not 1 <= threads <= pool.MOST_THREADS
        ):
            raise ArgumentError(f"threads is {threads!r}; expected 1 to {pool.MOST_THREADS}")

    def probe(self) -> Sequence[Device]:
        return [Device(HOST, machine.name(), f"{self._isas()[-1]}, Zig {compiler.version()}")]

    def notes(self, device: str) -> Sequence[str]:
        return [f"threads: {self._cpu(None).threads}; OMP_NUM_THREADS sets their number"]

    def paths(self, op: str) -> Sequence[str]:
        """Each path is an instruction set and a number of threads, which share even a tiny call."""
        *others, best = self._isas()
        divided = [f"{isa}-{2 + index}" for index, isa in enumerate(others)]
        return [*divided, f"{best}-1", f"{best}-7"] if op in self.planners else []

    def record(self, calls: Sequence[tuple[Plan, Buffers]]) -> Callable[[], None]:
        return program.record(calls)

    def _isas(self) -> Sequence[str]:
        found = machine.isas()
        if self._isa is not None and self._isa not in found:
            raise BackendUnavailableError(f"this CPU has no {self._isa}; it has {', '.join(found)}")
        return found if self._isa is None else found[: found.index(self._isa) + 1]

    def _cpu(self, path: str | None) -> Cpu:
        if path is None:
            return Cpu(self._isas()[-1], self._threads or machine.threads())
        isa, _, threads = path.partition("-")
        if isa not in self._isas() or not threads.isdecimal():
            raise ArgumentError(f"path is {path!r}; expected one such as {self._isas()[-1]}-2")
        return Cpu(isa, min(int(threads), pool.MOST_THREADS), always_divides=True)

    def _bind(self, function: Callable[..., Any], request: Request, work: Workspace) -> Run | None:
        launches = function(request, work, cpu := self._cpu(request.path))
        if launches is None:
            return None
        return self._runnable([each for each in launches if each.items], cpu)

    def _runnable(self, launches: Sequence[Launch], cpu: Cpu) -> Run:
        return program.Program.loaded(launches, cpu, Target.host(cpu.isa))
