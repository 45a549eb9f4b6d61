"""Compiles a kernel with NVRTC, which needs no GPU.

CuPy's own compiler is not used: it appends -ftz=true to the options, and needs a driver, so that CI
could not compile what users run.
"""

import functools
import re
from pathlib import Path
from typing import Any, NamedTuple

from samebits import Error, caching
from samebits_cuda.kernel import Kernel
from samebits_cuda.preamble import preamble

KERNELS = Path(__file__).with_name("kernels")
# The first four are arithmetic.steps.
OPTIONS = (
    "--fmad=false",
    "--ftz=false",
    "--prec-div=true",
    "--prec-sqrt=true",
    "--std=c++17",
    "--device-as-default-execution-space",
    "--diag-suppress=177",  # Most of the preamble is unused in any one kernel.
)


class CompileError(Error):
    """NVRTC refused a kernel."""


class Compiled(NamedTuple):
    cubin: bytes
    ptx: str


def _nvrtc() -> Any:
    from cuda.bindings import nvrtc

    return nvrtc


def _call(name: str, *arguments: Any) -> Any:
    status, *results = getattr(_nvrtc(), name)(*arguments)
    if status:
        raise CompileError(f"{name} failed with {status.name}")
    return results[0] if len(results) == 1 else results


@functools.cache
def version() -> str:
    return ".".join(map(str, _call("nvrtcVersion")))


def capabilities() -> list[int]:
    """Those that this NVRTC can compile for."""
    return list(_call("nvrtcGetSupportedArchs"))


def architecture(capability: int) -> str:
    return "sm_90a" if capability == 90 else f"sm_{capability}"


@functools.cache
def _files() -> dict[str, str]:
    return {path.name: path.read_text("utf-8") for path in sorted(KERNELS.glob("*.cu*"))}


def included(text: str) -> dict[str, str]:
    """All the files that a source includes, directly or not."""
    found: dict[str, str] = {}
    for name in re.findall(r'#include "(.+)"', text):
        found |= {name: _files()[name], **included(_files()[name])}
    return found


def source(kernel: Kernel) -> str:
    return f'{preamble(kernel)}#include "{kernel.name}.cu"\n'


def cubin(kernel: Kernel, capability: int) -> bytes:
    """From the cache, if it is there."""
    key = cache_key(kernel, capability)
    return caching.stored("cuda", key, lambda: compile_kernel(kernel, capability).cubin)


def cache_key(kernel: Kernel, capability: int) -> str:
    return repr((version(), OPTIONS, capability, source(kernel), included(source(kernel))))


def compile_kernel(kernel: Kernel, capability: int) -> Compiled:
    names, texts = (
        [text.encode() for text in side] for side in zip(*_files().items(), strict=True)
    )
    program = _call(
        "nvrtcCreateProgram", source(kernel).encode(), b"main", len(names), texts, names
    )

    def fetch(what: str) -> bytes:
        data = bytearray(_call(f"nvrtcGet{what}Size", program))
        _call(f"nvrtcGet{what}", program, data)
        return bytes(data)

    target = architecture(capability)
    options = [option.encode() for option in (*OPTIONS, f"--gpu-architecture={target}")]
    try:
        _call("nvrtcCompileProgram", program, len(options), options)
        return Compiled(fetch("CUBIN"), fetch("PTX").rstrip(b"\0").decode())
    except CompileError as error:
        log = fetch("ProgramLog").rstrip(b"\0").decode()
        raise CompileError(
            f"{kernel.name} for {kernel.encoding} on {target}: {error}\n{log}"
        ) from None
    finally:
        _nvrtc().nvrtcDestroyProgram(program)
