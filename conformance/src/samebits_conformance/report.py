"""The JSON report of a run."""

import collections
import datetime
import hashlib
import inspect
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import samebits as sb
from samebits import spec
from samebits.backend import Backend, registry
from samebits_conformance import digests, fingerprints, rules, runner
from samebits_conformance.cases import all_cases
from samebits_conformance.runner import Outcome

REPORT_VERSION = 1


def source_digest(backend: Backend) -> str:
    """SHA-256 of the package that defines the backend, or of its module if it has no package.

    That is the outermost package, since a backend's kernels may lie beside its subpackage. Of core
    it is only the reference.
    """
    module = Path(inspect.getfile(type(backend)))
    core = Path(inspect.getfile(sb)).parent
    packages = list(
        itertools.takewhile(lambda p: p != core and (p / "__init__.py").exists(), module.parents)
    )
    return folder_digest(packages[-1]) if packages else _digest(module.parent, [module])


def folder_digest(folder: Path) -> str:
    return _digest(folder, sorted(folder.rglob("*")))


def _digest(folder: Path, paths: Sequence[Path]) -> str:
    hasher = hashlib.sha256()
    for path in paths:
        if path.is_file() and "__pycache__" not in path.parts:
            hasher.update(path.relative_to(folder).as_posix().encode() + b"\n")
            hasher.update(path.read_bytes().replace(b"\r\n", b"\n"))
    return hasher.hexdigest()


def updated(
    old: dict[str, Any], backend: Backend, outcomes: Sequence[Outcome], run: dict[str, Any]
) -> dict[str, Any]:
    """A report that keeps what `old` says of each subject that has not run and has no new case."""
    new = build(backend, outcomes, run)
    if any(old.get(key) != new[key] for key in ("backend", "device", "guard_bytes")):
        raise sb.ArgumentError("the report to update is of another backend, device or guard")
    cases, again = all_cases().values(), new["by_operation_and_format"]
    sizes = collections.Counter(case.subject for case in cases)
    kept = {
        subject: old.get("fingerprints", {}).get(subject)
        for subject, counts in old["by_operation_and_format"].items()
        if subject not in again and sum(counts.values()) == sizes[subject]
    }
    earlier = (
        Outcome(case.name, *old["not_passed"].get(case.name, "passed").split(": ", 1))
        for case in cases
        if case.subject in kept
    )
    patterns = old["patterns"] and [*old["patterns"], *run["patterns"]]
    merged = build(backend, [*earlier, *outcomes], run | {"patterns": patterns})
    return merged | {"fingerprints": {**new["fingerprints"], **kept}}


def build(backend: Backend, outcomes: Sequence[Outcome], run: dict[str, Any]) -> dict[str, Any]:
    """`run` says how the cases were chosen and guarded."""
    device = registry.devices(backend)[0]
    table: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for outcome in outcomes:
        table[":".join(outcome.name.split(":")[:2])][outcome.status] += 1
    passed = [outcome.name for outcome in outcomes if outcome.status == "passed"]
    checked = {rule for name in passed for rule in rules.rules_of(name)}
    results = "".join(f"{digests.frozen().get(name)} {name}\n" for name in sorted(passed))
    return {
        "report_version": REPORT_VERSION,
        "date": datetime.datetime.now(datetime.UTC).date().isoformat(),
        "samebits": sb.__version__,
        "backend": backend.name,
        "variants": list(runner.variants(backend, "matmul")),
        "spec_hash": spec.load().digest,
        "kernel_source_hash": source_digest(backend),
        "device": device.name,
        "driver": device.driver,
        "emulated": device.emulated,
        **run,
        "counts": dict(collections.Counter(outcome.status for outcome in outcomes)),
        "passed_digest": hashlib.sha256(results.encode()).hexdigest(),
        "rules_not_checked": sorted(spec.load().rules.keys() - checked),
        "by_operation_and_format": {name: dict(counts) for name, counts in sorted(table.items())},
        "fingerprints": fingerprints.of(backend),
        "not_passed": {o.name: f"{o.status}: {o.detail}" for o in outcomes if o.status != "passed"},
    }
