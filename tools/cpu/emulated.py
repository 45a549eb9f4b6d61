"""The CPU backend's ARM libraries, run by qemu-user. Python stays native, and sends the calls."""

import ctypes
import functools
import os
import struct
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from samebits import BackendUnavailableError, arrays
from samebits.arrays import HOST, HostArray, striding
from samebits.backend import Buffers, Device
from samebits.backend.collected import Run
from samebits_cpu import CpuBackend, compiler, pool
from samebits_cpu.launch import Cpu, Launch
from samebits_cpu.preamble import Source
from samebits_cpu.program import Program
from samebits_cpu.targets import PORTABLE, Target

_USR = Path(os.environ.get("SAMEBITS_QEMU_ROOT", "/"), "usr")
_QEMU, _LIBRARIES = _USR / "bin/qemu-aarch64", _USR / "aarch64-linux-gnu"
# An early core with the dot product. Emulating it also shows that nothing newer is used.
_CORE = "cortex-a76"
_FIND, _PLACE, _RUN = 1, 2, 3


class _Server:
    """server.c, in the emulator."""

    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory()
        self._files: dict[bytes, str] = {}
        program, source = Path(self._folder.name, "server"), Path(__file__).with_name("server.c")
        build = [compiler.zig(), "cc", "-O1", "-target", "aarch64-linux-gnu", source, "-o", program]
        subprocess.run(list(map(str, build)), check=True)
        command = [str(_QEMU), "-cpu", _CORE, "-L", str(_LIBRARIES), str(program)]
        process = subprocess.Popen(
            [*command, self._library(pool.SOURCE, PORTABLE)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert process.stdin is not None and process.stdout is not None
        self._process, self._input, self._output = process, process.stdin, process.stdout
        self.find = functools.cache(self._find)

    def _library(self, source: Source, isa: str) -> str:
        content = compiler.library(source, Target("aarch64", "linux", isa))
        if content not in self._files:
            (path := Path(self._folder.name, f"{len(self._files)}.so")).write_bytes(content)
            self._files[content] = str(path)
        return self._files[content]

    def _send(self, *parts: int | bytes) -> None:
        for part in parts:
            self._input.write(struct.pack("q", len(part) if isinstance(part, bytes) else part))
            self._input.write(part if isinstance(part, bytes) else b"")
        self._input.flush()

    def _receive(self, size: int) -> bytes:
        if len(content := self._output.read(size)) < size:
            _server.cache_clear()
            raise RuntimeError(f"the emulated program ended with status {self._process.wait()}")
        return content

    def _find(self, source: Source, isa: str, kernel: str) -> int:
        self._send(_FIND, self._library(source, isa).encode(), kernel.encode())
        return int.from_bytes(self._receive(8), "little")

    def run(self, launches: Sequence[Launch], cpu: Cpu, buffers: Buffers) -> None:
        sent: list[tuple[int, bytes]] = []

        def place(array: HostArray) -> int:
            start, end = striding.address_range(array)
            sent.append((start, ctypes.string_at(start, end - start)))
            self._send(_PLACE, sent[-1][1])
            return int.from_bytes(self._receive(8), "little") + arrays.address(array) - start

        kernels = [self.find(each.source, cpu.isa, each.kernel) for each in launches]
        program = Program(launches, cpu, kernels)
        self._send(_RUN, program.threads, program.bound(buffers, place).tobytes())
        for start, before in sent:
            if (after := self._receive(len(before))) != before:
                ctypes.memmove(start, after, len(after))


_server = functools.cache(_Server)


class ArmBackend(CpuBackend):
    __module__ = CpuBackend.__module__  # So that a report has the hash of the kernels.

    def probe(self) -> Sequence[Device]:
        if not (_QEMU.exists() and _LIBRARIES.exists()):
            missing = f"{_QEMU} or ARM's C library is missing"
            raise BackendUnavailableError(missing, "python3 run.py arm")
        version = subprocess.check_output([_QEMU, "--version"], text=True).split()[2]
        driver = f"neon, Zig {compiler.version()}"
        return [Device(HOST, f"{_CORE.title()} in QEMU {version}", driver, emulated=True)]

    def _isas(self) -> Sequence[str]:
        return PORTABLE, "neon"

    def _runnable(self, launches: Sequence[Launch], cpu: Cpu) -> Run:
        return lambda buffers: _server().run(launches, cpu, buffers)
