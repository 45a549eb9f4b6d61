"""Runs one case on one backend."""

import functools
import itertools
import traceback
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import samebits as sb
from samebits.arrays import HostArray
from samebits.backend import Backend, adapters, registry, tasks
from samebits.backend.request import PRODUCTS
from samebits_conformance import compare, digests, execute, graphs
from samebits_conformance.case import Case, Problem, Program, Refusal, Violation
from samebits_conformance.guard import GUARD_BYTES, POISONS, GuardedBackend

Status = Literal["passed", "failed", "unsupported", "not run"]


@dataclass(frozen=True)
class Outcome:
    name: str
    status: Status
    detail: str = ""
    ran: bool = False
    """Whether one of the backend's plans was run."""


def run_case(case: Case, backend: Backend, guard_bytes: int = GUARD_BYTES) -> Outcome:
    if case.needs_gpu and not registry.devices(backend)[0].is_accelerator:
        return Outcome(case.name, "not run", "needs a GPU")
    if case.op not in tasks.OPERATIONS and adapters.is_version_1(backend):
        return Outcome(case.name, "not run", "needs version 2 of the backend interface")
    guards: list[GuardedBackend] = []
    try:
        problem = case.build()
        if isinstance(problem, Program):
            fault = _check_program(case, problem, backend)
            return Outcome(case.name, "failed" if fault else "passed", fault or "", ran=True)
        if isinstance(problem, Refusal):
            fault = _check_refusal(problem, GuardedBackend(backend, POISONS[0], guard_bytes))
        else:
            fault = None
            for label, variant, poison in _runs(case, backend, guard_bytes):
                guards.append(GuardedBackend(variant, poison, guard_bytes))
                if not fault and (found := _check(case, problem, guards[-1])):
                    fault = f"{found}{label}"
    except sb.UnsupportedError as error:
        return Outcome(case.name, "unsupported", str(error))
    except graphs.LibraryMissing as error:
        return Outcome(case.name, "not run", str(error))
    except Exception:
        fault = traceback.format_exc(limit=-3)
    ran = case.needs_gpu or any(guarded.launches for guarded in guards)
    return Outcome(case.name, "failed" if fault else "passed", fault or "", ran)


@functools.lru_cache(maxsize=64)
def variants(backend: Backend, op: str) -> Mapping[str, Backend]:
    """Copies that each force one path. They are cached, since each is probed and plans anew."""
    if adapters.is_version_1(backend):
        return backend.variants() if op == "matmul" else {}
    together = PRODUCTS if op == "matmul" else (op,)
    return {path: backend.forcing(path, *together) for path in backend.paths(op)}


def _runs(case: Case, backend: Backend, guard_bytes: int) -> list[tuple[str, Backend, int]]:
    """The backend and its variants, with the poisons in turn, so that each is used."""
    backends = [("", backend)]
    if case.on_every_variant:
        backends += [(f" (variant {n})", each) for n, each in variants(backend, case.op).items()]
    if len(backends) == 1 and guard_bytes and not case.needs_gpu:
        backends *= len(POISONS)
    return [(*each, poison) for each, poison in zip(backends, itertools.cycle(POISONS))]


def _check(case: Case, problem: Problem, guarded: GuardedBackend) -> str | None:
    """The frozen digest decides. The reference only runs to say where a result differs."""
    if not case.needs_gpu:
        try:
            results = execute.execute(problem, guarded)
            if fault := guarded.damage():
                return fault
        except Violation as violation:
            return str(violation)
        finally:
            guarded.release()
        if digests.digest(problem, results) == digests.frozen().get(case.name):
            return compare.difference(results, problem.known)
    expected = execute.expected(problem)
    if fault := check_reference(case, problem, expected):
        return fault
    if case.needs_gpu:
        return check_problem(problem, expected, guarded)
    return compare.difference(results, expected)


def _check_program(case: Case, program: Program, backend: Backend) -> str | None:
    try:
        results = program.run(backend)
    except Violation as violation:
        return str(violation)
    if digests.digest(program, results) == digests.frozen().get(case.name):
        return None
    expected = execute.expected(program)
    return check_reference(case, program, expected) or compare.difference(results, expected)


def check_reference(
    case: Case, problem: Problem | Program, expected: dict[str, HostArray]
) -> str | None:
    if isinstance(problem, Problem) and (found := compare.difference(expected, problem.known)):
        return f"the reference misses the known answer: {found}"
    frozen, current = digests.frozen().get(case.name), digests.digest(problem, expected)
    if frozen is None:
        return "the case has no frozen digest; add it with --freeze"
    if frozen != current:
        return f"the spec or the reference has moved: digest {current}, frozen {frozen}"
    return None


def check_problem(
    problem: Problem, expected: dict[str, HostArray], guarded: GuardedBackend
) -> str | None:
    """What the backend does wrong on this problem, if anything."""
    try:
        if problem.graph is not None:
            return compare.difference(graphs.execute_in_graph(problem, guarded.inner), expected)
        if problem.repeat is not None:
            results = execute.execute_repeated(problem, guarded)
            return guarded.damage() or compare.periodic_difference(guarded, results, expected)
        results = execute.execute(problem, guarded)
        return guarded.damage() or compare.difference(results, expected)
    except Violation as violation:
        return str(violation)
    finally:
        guarded.release()


def _check_refusal(refusal: Refusal, guarded: GuardedBackend) -> str | None:
    try:
        refusal.attempt(guarded)
    except refusal.error as error:
        if refusal.mentions not in str(error):
            return f"the refusal does not mention {refusal.mentions!r}: {error}"
        return "a kernel ran before the refusal" if guarded.launches else None
    return f"the call was not refused with {refusal.error.__name__}"
