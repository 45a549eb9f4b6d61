"""Compiles a source to a shared library with the clang in Zig's wheel, and loads it."""

import contextlib
import ctypes
import functools
import hashlib
import importlib.metadata
import importlib.util
import os
import re
import subprocess
import tempfile
from pathlib import Path

from samebits import BackendUnavailableError, Error, caching
from samebits_cpu.preamble import Source, preamble
from samebits_cpu.targets import ISAS, Target

KERNELS = Path(__file__).with_name("kernels")
OPTIONS = (
    "-ffp-contract=off",  # arithmetic.steps
    "-fwrapv",
    "-fno-strict-aliasing",
    "-fno-math-errno",
    *("-std=gnu23", "-O2", "-ffreestanding", "-fbuiltin", "-fno-stack-protector"),
    *("-Wno-psabi", "-Wno-pass-failed", "-Wno-constant-logical-operand"),
    *("-shared", "-nostdlib", "-fPIC", "-fvisibility=hidden", "-s"),
)
# A library needs only memcpy and memset, which the process has. On Windows they and the stack's
# probes come from Zig's small runtime, since its C library takes minutes to build.
_LINKING = {"linux": ("none",), "macos": ("none",), "windows": ("gnu", "-rtlib=compiler-rt")}
_KIND = "cpu"


class CompileError(Error):
    """The compiler refused a kernel."""


def zig() -> Path:
    found = importlib.util.find_spec("ziglang")
    if found is None or found.origin is None:
        raise BackendUnavailableError("the package ziglang is not installed", "pip install ziglang")
    return Path(found.origin).with_name("zig")


@functools.cache
def version() -> str:
    zig()
    return importlib.metadata.version("ziglang")


@functools.cache
def _text(name: str) -> str:
    """A file, after all that it includes."""
    own = (KERNELS / name).read_text("utf-8")
    return "".join(map(_text, re.findall(r'#include "(.+)"', own))) + own


def _options(target: Target) -> tuple[str, ...]:
    (abi, *linking), isa = _LINKING[target.system], ISAS[target.isa]
    triple = f"{target.architecture}-{target.system}-{abi}"
    width = [f"-mprefer-vector-width={32 * isa.lanes}"] if isa.architecture == "x86_64" else []
    return *OPTIONS, *linking, *width, "-target", triple, f"-mcpu={isa.cpu}", *target.options


def _effective(source: Source, target: Target) -> Target:
    """The simplest target that gives this source the same code, so that it is compiled once."""
    extends = ISAS[target.isa].extends
    if extends is None or target.isa.upper() in _text(source.file):
        return target
    return target._replace(isa=extends)


def _main(source: Source, target: Target) -> str:
    return f'{preamble(source, target, _text(source.file))}#include "{source.file}"\n'


def cache_key(source: Source, target: Target) -> str:
    return repr((version(), _options(target), _main(source, target), _text(source.file)))


def compile_library(source: Source, target: Target) -> bytes:
    with tempfile.TemporaryDirectory(prefix="samebits-") as scratch:
        main, library = Path(scratch, "kernels.c"), Path(scratch, f"kernels{target.suffix}")
        main.write_text(_main(source, target), "utf-8")
        # Only Windows has a runtime, which Zig builds once and should keep.
        kept = caching.folder("zig") if target.system == "windows" else scratch
        folders = {"ZIG_LOCAL_CACHE_DIR": scratch, "ZIG_GLOBAL_CACHE_DIR": str(kept)}
        command = [zig(), "cc", *_options(target), "-I", KERNELS, main, "-o", library]
        done = subprocess.run(
            list(map(str, command)),
            env=os.environ | folders,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=False,
        )
        if done.returncode:
            log = done.stderr.decode(errors="replace")
            raise CompileError(f"{source.file} did not compile for {' '.join(target[:3])}:\n{log}")
        return library.read_bytes()


def library(source: Source, target: Target) -> bytes:
    """The library's bytes, compiled unless the cache has them."""
    target = _effective(source, target)
    return caching.stored(_KIND, cache_key(source, target), lambda: compile_library(source, target))


@caching.unique
def load(source: Source, target: Target) -> ctypes.CDLL:
    """Calls into the library release the GIL."""
    content = library(source, target)
    name = hashlib.sha256(content).hexdigest() + target.suffix
    with contextlib.suppress(OSError):
        return _load_from(caching.folder(_KIND) / name, content)
    # The cache is read-only, or on a file system that runs no programs.
    with tempfile.TemporaryDirectory(prefix="samebits-", ignore_cleanup_errors=True) as scratch:
        return _load_from(Path(scratch, name), content)


def _load_from(path: Path, content: bytes) -> ctypes.CDLL:
    """An entry of the cache starts with a checksum, so the system needs a plain copy of it."""
    if not path.exists() or path.read_bytes() != content:
        with tempfile.TemporaryDirectory(dir=path.parent, suffix=".partial") as scratch:
            (partial := Path(scratch, path.name)).write_bytes(content)
            partial.replace(path)
    return ctypes.CDLL(str(path))
