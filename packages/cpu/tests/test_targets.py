"""Each kernel's file compiles for the systems and the instruction sets that may not be here."""

import numpy as np
import pytest

import samebits as sb
from samebits_conformance import execute, select
from samebits_conformance.case import Problem
from samebits_conformance.guard import GuardedBackend
from samebits_cpu import CpuBackend, compiler, pool
from samebits_cpu.preamble import Source
from samebits_cpu.targets import ISAS, Target

MAGIC = {"linux": b"\x7fELF", "macos": b"\xcf\xfa\xed\xfe", "windows": b"MZ"}
USUAL = {("macos", "neon"), ("windows", "avx2"), ("linux", "amx")}
TARGETS = [
    pytest.param(
        Target(architecture, system, name),
        id=f"{architecture}-{system}-{name}",
        marks=[] if (system, name) in USUAL else pytest.mark.slow,
    )
    for system in MAGIC
    for architecture in ("x86_64", "aarch64")
    for name, isa in ISAS.items()
    if isa.architecture in (None, architecture)
]


@pytest.fixture(scope="module")
def sources():
    """One for each file."""
    found = {pool.SOURCE.file: pool.SOURCE}

    class Planning(CpuBackend):
        def _runnable(self, launches, cpu):
            found.update({each.source.file: each.source for each in launches})
            return lambda buffers: None

    backend, x = Planning(), np.ones((16, 256), np.float32)
    cases = select(["nn:*:tail:*", "nn:attention:shape:*", "cast:*:known:*"])
    for case in {case.subject: case for case in cases}.values():
        if isinstance(problem := case.build(), Problem):
            execute.execute(problem, GuardedBackend(backend, 0, guard_bytes=0))
    sb.quantize(x, "nf4", nested=True, backend=backend)
    sb.quantize(x, "nvfp4", backend=backend)
    sb.dequantize(sb.quantize(x, "q4_k", backend=backend), backend=backend)
    w = sb.quantize(x, "q4_k", backend="reference")
    for fold in (False, True):
        sb.matmul(x, sb.prepare(w, fold=fold, backend=backend))
    assert found.keys() == {path.name for path in compiler.KERNELS.glob("*.c")}
    return found.values()


@pytest.mark.parametrize("target", TARGETS)
def test_every_file_compiles(target, sources):
    for source in sources:
        assert compiler.library(source, target).startswith(MAGIC[target.system])


def test_the_compiler_s_message_is_passed_on():
    with pytest.raises(compiler.CompileError, match=r"(?s)attention\.c did not compile.*HEAD"):
        compiler.compile_library(Source("attention.c"), Target.host())


@pytest.mark.parametrize(("name", "value"), [("machine", "riscv64"), ("system", "FreeBSD")])
def test_another_kind_of_machine_is_refused_by_name(name, value, monkeypatch):
    monkeypatch.setattr(f"platform.{name}", lambda: value)
    with pytest.raises(sb.BackendUnavailableError, match=value):
        Target.host()
