"""Writes cases as plain files, for kernels in other languages. See docs/vectors.md."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import samebits as sb
from samebits import arrays, spec
from samebits.arrays import HostArray
from samebits_conformance import digests, execute, rules, runner
from samebits_conformance.case import Case, Problem, Program, Refusal

EXPORT_VERSION = 1


def export(
    cases: Sequence[Case], folder: Path, *, on_skip: Callable[[str], object] = lambda _: None
) -> int:
    """Gives the number of cases written. The index comes last, so it marks a complete export.

    `on_skip` takes the reason for each case that is left out.
    """
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise sb.ArgumentError(f"{folder} exists and is not an empty folder; nothing was written")
    folder.mkdir(parents=True, exist_ok=True)
    entries = []
    for case in cases:
        if isinstance(problem := _problem_or_reason(case), str):
            on_skip(problem)
            continue
        expected = execute.expected(problem)
        if fault := runner.check_reference(case, problem, expected):
            raise sb.SpecError(f"{case.name}: {fault}")
        directory = folder / re.sub("[:;]", ",", case.name)
        directory.mkdir()
        entries.append(
            {
                "name": case.name,
                **_describe(problem),
                "rules": rules.rules_of(case.name),
                "inputs": _write(directory, "input", digests.inputs(problem)),
                "expected": _write(directory, "expected", expected),
            }
        )
    index = {"export_version": EXPORT_VERSION, "spec_hash": spec.load().digest, "cases": entries}
    (folder / "index.json").write_text(json.dumps(index, indent=1) + "\n", encoding="utf-8")
    return len(entries)


def _problem_or_reason(case: Case) -> Problem | str:
    """Only a case that is about the bytes of one call has a vector."""
    if case.needs_gpu:
        return "cases that need a GPU"
    match case.build():
        case Refusal():
            return "cases that test a refusal of bad input"
        case Program():
            return "cases that run a whole model"
        case Problem(op="prepare"):
            return "cases that test a round trip through prepare"
        case problem:
            return problem


def _describe(problem: Problem) -> dict[str, Any]:
    params = {n: v for n, v in problem.arguments.items() if n in problem.operation.attributes}
    if problem.operation.namespace or problem.op == "fold_activations":
        return {"op": problem.op, "params": params}
    tensor: Any = problem.x if problem.w is None else problem.w
    encoding = problem.encoding or tensor.layout.encoding
    described: dict[str, Any] = {"op": problem.op, "format": encoding.format.name}
    if params:
        described["attributes"] = params
    if problem.cut is not None:
        described |= {"op": "slice_sums", "k": problem.cut.k, "slices": list(problem.cut.slices)}
    return described | {"params": dict(encoding.params), "shape": list(tensor.shape)}


def _write(directory: Path, role: str, named: Mapping[str, HostArray]) -> dict[str, Any]:
    described = {}
    for name, array in named.items():
        path = directory / f"{role}.{name}.bin"
        path.write_bytes(array.tobytes())
        file = f"{directory.name}/{path.name}"
        described[name] = {"file": file, "dtype": arrays.dtype(array), "shape": list(array.shape)}
    return described
