"""Writes cases as plain files, for kernels in other languages. See docs/conformance.md."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import samebits as sb
from samebits import arrays, spec
from samebits.arrays import HostArray
from samebits_conformance import digests, execute, rules, runner
from samebits_conformance.case import Case, Problem

EXPORT_VERSION = 1


def export(cases: Sequence[Case], folder: Path) -> int:
    """Gives the number of cases written. The index comes last, so it marks a complete export."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise sb.ArgumentError(f"{folder} exists and is not an empty folder; nothing was written")
    folder.mkdir(parents=True, exist_ok=True)
    entries = []
    for case in cases:
        problem = case.build()
        # The others are about this library's own interface, not about bytes.
        if not isinstance(problem, Problem) or problem.op == "prepare" or case.needs_gpu:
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
