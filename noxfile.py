"""Every task of the project. `python3 run.py SESSION` runs one without nox installed."""

import hashlib
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import nox

nox.options.default_venv_backend = "venv"
nox.options.reuse_venv = "yes"
nox.options.sessions = ["tests"]

ROOT = Path(__file__).parent
sys.path.insert(0, str(ROOT))

from tools import debian, distributions, kompute, lavapipe, quick, workers  # noqa: E402

DOWNLOADS = ROOT / ".nox" / "vulkan"
RUN_WITHOUT_GPU = ("triton", "vulkan", "cpu", "reference")
CPU_PACKAGES = ("packages/core", "packages/cpu", "conformance")
VULKAN_PACKAGES = ("packages/core", "packages/vulkan", "conformance")
PACKAGES = (
    *("packages/core[demo]", "packages/triton[interpreter]", "packages/cuda[cuda13]"),
    *("packages/vulkan", "packages/cpu", "conformance"),
)
# The two extras of the CUDA package cannot share an environment. This one has no torch either.
CUDA12_PACKAGES = ("packages/core", "packages/cuda[cuda12]", "conformance")
REPORTS = "build/conformance"
COMPILED = {"SAMEBITS_COMPILE_REPORT": REPORTS}
CHECKERS = ("ruff", "mypy", "types-PyYAML", "nox", "hatchling")
TESTERS = (
    *("pytest", "pytest-xdist", "hypothesis", "jsonschema", "build"),
    *("peft", "diffusers", "sentencepiece", "constriction"),
    *("bitsandbytes", "gguf", "transformers", "accelerate", "compressed-tensors", "torchao"),
)
WRITERS = ("mkdocs", "mkdocs-material", "matplotlib")
MKDOCS = ("python", "-m", "mkdocs")
SITE_PATH = {"PYTHONPATH": str(ROOT / "benchmarks")}
# By report, for `tests`: a percentage of the cases, and more options. A sample of 0 has a case of
# every rule. lavapipe takes a second to compile one, so the three Vulkan runs divide them.
Samples = dict[str, tuple[str, ...]]
SAMPLES: Samples = {
    "cpu": ("25",),
    "triton": ("0",),
    "vulkan-conda-forge": ("0", "--shard", "1/2"),
    "vulkan-debian": ("0", "--shard", "2/4"),
    "kompute": ("0", "--shard", "4/4"),
}
GPU_PACKAGES = ("packages/cuda", "packages/triton", "packages/vulkan")
NOT_SLOW = ("-m", "not slow")
# `tests` compiles for each GPU once: for Hopper under CUDA 13, and for older ones under CUDA 12.
_COMPILING = "packages/cuda/tests/test_kernels.py::test_every_kernel_compiles_to_exact_arithmetic"
NOT_OLDER = tuple(f"--deselect={_COMPILING}[{each}]" for each in (75, 80))
NOT_HOPPER = f"--deselect={_COMPILING}[90]"
_MOST_OUTPUT = 20_000


def _missing_stamp(session: nox.Session, *wanted: object) -> Path | None:
    """None if the environment holds what is wanted, or else the stamp to touch once it does."""
    manifests = [ROOT / "constraints.txt", *ROOT.glob("packages/*/pyproject.toml")]
    text = repr((wanted, [path.read_text() for path in sorted(manifests)]))
    stamp = Path(session.virtualenv.location) / hashlib.sha256(text.encode()).hexdigest()[:16]
    return None if stamp.exists() else stamp


def _install(session: nox.Session, *tools: str, packages: tuple[str, ...] = PACKAGES) -> None:
    """Does nothing if the environment is up to date, so that a second run needs no network."""
    session.env["PYTHONDONTWRITEBYTECODE"] = ""
    if stamp := _missing_stamp(session, packages, tools):
        editable = [word for package in packages for word in ("-e", package)]
        # Most of torch and transformers is never imported, and Python compiles the rest on use.
        session.install("--no-compile", "-c", "constraints.txt", *editable, *tools)
        stamp.touch()


def _software_drivers(session: nox.Session) -> dict[str, lavapipe.Driver]:
    drivers = lavapipe.fetch_all(DOWNLOADS)
    if not drivers:
        session.error(
            "lavapipe can be had from neither apt-get nor conda-forge; install micromamba"
        )
    return drivers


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


def _run(session: nox.Session, *command: str, env: dict[str, str] | None = None) -> str:
    """Prints the output in one piece, since other commands may be running."""
    output = str(session.run(*command, env=env, silent=True))
    print(output[-_MOST_OUTPUT:], end="", flush=True)
    return output


def _validated(session: nox.Session, driver: lavapipe.Driver, *command: str) -> None:
    """Runs a command under the validation layers, and fails on any message of theirs."""
    canary = session.run(
        "python", "-c", lavapipe.CANARY, env=driver.validating(), silent=True, log=False
    )
    if not lavapipe.MESSAGE.search(str(canary)):
        session.error(f"the validation layers did not notice a planted fault:\n{canary}")
    output = _run(session, *command, env=driver.validating())
    if found := lavapipe.MESSAGE.search(output):
        session.error(f"the validation layers say: {output[found.start() :][:_MOST_OUTPUT]}")


def _suite(backend: str, report: str, *sample: str) -> tuple[str, ...]:
    options = ("--complete", "--jobs", str(workers.WIDTH), "--report", f"{REPORTS}/{report}.json")
    return "samebits-conformance", "--backend", backend, "--sample", *(sample or ["100"]), *options


def _suites(session: nox.Session, backend: str, samples: Samples) -> dict[str, workers.Job]:
    """By the name of the report. Vulkan has one for each driver, the newest first."""
    if backend != "vulkan":
        return {
            backend: partial(_run, session, *_suite(backend, backend, *samples.get(backend, ())))
        }
    drivers = {f"vulkan-{name}": each for name, each in _software_drivers(session).items()}
    return {
        report: partial(
            _validated, session, driver, *_suite(backend, report, *samples.get(report, ()))
        )
        for report, driver in reversed(drivers.items())
    }


def _other_session(session: nox.Session, name: str, *arguments: str) -> dict[str, workers.Job]:
    command = (sys.executable, "-m", "nox", "-f", __file__, "-s", name, "--", *arguments)
    return {name: lambda: print(session.run(*command, silent=True, external=True), flush=True)}


def _pytest(*arguments: str) -> tuple[str, ...]:
    # A few tests compile for minutes, and would otherwise queue up on one worker.
    spread = ("-n", str(workers.WIDTH), "--dist", "worksteal") if workers.WIDTH > 1 else ()
    return "pytest", "-q", *spread, *arguments


def _lint(session: nox.Session) -> None:
    _run(session, "ruff", "check", ".")
    _run(session, "ruff", "format", "--check", ".")
    _run(session, "mypy")


@nox.session
def tests(session: nox.Session) -> None:
    """All that CI checks: lint, types, conformance, unit tests, compiling the kernels, the docs."""
    _check_all(session, SAMPLES, *NOT_SLOW, *NOT_OLDER)


@nox.session
def everything(session: nox.Session) -> None:
    """`tests` with every case on every driver, and with the slow tests."""
    _check_all(session, {})
    session.notify("arm", [])
    session.notify("asan", [])


@nox.session(name="quick")
def what_changed(session: nox.Session) -> None:
    """Lint, and a share of the checks of what has changed since a commit, by default HEAD."""
    session.env.update(workers.ONE_THREAD)
    _install(session, *CHECKERS, *TESTERS, *WRITERS)
    files, backends = quick.checks(quick.changed(session.posargs[0] if session.posargs else "HEAD"))
    driver = [*_software_drivers(session).values()][-1].environment()
    commands = {name: _suite(name, f"quick-{name}", "0") for name in backends}
    commands |= {"pytest": _pytest(*NOT_SLOW, *files)} if files else {}
    with workers.Workers() as pool:
        jobs = {name: partial(_run, session, *each, env=driver) for name, each in commands.items()}
        pool.start({**jobs, "lint": partial(_lint, session)})


def _check_all(session: nox.Session, samples: Samples, *selection: str) -> None:
    session.env.update(workers.ONE_THREAD)
    with workers.Workers() as pool:
        (installed,) = pool.start(
            {"install": partial(_install, session, *CHECKERS, *TESTERS, *WRITERS)}
        )
        newest = [*_software_drivers(session).values()][-1]
        pool.start(_other_session(session, "kompute", *samples.get("kompute", ())))
        installed.result()
        # In one job, they would outlast all the others together.
        halves = {
            "pytest-gpus": GPU_PACKAGES,
            "pytest": tuple(f"--ignore={folder}" for folder in GPU_PACKAGES),
        }
        chosen = {"pytest": tuple(session.posargs)} if session.posargs else halves
        variables = COMPILED | newest.environment()
        # After the one that fails soonest, the longest go first, so that the workers end together.
        pool.start(
            {"lint": partial(_lint, session)}
            | {
                name: partial(_run, session, *_pytest(*selection, *tests), env=variables)
                for name, tests in chosen.items()
            }
            | _suites(session, "vulkan", samples)
            | _suites(session, "triton", samples)
            | _suites(session, "cpu", samples)
            | _other_session(session, "cuda12", *[NOT_HOPPER] * bool(samples))
            | _suites(session, "reference", samples)
            | {"docs": partial(_run, session, *MKDOCS, "build", env=SITE_PATH)}
        )


@nox.session
def cuda12(session: nox.Session) -> None:
    """The CUDA package's tests under its other extra. `tests` runs this too."""
    _install(session, "pytest", "pytest-xdist", packages=CUDA12_PACKAGES)
    session.run(*_pytest("packages/cuda", *session.posargs), env=COMPILED)


@nox.session(name="kompute")
def kompute_runtime(session: nox.Session) -> None:
    """Conformance and the tests of the Vulkan package's other runtime. An argument is a sample."""
    # Kompute has no float controls, and the newest driver makes the most of that freedom.
    drivers = list(_software_drivers(session).values())
    oldest, driver = drivers[0], drivers[-1]
    _install(session, "pytest", *kompute.BUILD_PACKAGES, packages=VULKAN_PACKAGES)
    if stamp := _missing_stamp(session, "kp"):
        environment = kompute.build_environment(Path(session.bin) / "python", oldest)
        session.install("-c", "constraints.txt", "--no-build-isolation", "kp", env=environment)
        stamp.touch()
    suite = _suite("samebits_vulkan:KomputeBackend", "kompute", *session.posargs)
    _validated(session, driver, *suite)
    example = "tools/tests/test_examples.py::test_the_examples_run[docs/vulkan.md]"
    _validated(
        session, driver, "pytest", "-q", "-s", "packages/vulkan/tests/test_kompute.py", example
    )


@nox.session
def arm(session: nox.Session) -> None:
    """Conformance of the CPU backend's ARM kernels, in Debian's QEMU. An argument is a sample."""
    _install(session, packages=CPU_PACKAGES)
    if not (root := ROOT / ".nox" / "qemu").joinpath("usr").exists():
        debian.unpack(root, ("qemu-user", "libc6-arm64-cross"))
    found = {"SAMEBITS_QEMU_ROOT": str(root), "LD_LIBRARY_PATH": str(debian.libraries(root))}
    _cpu_variant(session, "emulated:ArmBackend", "cpu-arm", found)


@nox.session
def asan(session: nox.Session) -> None:
    """Conformance of the CPU backend under AddressSanitizer. An argument is a sample."""
    _install(session, packages=CPU_PACKAGES)
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    # Python frees little when it exits. The suite's own guards would hide a buffer's ends.
    loaded = {"LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0"}
    _cpu_variant(session, "sanitized:SanitizedBackend", "cpu-asan", loaded, "--no-guards")


def _cpu_variant(
    session: nox.Session, backend: str, report: str, variables: dict[str, str], *options: str
) -> None:
    command = _suite(f"tools.cpu.{backend}", report, *session.posargs)
    session.run(*command, *options, env={"PYTHONPATH": str(ROOT), **variables})


@nox.session
def shaders(session: nox.Session) -> None:
    """Compiles the Vulkan package's GLSL to the SPIR-V that it ships."""
    _install(session, packages=VULKAN_PACKAGES)
    _build_shaders(session)


@nox.session
def generate(session: nox.Session) -> None:
    """Renews the files that are made from others: the SPIR-V, the schema and the fingerprints."""
    _install(session)
    _build_shaders(session)
    session.run("python", "-m", "tools.schema")
    session.run("python", "-m", "tools.fingerprints")


def _build_shaders(session: nox.Session) -> None:
    driver = lavapipe.from_conda(DOWNLOADS)
    if driver is None:
        session.error("the pinned glslang comes from conda-forge; install micromamba")
    session.run("python", "-m", "samebits_vulkan.build", env=driver.environment())


@nox.session
def lint(session: nox.Session) -> None:
    """ruff on all code, and mypy on the source."""
    _install(session, *CHECKERS, *WRITERS, "peft")
    _lint(session)


@nox.session
def conformance(session: nox.Session) -> None:
    """The suite without a GPU, on the backends named or on all. Options go to its command."""
    _install(session)
    if not set(session.posargs) <= set(RUN_WITHOUT_GPU):
        session.run("samebits-conformance", *session.posargs, env=_some_driver(session))
        return
    session.env.update(workers.ONE_THREAD)
    with workers.Workers() as pool:
        for backend in session.posargs or RUN_WITHOUT_GPU:
            pool.start(_suites(session, backend, {}))


@nox.session
def gpu(session: nox.Session) -> None:
    """The suite, the sanitizers and the unit tests on an NVIDIA GPU, with reports in build/gpu."""
    _install(session, *TESTERS, *WRITERS, "hatchling")
    (ROOT / "build/gpu").mkdir(parents=True, exist_ok=True)
    for backend in ("triton", "cuda", "vulkan"):
        sanitizers = {"triton": ["memcheck"], "cuda": ["memcheck", "racecheck"]}
        checks = ["suite", *sanitizers.get(backend, [])]
        session.run("conformance/gpu_checks.sh", backend, "build/gpu", *checks, external=True)
    session.run(*_pytest(*session.posargs))


@nox.session
def docs(session: nox.Session) -> None:
    """Builds the site in build/site, and fails on any warning. `docs serve` serves it instead."""
    _install(session, *WRITERS, packages=("packages/core", "conformance"))
    session.run(*MKDOCS, *(session.posargs or ["build"]), env=SITE_PATH)


def _build(session: nox.Session) -> None:
    _install(session, "build", packages=())
    shutil.rmtree(ROOT / "dist", ignore_errors=True)
    for folder in distributions.FOLDERS.values():
        # It makes the wheel from the sdist, which proves that one whole.
        session.run("python", "-m", "build", "--outdir", "dist", folder, silent=True)


@nox.session
def packages(session: nox.Session) -> None:
    """Installs each backend in fresh environments, in every way, and generates text there."""
    _build(session)
    driver = [*_software_drivers(session).values()][-1]
    command = ("python", "-m", "tools.installs", "dist", *session.posargs)
    session.run(*command, env=driver.environment())


@nox.session
def release(session: nox.Session) -> None:
    """Builds every wheel and sdist in dist. An argument is the tag, which must be the version's."""
    _build(session)
    versions = {wheel.name.split("-")[1] for wheel in (ROOT / "dist").glob("*.whl")}
    if len(versions | {tag.removeprefix("v") for tag in session.posargs}) != 1:
        session.error(f"the packages have {sorted(versions)}, and the tag is {session.posargs}")


@nox.session
def demo(session: nox.Session) -> None:
    """Text from SmolLM2 on the CPU, with a GPU's bits. `--layers` compares every backend."""
    if session.posargs:
        _install(session)
        session.run("samebits", "demo", *session.posargs, env=_some_driver(session))
    else:
        _install(session, packages=("packages/core[demo]", "packages/cpu"))
        session.run("samebits", "demo")


@nox.session
def bench(session: nox.Session) -> None:
    """Times the kernels beside their peers, into build/bench. Needs an NVIDIA GPU."""
    peers = ("bitsandbytes", "humming-kernels", "gemlite")
    _install(session, "matplotlib", "transformers", "accelerate", "peft", *peers)
    results = "build/bench/results.json"
    options = ("--jobs", str(workers.CORES), *session.posargs, "--output", results)
    session.run("python", "benchmarks/bench.py", *options)
    if not session.posargs:
        session.run("python", "benchmarks/first_call.py", "--output", "build/bench/first-call.json")
        session.run("python", "benchmarks/memory.py", "--output", "build/bench/memory.json")
        session.run("python", "benchmarks/model.py")
        session.run("python", "benchmarks/decode.py", "--output", "build/bench/decode.json")
    session.run("python", "benchmarks/report.py", "build/bench")
