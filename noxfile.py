"""Every task of the project. `python3 run.py SESSION` runs one without nox installed."""

import hashlib
import os
from pathlib import Path

import nox

nox.options.default_venv_backend = "venv"
nox.options.reuse_venv = "yes"
nox.options.sessions = ["tests"]

ROOT = Path(__file__).parent
# Those that run without a GPU.
BACKENDS = ("reference", "triton")
PACKAGES = ("packages/core[demo]", "packages/triton", "packages/cuda[cuda13]", "conformance")
# The two extras of the CUDA package cannot share an environment. This one has no torch either.
CUDA12_PACKAGES = ("packages/core", "packages/cuda[cuda12]", "conformance")
COMPILE_REPORT = {"SAMEBITS_COMPILE_REPORT": "build/conformance"}
CHECKERS = ("ruff", "mypy", "types-PyYAML", "nox", "hatchling")
TESTERS = ("pytest", "pytest-xdist", "hypothesis", "jsonschema", "bitsandbytes", "gguf", "build")
JOBS = str(min(os.cpu_count() or 1, 16))


def _install(session: nox.Session, *tools: str, packages: tuple[str, ...] = PACKAGES) -> None:
    """Does nothing if the environment is up to date, so that a second run needs no network."""
    manifests = [ROOT / "constraints.txt", *ROOT.glob("packages/*/pyproject.toml")]
    wanted = repr((packages, tools, [path.read_text() for path in sorted(manifests)]))
    stamp = Path(session.virtualenv.location) / hashlib.sha256(wanted.encode()).hexdigest()[:16]
    if not stamp.exists():
        editable = [word for package in packages for word in ("-e", package)]
        session.install("-c", "constraints.txt", *editable, *tools)
        stamp.touch()


def _lint(session: nox.Session) -> None:
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("mypy")


def _conformance(session: nox.Session) -> None:
    for backend in BACKENDS:
        report = f"build/conformance/{backend}.json"
        options = ("--complete", "--jobs", JOBS, "--report", report)
        session.run("samebits-conformance", "--backend", backend, *options)


@nox.session
def tests(session: nox.Session) -> None:
    """All that CI checks: lint, types, conformance, the unit tests and the kernels' compilation."""
    _install(session, *CHECKERS, *TESTERS)
    _lint(session)
    _conformance(session)
    session.run("pytest", "-q", "-n", JOBS, *session.posargs, env=COMPILE_REPORT)
    session.notify("cuda12", posargs=[])


@nox.session
def cuda12(session: nox.Session) -> None:
    """The CUDA package's tests under its other extra. `tests` runs this too."""
    _install(session, "pytest", "pytest-xdist", packages=CUDA12_PACKAGES)
    session.run("pytest", "-q", "-n", JOBS, "packages/cuda", env=COMPILE_REPORT)


@nox.session
def lint(session: nox.Session) -> None:
    """ruff on all code, and mypy on the source."""
    _install(session, *CHECKERS)
    _lint(session)


@nox.session
def conformance(session: nox.Session) -> None:
    """The suite on the reference and Triton. Arguments go to samebits-conformance instead."""
    _install(session)
    if session.posargs:
        session.run("samebits-conformance", *session.posargs)
    else:
        _conformance(session)


@nox.session
def demo(session: nox.Session) -> None:
    """Real layers of SmolLM2-135M on every available backend, side by side."""
    _install(session)
    session.run("samebits", "demo", *session.posargs)


@nox.session
def bench(session: nox.Session) -> None:
    """Times the kernels beside cuBLAS and bitsandbytes. Needs an NVIDIA GPU."""
    _install(session, "bitsandbytes")
    session.run("python", "benchmarks/bench.py", *session.posargs)
