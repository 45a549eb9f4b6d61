"""Installs each backend alone, in fresh environments outside the checkout, and generates text.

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
"""The last is the wheels again, with the lowest versions that they allow."""

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PROMPT = ("The capital of France is", "--max-tokens", "4", "--json")
_SOME_LAYERS = ("samebits", "demo", "--layers", "--format", "nf4", "--format", "q4_k")
_SOME_CASES = ("*:q4_k:values:*", "cast:*:known:*")
_COMPILE_FOR_HOPPER = """
import itertools, cupy, numpy as np, samebits as sb
from samebits_cuda import compiler, offline, tuning
backend = offline.PlanningBackend(tuning.Gpu(90, 132, 227 * 1024))
w = sb.quantize(np.ones((256, 512), "f2"), "nf4")
for fold, tokens in itertools.product((False, True), (4, 256)):
    sb.matmul(np.ones((tokens, 512), "f2"), sb.prepare(w, backend=backend, fold=fold))
kernels = {launch.kernel for launch in backend.launches}
assert len(kernels) >= 4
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
        self._variables["SAMEBITS_CACHE_DIR"] = str(folder / "cache")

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


def _install(target: str, way: str, dist: Path, folder: Path) -> Environment:
    backend, extra = TARGETS[target]
    extras = {"samebits": None if way == "sdist" else "files", f"samebits-{backend}": extra}
    environment, pins = Environment(folder), folder / "pins.txt"
    pins.write_text("\n".join(_pins(way, extras)))
    wanted = (requirement(name, each, way, dist) for name, each in extras.items())
    environment.pip("install", "--no-compile", "-c", str(pins), *wanted)
    environment.pip("check")
    installed = {each["name"] for each in json.loads(environment.pip("list", "--format=json"))}
    if ("torch" in installed) != (backend == "triton"):
        raise Failure(f"{target} installed {', '.join(sorted(installed))}")
    return environment


def _generate(environment: Environment, backend: str) -> str:
    # Triton's interpreter is too slow for a real model.
    model = "tiny" if backend == "triton" else _MODEL
    if model == "tiny":
        environment.run("python", "-I", ROOT / "tools/tiny_llama.py", model)
    command = ("samebits", "generate", model, *_PROMPT)
    found = json.loads(
        environment.run(*command, "--backend", backend, expect=f'"backend": "{backend}"')
    )
    environment.run(*command, "--backend", "reference", expect=found["digest"])
    return f"{model} gave {found['text']!r}, with the reference's digest {found['digest'][:12]}"


def prove(target: str, way: str, dist: Path, folder: Path) -> str:
    """Says what it showed. The sdist gets no extra `files`, to show that the kernels need none."""
    backend, environment = TARGETS[target][0], _install(target, way, dist, folder)
    probe = f"import samebits; print(samebits.backends()[{backend!r}].reason or '', end='')"
    if backend == "cuda" and (reason := environment.run("python", "-c", probe)):
        command = _SOME_LAYERS if way == "sdist" else ("samebits", "generate", _MODEL, *_PROMPT)
        environment.run(*command, "--backend", backend, expect=reason, status=2)
        return f"{environment.run('python', '-c', _COMPILE_FOR_HOPPER)}, but NONE RAN: {reason}"
    if way == "sdist":
        environment.run(*_SOME_LAYERS, expect=f"Same bits on reference, {backend}.")
        return "two layers gave the reference's bits"
    outcome = _generate(environment, backend)
    if way in ("wheel", "oldest"):
        environment.pip("install", requirement("samebits-conformance", None, way, dist))
        environment.run("samebits-conformance", "--backend", backend, "--complete", *_SOME_CASES)
    return outcome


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
