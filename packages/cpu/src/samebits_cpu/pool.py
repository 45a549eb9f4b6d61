"""The threads that help a caller with its program. kernels/pool.c divides the work among them."""

import contextlib
import ctypes
import functools
import os
import threading

from samebits_cpu import compiler
from samebits_cpu.preamble import Source
from samebits_cpu.targets import Target

SOURCE = Source("pool.c")
MOST_THREADS = 256

_wakers: list[threading.Lock] = []
"""For each helper, a lock that it sleeps on."""
_starting = threading.Lock()


@functools.cache
def library() -> ctypes.CDLL:
    loaded = compiler.load(SOURCE, Target.host())
    loaded.run.argtypes = ctypes.c_void_p, ctypes.c_void_p
    loaded.serve.argtypes = ctypes.c_int64, ctypes.c_void_p
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_forget_helpers)
    return loaded


@functools.cache
def _yield_core() -> ctypes.c_void_p:
    on_windows = Target.host().system == "windows"
    found = ctypes.CDLL("kernel32").SwitchToThread if on_windows else ctypes.CDLL(None).sched_yield
    return ctypes.cast(found, ctypes.c_void_p)


def run(program: int, threads: int) -> None:
    """Runs the launches at this address, none of which takes more than `threads`."""
    if len(_wakers) < threads - 1:
        _start_helpers(threads - 1)
    for waker in _wakers[: threads - 1]:
        # A helper that is still spinning finds its lock open later, and spins once more.
        if waker.locked():
            with contextlib.suppress(RuntimeError):  # Another caller was quicker.
                waker.release()
    library().run(program, _yield_core())


def _start_helpers(count: int) -> None:
    # Where no more threads can start, the work takes longer and has the same bits.
    with _starting, contextlib.suppress(RuntimeError):
        while (number := len(_wakers) + 1) <= count:
            arguments = number, waker = number, threading.Lock()
            threading.Thread(None, _help, f"samebits-cpu-{number}", arguments, daemon=True).start()
            _wakers.append(waker)


def _help(number: int, waker: threading.Lock) -> None:
    while waker.acquire():
        library().serve(number, _yield_core())


def _forget_helpers() -> None:
    global _starting
    _starting = threading.Lock()
    _wakers.clear()
    library().reset()
