"""The CPU backend under AddressSanitizer, which sees the kernels' stacks as well as the arrays."""

import ctypes
from collections.abc import Sequence

from samebits import BackendUnavailableError
from samebits.backend import Device
from samebits.backend.collected import Run
from samebits_cpu import CpuBackend
from samebits_cpu.launch import Cpu, Launch
from samebits_cpu.program import Program
from samebits_cpu.targets import Target

# Zig has no runtime for the sanitizer, so these go straight to clang, and GCC's is preloaded.
OPTIONS = ("-Xclang", "-fsanitize=address", "-Xclang", "-fsanitize-address-use-after-scope")


class SanitizedBackend(CpuBackend):
    __module__ = CpuBackend.__module__  # So that a report has the hash of the kernels.

    def probe(self) -> Sequence[Device]:
        if not hasattr(ctypes.CDLL(None), "__asan_init"):
            raise BackendUnavailableError("AddressSanitizer is not loaded", "python3 run.py asan")
        return [Device(d.id, d.name, f"{d.driver}, AddressSanitizer") for d in super().probe()]

    def _runnable(self, launches: Sequence[Launch], cpu: Cpu) -> Run:
        return Program.loaded(launches, cpu, Target.host(cpu.isa)._replace(options=OPTIONS))
