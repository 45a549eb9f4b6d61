"""Runs jobs side by side, so that each core has one.

That is cheaper than spreading one job over every core: the processes of a suite take neighbouring
cases, and so each compiles the same shaders.
"""

import os
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

Job = Callable[[], object]

CORES = min(os.cpu_count() or 1, 16)
_MOST_WORKERS = 4
WIDTH = max(CORES // _MOST_WORKERS, 1)
"""How many processes a job may run."""
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


class Workers:
    """Jobs start in order, and none after a failure. Leaving the context waits, and raises that."""

    def __init__(self, count: int = CORES // WIDTH) -> None:
        self._pool = ThreadPoolExecutor(count)
        self._started: list[Future[None]] = []
        self._failed = threading.Event()

    def start(self, jobs: Mapping[str, Job]) -> list[Future[None]]:
        futures = [self._pool.submit(self._run, name, job) for name, job in jobs.items()]
        self._started += futures
        return futures

    def _run(self, name: str, job: Job) -> None:
        if self._failed.is_set():
            return
        start = time.monotonic()
        try:
            job()
        except BaseException:
            self._failed.set()
            print(f"{name}: FAILED", flush=True)
            raise
        print(f"{name}: done in {time.monotonic() - start:.0f} s", flush=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            for future in self._started if kind is None else ():
                future.result()
        finally:
            self._failed.set()
            self._pool.shutdown()
