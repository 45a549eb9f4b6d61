"""Hashes what each backend would compile and launch on an H200, for each subject of the suite.

Nothing is compiled or run. Comments, and code that a kernel does not reach, have no part in a hash.
"""

import collections
import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

import samebits as sb
from samebits import arrays, spec
from samebits.arrays import Array, dtypes
from samebits.backend import Buffers, Device, Extent, Layout, Place, Request, Tiling, Workspace
from samebits.backend.collected import CollectedBackend, Run
from samebits.folding.weight import Folded
from samebits.ops.call import Call
from samebits.ops.fold import FoldedWeight
from samebits_conformance import all_cases, execute, runner
from samebits_conformance.case import Case, Problem, Program
from samebits_conformance.cases import building
from samebits_conformance.guard import GuardedBackend
from tools.fingerprints import of_cuda, of_triton, of_vulkan

_PLANNERS = {"samebits_cuda": of_cuda, "samebits_triton": of_triton, "samebits_vulkan": of_vulkan}
# No case is large enough to reach what the tuning does for a model's layers.
_LAYER, _TOKENS = (4096, 4096), (1, 16, 64, 512, 4096)
_EXPERTS = (128, 768, 4096)


class _Hashing(CollectedBackend):
    """Plans with a GPU backend's planners. Running a plan only lists a hash of its launches."""

    name = "hashing"

    def __init__(self, planner: Any) -> None:
        self._planner, self._package = planner, planner.PACKAGE
        self.hashes: list[str] = []

    def probe(self) -> Sequence[Device]:
        return [Device(arrays.HOST, "no device")]

    def alloc(self, extent: Extent, place: Place) -> Array:
        return np.zeros(extent.shape, dtypes.numpy_dtype(extent.dtype))

    def _default_device(self) -> Any:
        return self._planner.DEVICE

    def _bind(self, function: Callable[..., Any], request: Request, work: Workspace) -> Run | None:
        if (launches := self._planner.launches(function, request, work)) is None:
            return None
        text = _hash([*launches, repr(work.extents), repr(work.prepared)])

        def run(buffers: Buffers) -> None:
            self.hashes.append(text)
            # Whether a model folds a weight depends on its values, so none is left to chance.
            for name in request.layout.planes if request.op == "quantize" else ():
                if name in buffers:
                    buffers[name][...] = 0

        return run


def text(cases: Iterable[Case] | None = None) -> str:
    backends = {package: _Hashing(planner) for package, planner in _PLANNERS.items()}
    found: dict[str, Any] = {package: collections.defaultdict(list) for package in backends}
    for subject, run in _calls(all_cases().values() if cases is None else cases):
        for package, backend in backends.items():
            run(backend)
            found[package][subject] += backend.hashes
            backend.hashes.clear()
    packages = {
        package: {subject: _hash(hashes)[:12] for subject, hashes in sorted(subjects.items())}
        for package, subjects in found.items()
    }
    return json.dumps({"made_by": "python3 run.py generate", "packages": packages}, indent=1) + "\n"


def _hash(texts: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(texts).encode()).hexdigest()


def _calls(cases: Iterable[Case]) -> Iterator[tuple[str, Callable[[_Hashing], object]]]:
    subjects = {}
    for case in cases:
        if isinstance(problem := None if case.needs_gpu else case.build(), Program):
            yield case.subject, problem.run
        elif isinstance(problem, Problem):
            subjects[case.subject] = case.op
            yield case.subject, lambda backend: _run_case(case, problem, backend)  # noqa: B023
        else:  # A subject that is only ever refused has a fingerprint too.
            yield case.subject, lambda _: None
    for subject, op in subjects.items():
        if format := spec.load().formats.get(subject.partition(":")[2]):
            yield subject, lambda backend: _run_layer(op, format, backend)  # noqa: B023


def _run_case(case: Case, problem: Problem, backend: _Hashing) -> None:
    forced = runner.variants(backend, case.op).values() if case.on_every_variant else ()
    for each in (backend, *forced):
        execute.execute(problem, GuardedBackend(each, 0, guard_bytes=0))


def _run_layer(op: str, format: spec.Format, backend: _Hashing) -> None:
    layout = Layout.of(building.default(format), _LAYER)
    planes = {name: backend.alloc(extent, arrays.NUMPY) for name, extent in layout.planes.items()}
    w, x = sb.QuantizedTensor(layout, "bfloat16", planes), np.zeros(_LAYER, np.float16)
    if op == "quantize":
        sb.quantize(x, format.name, backend=backend)
    elif op == "dequantize":
        sb.dequantize(w, backend=backend)
    for tokens in _TOKENS if op == "matmul" else ():
        sb.matmul(x[:tokens], w, backend=backend)
    if op in ("folded_matmul", "grouped_matmul") and format.folds:
        _run_folded(op, w, x, backend)


def _run_folded(op: str, w: sb.QuantizedTensor, x: Array, backend: _Hashing) -> None:
    """Its tiles are zeros, since folding so large a weight would only take time."""
    shape = _EXPERTS if op == "grouped_matmul" else w.shape
    w = sb.QuantizedTensor(layout := Layout.of(w.layout.encoding, shape), w.dtype, w.planes)
    buffers = (call := Call(backend, {})).alloc_all(Tiling.of(layout).extents(shape))
    folded = FoldedWeight(w, call, Folded(buffers, {}, np.empty(0)))
    for tokens in _TOKENS:
        if op == "folded_matmul":
            sb.matmul(x[:tokens], folded)
        else:
            sb.grouped_matmul(x[:tokens], folded, np.zeros((tokens, 8), np.int32))
