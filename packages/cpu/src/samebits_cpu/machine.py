"""What this machine has: instruction sets, and cores that the process may use."""

import contextlib
import ctypes
import functools
import math
import os
import platform
import re
from pathlib import Path

from samebits_cpu import pool
from samebits_cpu.targets import PORTABLE, Target


def _bits(*numbers: int) -> int:
    return sum(1 << number for number in numbers)


# The bits that each instruction set needs: of cpuid's leaf 1 in ecx, of leaf 7 in ebx, ecx and edx,
# and of the registers that the system saves.
_X86 = {
    # FMA, MOVBE, XSAVE, AVX and F16C; BMI1, AVX2 and BMI2.
    "avx2": (_bits(12, 22, 27, 28, 29), _bits(3, 5, 8), 0, 0, _bits(1, 2)),
    # F, DQ, CD, BW and VL; VNNI.
    "avx512": (0, _bits(16, 17, 28, 30, 31), _bits(11), 0, _bits(5, 6, 7)),
    # VBMI; the matrix registers, and their int8 products.
    "amx": (0, 0, _bits(1), _bits(24, 25), _bits(17, 18)),
}
_XSAVE = _bits(27)
_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA = 158, 0x1023, 18
_AT_HWCAP, _HWCAP_ASIMDDP, _PF_ARM_V82_DP = 16, _bits(20), 43


@functools.cache
def isas() -> tuple[str, ...]:
    """The instruction sets of this machine, the slowest first."""
    target, found = Target.host(), [PORTABLE]
    if target.architecture == "aarch64":
        return (PORTABLE, "neon") if _has_dot_product(target.system) else (PORTABLE,)
    if _cpuid(0)[0] < 7 or not _cpuid(1)[2] & _XSAVE:
        return (PORTABLE,)
    present = _cpuid(1)[2], *_cpuid(7)[1:], pool.library().saved_state()
    for name, needed in _X86.items():
        if any(bits & ~has for bits, has in zip(needed, present, strict=True)):
            break
        if name == "amx" and not _may_use_matrices(target.system):
            break
        found.append(name)
    return tuple(found)


def _cpuid(leaf: int) -> list[int]:
    pool.library().cpuid(ctypes.c_int64(leaf), registers := (ctypes.c_uint32 * 4)())
    return list(registers)


def _may_use_matrices(system: str) -> bool:
    """AMX enlarges a signal's frame, so Linux must be asked. On other systems it is not used."""
    request = map(ctypes.c_long, (_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA))
    return system == "linux" and ctypes.CDLL(None).syscall(*request) == 0


def _has_dot_product(system: str) -> bool:
    if system == "linux":
        return bool(ctypes.CDLL(None).getauxval(ctypes.c_ulong(_AT_HWCAP)) & _HWCAP_ASIMDDP)
    if system == "windows":
        return bool(ctypes.CDLL("kernel32").IsProcessorFeaturePresent(_PF_ARM_V82_DP))
    return True  # Every Mac on ARM has it.


def name() -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text("utf-8")):
            return found[1]
    return f"{platform.machine()} CPU"


def threads() -> int:
    """OMP_NUM_THREADS, or else the cores of the process's affinity, within its cgroup's quota."""
    # OpenMP takes a list, for nested levels, and ignores what it cannot read.
    given = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if given.isdecimal() and int(given):
        return min(int(given), pool.MOST_THREADS)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _quota(), pool.MOST_THREADS)


@functools.cache
def _quota() -> int:
    with contextlib.suppress(OSError, ValueError):
        allowed, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text("ascii").split())
        return math.ceil(allowed / period)
    return pool.MOST_THREADS
