"""Times samebits beside its peers on one GPU. docs/performance.md has the method."""

import argparse
import concurrent.futures
import contextlib
import fnmatch
import json
import multiprocessing
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

import folded
import model_ops
import peers
import sweep
import timing
from results import BACKENDS, Row, today
from samebits import spec
from samebits.backend import registry
from samebits_conformance import fingerprints
from sweep import Job


def _name(job: Job) -> str:
    return f"{job.work}:{job.by}:{job.format}:{job.shape[0]}x{job.shape[1]}"


def _once(calls: Sequence[timing.Call], **_: Any) -> timing.Timing:
    calls[0]()
    return timing.Timing(0, 0, 0)


def _compile(job: Job) -> None:
    with contextlib.suppress(Exception, SystemExit):  # The timed run reports it.
        list(job.run(job, _once))
    torch.cuda.empty_cache()


def _compile_all(jobs: Sequence[Job], processes: int) -> None:
    """Fills the caches of compiled kernels, which is most of a first run's time."""
    compiled = [job for job in jobs if job.by not in ("ggml", "torch", "cuBLAS", "bitsandbytes")]
    # GemLite tunes itself for each M, and so takes the longest.
    tuned = [j._replace(tokens=[m]) for j in compiled if j.by == "GemLite" for m in j.tokens]
    with concurrent.futures.ProcessPoolExecutor(
        processes, multiprocessing.get_context("spawn")
    ) as pool:
        list(pool.map(_compile, [*tuned[::-1], *(j for j in compiled if j.by != "GemLite")]))


def _header(backends: Sequence[str]) -> dict[str, Any]:
    loaded = {name: registry.get_backend(name) for name in backends}
    return {
        "date": today(),
        "device": torch.cuda.get_device_name(),
        "drivers": {name: registry.devices(b)[0].driver for name, b in loaded.items()},
        "versions": peers.versions(),
        "spec_hash": spec.load().digest,
        "fingerprints": {name: fingerprints.of(b) for name, b in loaded.items()},
    }


def _write(path: Path, header: dict[str, Any], rows: Sequence[Row]) -> None:
    """A row to a line."""
    lines = ",\n".join(f"  {json.dumps(row)}" for row in rows)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(header, indent=1)[:-2] + f',\n "rows": [\n{lines}\n ]\n}}\n')


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="such as 'matmul:cuda:nf4:*'")
    parser.add_argument("--backend", action="append", choices=BACKENDS, help="default: all")
    parser.add_argument("--shape", type=int, nargs=2, action="append", metavar=("N", "K"))
    parser.add_argument("--tokens", type=int, nargs="+", metavar="M")
    parser.add_argument("--jobs", type=int, default=1, help="processes that compile beforehand")
    parser.add_argument("--output", type=Path, default=Path("build/bench/results.json"))
    options = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("The benchmarks need an NVIDIA GPU and a CUDA build of torch.")
    shapes = [(n, k) for n, k in options.shape or sweep.SHAPES]
    if any(n % 128 or k % 256 for n, k in shapes):
        parser.error("N must be a multiple of 128, and K of 256")
    backends = options.backend or list(BACKENDS)
    jobs = [
        job
        for job in (
            *sweep.jobs(backends, shapes, options.tokens or sweep.TOKENS),
            *folded.jobs(backends, shapes, options.tokens),
            *model_ops.jobs(backends),
        )
        if any(fnmatch.fnmatchcase(_name(job), pattern) for pattern in options.patterns)
    ]
    if not jobs:
        parser.error("no job matches; a name is WORK:BY:FORMAT:NxK")
    if options.jobs > 1:
        _compile_all(jobs, options.jobs)

    header = _header([name for name in backends if any(job.by == name for job in jobs)])
    rows: list[Row] = []
    failed = []
    for job in jobs:
        try:
            found = list(job.run(job, timing.measure))
        except (Exception, SystemExit) as error:  # One peer's trouble should not cost the rest.
            print(f"{_name(job)} failed: {error!r}", flush=True)
            failed.append(_name(job))
            continue
        figures = (f"{row['us']:9.1f}" if "us" in row else f" {row['call']} B" for row in found)
        print(f"{_name(job):<54}{''.join(figures)}", flush=True)
        rows += found
        _write(options.output, header, rows)
    if failed:
        raise SystemExit(f"Not measured: {', '.join(failed)}")


if __name__ == "__main__":
    main()
