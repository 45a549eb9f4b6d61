"""Every task of the project. `python3 run.py SESSION` runs one without nox installed."""

import contextlib
import hashlib
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import nox

nox.options.default_venv_backend = "venv"
nox.options.reuse_venv = "yes"
nox.options.sessions = ["tests"]

ROOT = Path(__file__).parent
sys.path.insert(0, str(ROOT))

from tools import kompute, lavapipe  # noqa: E402

DOWNLOADS = ROOT / ".nox" / "vulkan"
# Those that need nothing but their Python packages.
BACKENDS = ("reference", "triton")
VULKAN_PACKAGES = ("packages/core", "packages/vulkan", "conformance")
PACKAGES = (
    *("packages/core[demo]", "packages/triton", "packages/cuda[cuda13]"),
    *("packages/vulkan", "conformance"),
)
# The two extras of the CUDA package cannot share an environment. This one has no torch either.
CUDA12_PACKAGES = ("packages/core", "packages/cuda[cuda12]", "conformance")
COMPILE_REPORT = {"SAMEBITS_COMPILE_REPORT": "build/conformance"}
CHECKERS = ("ruff", "mypy", "types-PyYAML", "nox", "hatchling")
TESTERS = (
    *("pytest", "pytest-xdist", "hypothesis", "jsonschema", "build", "peft"),
    *("bitsandbytes", "gguf", "transformers", "accelerate", "compressed-tensors", "torchao"),
)
_MOST_OUTPUT = 20_000
JOBS = str(min(os.cpu_count() or 1, 16))


def _missing_stamp(session: nox.Session, *wanted: object) -> Path | None:
    """None if the environment holds what is wanted, or else the stamp to touch once it does."""
    manifests = [ROOT / "constraints.txt", *ROOT.glob("packages/*/pyproject.toml")]
    text = repr((wanted, [path.read_text() for path in sorted(manifests)]))
    stamp = Path(session.virtualenv.location) / hashlib.sha256(text.encode()).hexdigest()[:16]
    return None if stamp.exists() else stamp


def _install(session: nox.Session, *tools: str, packages: tuple[str, ...] = PACKAGES) -> None:
    """Does nothing if the environment is up to date, so that a second run needs no network."""
    if stamp := _missing_stamp(session, packages, tools):
        editable = [word for package in packages for word in ("-e", package)]
        session.install("-c", "constraints.txt", *editable, *tools)
        stamp.touch()


def _software_drivers(session: nox.Session) -> dict[str, lavapipe.Driver]:
    drivers = lavapipe.fetch_all(DOWNLOADS)
    if not drivers:
        session.error(
            "lavapipe can be had from neither apt-get nor conda-forge; install micromamba"
        )
    return drivers


@contextlib.contextmanager
def _alongside(session: nox.Session, *names: str) -> Iterator[None]:
    """Runs other sessions meanwhile, since installing and type checking leave cores idle."""
    command = [sys.executable, "-m", "nox", "-f", __file__, "-s", *names]
    with tempfile.TemporaryFile("w+") as log:
        others = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
        try:
            yield
            others.wait()
        finally:
            if others.poll() is None:
                os.killpg(others.pid, signal.SIGTERM)
            log.seek(0)
            print(log.read(), end="", flush=True)
    if others.returncode:
        session.error(f"one of {', '.join(names)} failed")


def _some_driver(session: nox.Session) -> dict[str, str]:
    """An environment in which Vulkan has a device: the machine's own, or else lavapipe."""
    probe = "from samebits import backends; print(backends()['vulkan'].available)"
    if "True" in str(session.run("python", "-c", probe, silent=True, log=False)):
        return {}
    session.log("This machine has no Vulkan driver, so a software one goes to .nox/vulkan")
    driver = lavapipe.fetch_any(DOWNLOADS)
    if driver is None:
        session.warn("lavapipe can be had from neither apt-get nor conda-forge")
    return {} if driver is None else driver.environment()


def _validated(session: nox.Session, driver: lavapipe.Driver, *command: str) -> None:
    """Runs a command under the validation layers, and fails on any message of theirs."""
    canary = session.run(
        "python", "-c", lavapipe.CANARY, env=driver.validating(), silent=True, log=False
    )
    if not lavapipe.MESSAGE.search(str(canary)):
        session.error(f"the validation layers did not notice a planted fault:\n{canary}")
    output = str(session.run(*command, env=driver.validating(), silent=True))
    print(output[:_MOST_OUTPUT], end="", flush=True)
    if lavapipe.MESSAGE.search(output):
        session.error("the validation layers had something to say")


def _suite(backend: str, report: str) -> tuple[str, ...]:
    options = ("--complete", "--jobs", JOBS, "--report", f"build/conformance/{report}.json")
    return "samebits-conformance", "--backend", backend, *options


def _lint(session: nox.Session) -> None:
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("mypy")


def _conformance(session: nox.Session) -> None:
    for backend in BACKENDS:
        session.run(*_suite(backend, backend))
    for name, driver in _software_drivers(session).items():
        _validated(session, driver, *_suite("vulkan", f"vulkan-{name}"))


@nox.session
def tests(session: nox.Session) -> None:
    """All that CI checks: lint, types, conformance, the unit tests and the kernels' compilation."""
    newest = [*_software_drivers(session).values()][-1]
    with _alongside(session, "kompute", "cuda12"):
        _install(session, *CHECKERS, *TESTERS)
        _lint(session)
        _conformance(session)
        environment = COMPILE_REPORT | newest.environment()
        # A few tests compile for minutes, and would otherwise queue up on one worker.
        spread = ("-n", JOBS, "--dist", "worksteal")
        session.run("pytest", "-q", *spread, *session.posargs, env=environment)


@nox.session
def cuda12(session: nox.Session) -> None:
    """The CUDA package's tests under its other extra. `tests` runs this too."""
    _install(session, "pytest", "pytest-xdist", packages=CUDA12_PACKAGES)
    session.run("pytest", "-q", "-n", JOBS, "packages/cuda", env=COMPILE_REPORT)


@nox.session(name="kompute")
def kompute_runtime(session: nox.Session) -> None:
    """Conformance and the tests of the Vulkan package's other runtime. `tests` runs this too."""
    # Kompute has no float controls, and the newest driver makes the most of that freedom.
    drivers = list(_software_drivers(session).values())
    oldest, driver = drivers[0], drivers[-1]
    _install(session, "pytest", *kompute.BUILD_PACKAGES, packages=VULKAN_PACKAGES)
    if stamp := _missing_stamp(session, "kp"):
        environment = kompute.build_environment(Path(session.bin) / "python", oldest)
        session.install("-c", "constraints.txt", "--no-build-isolation", "kp", env=environment)
        stamp.touch()
    _validated(session, driver, *_suite("samebits_vulkan:KomputeBackend", "kompute"))
    _validated(session, driver, "pytest", "-q", "-s", "packages/vulkan/tests/test_kompute.py")


@nox.session
def shaders(session: nox.Session) -> None:
    """Compiles the Vulkan package's GLSL to the SPIR-V that it ships."""
    _install(session, packages=VULKAN_PACKAGES)
    driver = lavapipe.from_conda(DOWNLOADS)
    if driver is None:
        session.error("the pinned glslang comes from conda-forge; install micromamba")
    session.run("python", "-m", "samebits_vulkan.build", env=driver.environment())


@nox.session
def lint(session: nox.Session) -> None:
    """ruff on all code, and mypy on the source."""
    _install(session, *CHECKERS)
    _lint(session)


@nox.session
def conformance(session: nox.Session) -> None:
    """The suite on all that needs no GPU. Arguments go to samebits-conformance instead."""
    _install(session)
    if session.posargs:
        session.run("samebits-conformance", *session.posargs, env=_some_driver(session))
    else:
        _conformance(session)


@nox.session
def demo(session: nox.Session) -> None:
    """Real layers of SmolLM2-135M on every available backend, side by side."""
    _install(session)
    session.run("samebits", "demo", *session.posargs, env=_some_driver(session))


@nox.session
def bench(session: nox.Session) -> None:
    """Times the kernels beside their peers, into build/bench. Needs an NVIDIA GPU."""
    _install(session, "matplotlib", "bitsandbytes", "humming-kernels", "gemlite")
    results = "build/bench/results.json"
    session.run(
        "python", "benchmarks/bench.py", "--jobs", JOBS, *session.posargs, "--output", results
    )
    session.run("python", "benchmarks/report.py", results, "build/bench/performance.md")
    if not session.posargs:
        session.run("python", "benchmarks/first_call.py")
        session.run("python", "benchmarks/memory.py")
