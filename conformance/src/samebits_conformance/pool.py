"""Runs cases in order, in this process or in several."""

import concurrent.futures
import functools
import importlib
import multiprocessing
import os
import pkgutil
import sys
from collections.abc import Iterator, Sequence

from samebits.backend import Backend, registry
from samebits_conformance.case import Case
from samebits_conformance.cases import all_cases
from samebits_conformance.runner import Outcome, run_case

# A huge case takes about 15 GB of device memory.
_MOST_HUGE_AT_ONCE = 4
# Neighbouring cases need the same kernels, which one process should compile and not several.
_MOST_NEIGHBOURS = 32


@functools.cache
def load_backend(name: str) -> Backend:
    """A registered backend, or `module:Class` for one that is not installed."""
    if ":" not in name:
        return registry.get_backend(name)
    return registry.instantiate(name, lambda: pkgutil.resolve_name(name))


def run_all(cases: Sequence[Case], backend: str, guard_bytes: int, jobs: int) -> Iterator[Outcome]:
    if jobs == 1:
        yield from (_run_named(case.name, backend, guard_bytes) for case in cases)
        return
    # The processes already use every core.
    for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        os.environ.setdefault(variable, "1")
    ordinary = [case.name for case in cases if case.family != "huge"]
    huge = [case.name for case in cases if case.family == "huge"]
    together = max(min(len(ordinary) // (4 * jobs), _MOST_NEIGHBOURS), 1)
    for names, workers, step in (
        (ordinary, jobs, together),
        (huge, min(jobs, _MOST_HUGE_AT_ONCE), 1),
    ):
        context = multiprocessing.get_context("spawn")
        pool = concurrent.futures.ProcessPoolExecutor(workers, context)
        try:
            parts = [names[start : start + step] for start in range(0, len(names), step)]
            futures = [pool.submit(_run_part, part, backend, guard_bytes) for part in parts]
            for part, future in zip(parts, futures, strict=True):
                try:
                    yield from future.result()
                except concurrent.futures.BrokenExecutor:
                    died = "a worker process died; rerun with --jobs 1"
                    yield from (Outcome(name, "failed", died) for name in part)
        finally:
            pool.shutdown(cancel_futures=True)


def _run_part(names: Sequence[str], backend: str, guard_bytes: int) -> list[Outcome]:
    return [_run_named(name, backend, guard_bytes) for name in names]


def _run_named(name: str, backend: str, guard_bytes: int) -> Outcome:
    loaded = load_backend(backend)
    if not guard_bytes and loaded.frameworks[0] == "cupy":
        # A memory checker sees only whole allocations, and CuPy's pool would hand out parts.
        importlib.import_module("cupy").cuda.set_allocator(None)
    outcome = run_case(all_cases()[name], loaded, guard_bytes)
    if all_cases()[name].family == "huge" and outcome.ran:
        # The other workers need the gigabytes that this one's allocator would keep.
        if "torch" in sys.modules:
            sys.modules["torch"].cuda.empty_cache()
        if "cupy" in sys.modules:
            sys.modules["cupy"].get_default_memory_pool().free_all_blocks()
    return outcome
