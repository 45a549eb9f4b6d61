"""The `samebits-conformance` command."""

import argparse
import collections
import functools
import json
import shlex
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import samebits as sb
from samebits import spec
from samebits.backend import registry
from samebits_conformance import digests, execute, export, pool, report, rules, sampling
from samebits_conformance.case import Case, Refusal
from samebits_conformance.cases import all_cases, select
from samebits_conformance.guard import GUARD_BYTES
from samebits_conformance.runner import Outcome

_MOST_FAILURES_SHOWN = 25


def _shard(text: str) -> tuple[int, int]:
    index, count = map(int, text.split("/"))
    if not 1 <= index <= count:
        raise ValueError(text)
    return index, count


def _percent(text: str) -> int:
    if not 0 <= int(text) <= 100:
        raise ValueError(text)
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="samebits-conformance", description="Holds a backend to the bits of the samebits spec."
    )
    add = parser.add_argument
    add("patterns", nargs="*", metavar="PATTERN", help="case names, with * as a wildcard")
    add("--skip", action="append", default=[], metavar="PATTERN", help="leave these cases out")
    action = parser.add_mutually_exclusive_group(required=True).add_argument
    action("--backend", metavar="NAME", help="the backend to test: its name, or module:Class")
    action("--list", action="store_true", help="print the names of the cases")
    action("--export", type=Path, metavar="DIR", help="write inputs and expected bytes")
    action("--freeze", action="store_true", help="add the digests of new cases")
    add("--report", type=Path, metavar="FILE", help="write a JSON report")
    add("--update", type=Path, metavar="FILE", help="let the report keep the rest of this one")
    add("--jobs", type=int, default=1, metavar="N", help="run in N processes")
    text = "run every Nth case, from the Ith"
    add("--shard", type=_shard, default=(1, 1), metavar="I/N", help=text)
    text = "run about this share, and a case of every rule"
    add("--sample", type=_percent, default=100, metavar="PERCENT", help=text)
    add("--complete", action="store_true", help="fail on cases that the backend does not support")
    add("--gpu", action="store_true", help="fail unless the backend has a real GPU")
    add("--no-guards", action="store_true", help="allocate exact sizes, for a memory checker")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Exits with 0 if all is well, 1 if a case or a rule fails, and 2 if nothing could run."""
    parser = _parser()
    options = parser.parse_args(argv)
    if options.jobs < 1:
        parser.error(f"--jobs is {options.jobs}; expected at least 1")
    if options.update and not options.report:
        parser.error("--update needs --report, which may name the same file")
    try:
        index, count = options.shard
        selected = sampling.sample(select(options.patterns, options.skip), options.sample)
        cases = selected[index - 1 :: count]
        if not cases:
            raise sb.ArgumentError(f"shard {index}/{count} holds no case")
        if options.list:
            print("\n".join(case.name for case in cases))
        elif options.export:
            _export(cases, options.export)
        elif options.freeze:
            print(f"added {_freeze(cases)} digests to {digests.FILE}")
        else:
            return _run(cases, options)
    except (sb.Error, OSError, json.JSONDecodeError) as error:
        print(f"samebits-conformance: {error}", file=sys.stderr)
        return 2
    return 0


def _export(cases: Sequence[Case], folder: Path) -> None:
    reasons: list[str] = []
    print(f"wrote {export.export(cases, folder, on_skip=reasons.append)} cases to {folder}")
    if reasons:
        print(f"left out {len(reasons)} of the {len(cases)} selected:")
    for reason, count in collections.Counter(reasons).most_common():
        print(f"  {reason}: {count}")


def _freeze(cases: Sequence[Case]) -> int:
    problems = {case.name: case.build() for case in cases if case.name not in digests.frozen()}
    return digests.freeze(
        {
            name: digests.digest(problem, execute.expected(problem))
            for name, problem in problems.items()
            if not isinstance(problem, Refusal)
        }
    )


def _run(cases: Sequence[Case], options: argparse.Namespace) -> int:
    backend = pool.load_backend(options.backend)
    device = registry.devices(backend)[0]
    if options.gpu and not device.is_accelerator:
        raise sb.BackendUnavailableError(f"--gpu was given, but {backend.name} has {device.name}")
    old = options.update and json.loads(options.update.read_text("utf-8"))
    if options.report:
        options.report.parent.mkdir(parents=True, exist_ok=True)
    print(f"{backend.name} on {device.name} ({device.driver}): {len(cases)} cases", flush=True)

    failing = ("failed", "unsupported") if options.complete else ("failed",)
    guard_bytes = 0 if options.no_guards else GUARD_BYTES
    outcomes, failures, start = [], 0, time.monotonic()
    for outcome in pool.run_all(cases, options.backend, guard_bytes, options.jobs):
        outcomes.append(outcome)
        if len(outcomes) % max(len(cases) // 5 + 1, 20) == 0:
            print(f"  {len(outcomes)} cases in {time.monotonic() - start:.0f} s", flush=True)
        failures += outcome.status in failing
        if outcome.status in failing and failures <= _MOST_FAILURES_SHOWN:
            _show_failure(outcome, options.backend)

    problems = rules.uncovered(spec.load(), all_cases())
    problems += [f"frozen case {name} is gone" for name in digests.frozen().keys() - all_cases()]
    counts = collections.Counter(outcome.status for outcome in outcomes)
    # Refusals and empty tensors pass in core, and say nothing of a backend that supports nothing.
    if len(outcomes) > counts["passed"] + counts["failed"] and not any(o.ran for o in outcomes):
        problems.append("the backend ran none of the selected cases")
    if options.report:
        run = {
            "patterns": options.patterns,
            "skipped": options.skip,
            "shard": options.shard,
            "sample": options.sample,
            "guard_bytes": guard_bytes,
        }
        build = functools.partial(report.updated, old) if old else report.build
        text = json.dumps(build(backend, outcomes, run) | {"problems": problems}, indent=1)
        options.report.write_text(text + "\n", encoding="utf-8")
    for problem in problems:
        print(f"FAILED: {problem}")
    summary = ", ".join(f"{counts[s]} {s}" for s in ("passed", "failed", "unsupported", "not run"))
    print(f"{backend.name}: {summary}")
    return 1 if failures or problems else 0


def _show_failure(outcome: Outcome, backend: str) -> None:
    print(
        f"{outcome.status.upper()} {outcome.name}\n"
        f"  {outcome.detail.strip()}\n"
        f"  rules: {', '.join(rules.rules_of(outcome.name)) or 'all of the operation'}\n"
        f"  rerun: samebits-conformance --backend {backend} {shlex.quote(outcome.name)}",
        flush=True,
    )
