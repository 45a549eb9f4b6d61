"""The backend as a guest in a process: threads, forks, float modes and the cache."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import samebits as sb
from samebits_cpu import CpuBackend, machine

RNG = np.random.default_rng(0)
W, X = RNG.standard_normal((512, 512), np.float32), RNG.standard_normal((33, 512), np.float32)
WORK = """
import hashlib, numpy as np, samebits as sb
def work(backend="cpu"):
    x = np.random.default_rng(0).standard_normal((512, 512)).astype("f4")
    return hashlib.sha256(sb.nn.rms_norm(x, x[0], 1e-5, backend=backend)).hexdigest()
"""


def product(backend, x=X):
    w = sb.prepare(sb.quantize(W, "q4_k", backend=backend), fold=True, backend=backend)
    return sb.matmul(x, w)


def test_host_arrays_get_it_when_no_backend_is_named():
    assert sb.prepare(sb.quantize(W, "q4_k"), fold=True).backend == "cpu"


@pytest.mark.parametrize(("given", "count"), [("3", 3), ("5,2", 5), (" 1 ", 1), ("9999", 256)])
def test_it_follows_omp_num_threads(given, count, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", given)
    assert machine.threads() == count


@pytest.mark.parametrize("given", ["", "0", "many"])
def test_otherwise_it_follows_the_affinity(given, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", given)
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(before)})
    try:
        assert machine.threads() == 1
    finally:
        os.sched_setaffinity(0, before)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"isa": "sse"}, "isa is 'sse'"), ({"threads": 0}, "threads is 0"), ({"threads": 2.0}, "2.0")],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(sb.ArgumentError, match=message):
        CpuBackend(**options)


def test_an_instruction_set_that_the_machine_lacks_is_refused():
    lacking = "avx2" if "neon" in machine.isas() else "neon"
    with pytest.raises(sb.BackendUnavailableError, match=f"has no {lacking}"):
        sb.quantize(W, "q8_0", backend=CpuBackend(lacking))


def test_callers_on_several_threads_share_the_helpers():
    expected, backend = product("reference"), CpuBackend(threads=3)
    w = sb.prepare(sb.quantize(W, "q4_k", backend=backend), fold=True, backend=backend)
    with ThreadPoolExecutor(4) as callers:
        results = list(callers.map(lambda i: sb.matmul(X[i % 33 :], w), range(200)))
    assert all(np.array_equal(y, expected[i % 33 :]) for i, y in enumerate(results))


def test_python_runs_while_a_kernel_does():
    """Only a thread that runs during the call can see its result half written."""
    x, backend = np.ones((4096, 4096), np.float32), CpuBackend(threads=1)
    out, seen, ended = np.zeros_like(x), threading.Event(), threading.Event()

    def watch():
        while not ended.is_set():
            if (corners := out[::4095, 0].tolist())[0] and not corners[1]:
                seen.set()

    (watcher := threading.Thread(target=watch)).start()
    try:
        for _ in range(100):
            out[0, 0] = 0
            out[-1, 0] = 0
            sb.nn.silu_mul(x, x, out=out, backend=backend)
            if seen.is_set():
                break
    finally:
        ended.set()
        watcher.join()
    assert seen.is_set()


def test_a_child_forked_during_a_call_has_helpers_of_its_own(python):
    code = """
import os, signal, threading
expected = work()
def busy():
    while True: work()
threading.Thread(target=busy, daemon=True).start()
for _ in range(10):
    if not (child := os.fork()):
        signal.alarm(60)
        same = work() == expected
        os._exit(0 if same and any("samebits-cpu" in t.name for t in threading.enumerate()) else 1)
    print(os.waitpid(child, 0)[1], end="", flush=True)
os._exit(0)
"""
    assert python(WORK + code, OMP_NUM_THREADS="3") == "0" * 10


def test_the_float_mode_of_the_caller_changes_no_bit_and_is_kept(python):
    """Helpers inherit the mode too, since they start after it is set."""
    code = """
import ctypes, platform, torch
values = np.random.default_rng(0).standard_normal((256, 512)).astype("f4")
scaled = [values * np.float32(2.0**power) for power in (0, -20, -100, -126)]
def every(backend):
    made = [sb.quantize(x, f, backend=backend) for x in scaled for f in ("q4_k", "nf4")]
    return [plane.tobytes() for w in made for plane in w.planes.values()]
expected, least, one = every("reference"), np.float32(2.0**-126), np.float32(1)
upward = 0x800 if platform.machine() == "x86_64" else 0x400000
assert torch.set_flush_denormal(True) and not ctypes.CDLL("libm.so.6").fesetround(upward)
print(every("cpu") == expected, least / 2 == 0, one + least > one)
"""
    assert python(WORK + code, OMP_NUM_THREADS="2") == "True True True\n"


def test_it_needs_no_compiler_and_no_torch_and_repairs_its_cache(python, tmp_path):
    code = WORK + "import sys; print(work() == work('reference'), 'torch' in sys.modules)"
    assert python(code, SAMEBITS_CACHE_DIR=str(tmp_path), PATH="") == "True False\n"
    kept = list((tmp_path / "cpu").iterdir())
    assert kept
    for path in kept:
        path.write_bytes(path.read_bytes()[:200])
    assert python(code, SAMEBITS_CACHE_DIR=str(tmp_path), PATH="") == "True False\n"


def test_it_works_where_no_cache_can_be_written(python, tmp_path):
    (file := tmp_path / "file").touch()
    code = WORK + "print(work() == work('reference'))"
    assert python(code, SAMEBITS_CACHE_DIR=str(file)) == "True\n"
