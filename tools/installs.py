"""Installs each backend with core alone, in fresh environments outside the checkout, and runs it.

`python3 run.py packages [BACKEND...] [--way WAY]` builds the wheels and sdists, and calls this.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
import venv
from collections.abc import Sequence
from pathlib import Path

from tools import distributions
from tools.distributions import FOLDERS, ROOT

# The backend, and its package's extra.
TARGETS = {
    "cpu": ("cpu", None),
    "vulkan": ("vulkan", None),
    "cuda12": ("cuda", "cuda12"),
    "cuda13": ("cuda", "cuda13"),
    "triton": ("triton", "interpreter"),
}
WAYS = ("wheel", "sdist", "git", "oldest")
"""The last is the wheels again, with the extra `files` and the lowest versions that they allow."""

# An emulated device takes minutes over the whole demo, so it runs once for each backend.
_SHORT_DEMO = ("--format", "nf4", "--format", "q4_k")
_SOME_CASES = ("*:q4_k:values:*", "cast:*:known:*")
_COMPILE_FOR_HOPPER = """
import numpy as np, samebits as sb
from samebits_cuda import compiler, offline, tuning
backend = offline.PlanningBackend(tuning.Gpu(90, 132, 227 * 1024))
for format in ("nf4", "q4_k"):
    w = sb.prepare(sb.quantize(np.ones((256, 512), "f2"), format, backend=backend), backend=backend)
    for tokens in (4, 256):
        sb.matmul(np.ones((tokens, 512), "f2"), w)
kernels = {launch.kernel for launch in backend.launches}
assert {"matmul_narrow", "matmul_wide"} <= {kernel.name for kernel in kernels}
assert all(compiler.compile_kernel(k, 90).cubin.startswith(b"\\x7fELF") for k in kernels)
print(f"{len(kernels)} kernels compile with NVRTC {compiler.version()}", end="")
"""


class Failure(Exception):
    pass


class Environment:
    def __init__(self, folder: Path) -> None:
        venv.create(folder)
        self._folder = folder
        self._variables = {n: v for n, v in os.environ.items() if n != "PYTHONPATH"}

    def run(self, *command: str | Path, expect: str = "", status: int = 0) -> str:
        """The program is the environment's, unless its path is absolute."""
        words = [str(self._folder / "bin" / command[0]), *map(str, command[1:])]
        result = subprocess.run(
            words, cwd=self._folder, env=self._variables, capture_output=True, text=True
        )
        output = result.stdout + result.stderr
        if result.returncode != status or expect not in output:
            wanted = f"status {status}" + (f" and {expect!r}" if expect else "")
            raise Failure(f"{shlex.join(words)} gave {result.returncode}, not {wanted}:\n{output}")
        return result.stdout

    def pip(self, *arguments: str) -> str:
        return self.run(sys.executable, "-m", "pip", "--python", self._folder, *arguments)


def requirement(name: str, extra: str | None, way: str, dist: Path) -> str:
    if way == "git":
        # pip 23, which Python 3.11 comes with, refuses a git URL without a host.
        repository = ROOT.as_uri().replace("file://", "file://localhost", 1)
        address = f"git+{repository}#subdirectory={FOLDERS[name]}"
    else:
        (file,) = dist.glob(f"{name.replace('-', '_')}-*.{'tar.gz' if way == 'sdist' else 'whl'}")
        address = file.as_uri()
    return f"{name}{f'[{extra}]' if extra else ''} @ {address}"


def _pins(way: str, extras: dict[str, str | None]) -> list[str]:
    """torch is that of development in every way, since some builds take gigabytes.

    Triton is left to it, since the builds for a GPU each need one exact version.
    """
    lines = (ROOT / "constraints.txt").read_text("utf-8").splitlines()
    pins = [line for line in lines if line.startswith("torch==")]
    lowest: dict[str, str] = {}
    for name, extra in extras.items() if way == "oldest" else ():
        lowest |= distributions.oldest(name, extra)  # A backend may raise a bound of core's.
    return pins + [f"{each}=={lowest[each]}" for each in lowest if each not in ("torch", "triton")]


def prove(target: str, way: str, dist: Path, folder: Path) -> str:
    """Says what it showed."""
    backend, extra = TARGETS[target]
    extras = {"samebits": "files" if way == "oldest" else None, f"samebits-{backend}": extra}
    environment, pins = Environment(folder), folder / "pins.txt"
    pins.write_text("\n".join(_pins(way, extras)))
    wanted = (requirement(name, each, way, dist) for name, each in extras.items())
    environment.pip("install", "--no-compile", "-c", str(pins), *wanted)
    environment.pip("check")
    installed = {each["name"] for each in json.loads(environment.pip("list", "--format=json"))}
    if ("torch" in installed) != (backend == "triton"):
        raise Failure(f"{target} installed {', '.join(sorted(installed))}")

    demo = ("samebits", "demo", "--layers", *(() if way == "wheel" else _SHORT_DEMO))
    probe = f"import samebits; print(samebits.backends()[{backend!r}].reason or '', end='')"
    if backend == "cuda" and (reason := environment.run("python", "-c", probe)):
        environment.run(*demo, expect="Same bits on reference.")
        environment.run(*demo, "--backend", backend, expect=reason, status=2)
        environment.run("python", "-c", "import cupy")
        compiled = environment.run("python", "-c", _COMPILE_FOR_HOPPER)
        return f"{compiled}, but NONE RAN: {reason}"
    output = environment.run(*demo, expect=f"Same bits on reference, {backend}.")
    if way in ("wheel", "oldest"):
        environment.pip("install", requirement("samebits-conformance", None, way, dist))
        environment.run("samebits-conformance", "--backend", backend, "--complete", *_SOME_CASES)
    return f"the same bits, on {'generated' if 'GENERATED' in output else 'real'} weights"


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dist", type=Path, help="the folder of wheels and sdists")
    parser.add_argument("targets", nargs="*", metavar="BACKEND", help=", ".join(TARGETS))
    parser.add_argument("--way", action="append", choices=WAYS, help="only this one; repeatable")
    options, failures = parser.parse_args(arguments), 0
    if unknown := set(options.targets) - TARGETS.keys():
        parser.error(f"{', '.join(sorted(unknown))} is not one of {', '.join(TARGETS)}")
    for target in options.targets or TARGETS:
        for way in options.way or WAYS:
            start = time.monotonic()
            with tempfile.TemporaryDirectory() as folder:
                try:
                    outcome = prove(target, way, options.dist.resolve(), Path(folder))
                except Failure as failure:
                    outcome, failures = f"FAILED\n{failure}", failures + 1
            print(f"{target}, {way} ({time.monotonic() - start:.0f} s): {outcome}", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
