"""Arrays that stay on the device: views, reuse, freeing, and submissions."""

import concurrent.futures
import gc
import itertools
import linecache
import pickle
import random
import sys
import threading
import weakref

import numpy as np
import pytest

import samebits as sb
from samebits import arrays
from samebits.ops.recording import Recording
from samebits_vulkan import VulkanArray, VulkanBackend, heap
from samebits_vulkan.native import devices, pipelines, queue

X = np.random.default_rng(0).standard_normal((6, 256)).astype(np.float32)
W = sb.quantize(X, "q8_0")
Y = sb.matmul(X, W)


def on_device(array):
    return sb.to_device(array, backend="vulkan")


@pytest.fixture
def runtime():
    sb.to_host(sb.matmul(on_device(X), W))
    return devices.open_device("vulkan:0")


def test_results_stay_on_the_device_and_choose_their_backend():
    w = sb.quantize(on_device(X), "q8_0")
    y = sb.matmul(on_device(X), sb.prepare(w))
    assert isinstance(y, VulkanArray)
    assert isinstance(w.planes["blocks"], VulkanArray)
    assert sb.to_host(y).tobytes() == Y.tobytes()
    assert sb.to_device(y) is y


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "int64"])
@pytest.mark.parametrize(
    "view",
    [
        lambda a: a[1],
        lambda a: a[1, 2, 3, -1],
        lambda a: a[..., 1::2],
        lambda a: a[:, None, 1:, ::3],
        lambda a: a[5:],
        lambda a: a.T,
        lambda a: a.T.reshape(-1, 5),
        lambda a: a.reshape(7, -1)[2:, 1],
    ],
)
def test_views_are_numpys(dtype, view):
    host = np.arange(2 * 3 * 5 * 7).astype(dtype).reshape(2, 3, 5, 7)
    got = sb.to_host(view(on_device(host)))
    assert (got.shape, got.dtype) == (view(host).shape, host.dtype)
    assert got.tobytes() == view(host).tobytes()


@pytest.mark.parametrize(
    ("misuse", "error"),
    [
        (lambda a: a[::-1], sb.ArgumentError),
        (lambda a: a[[0, 1]], sb.ArgumentError),
        (lambda a: a[6], IndexError),
        (lambda a: a.reshape(5, -1), sb.ShapeError),
        (lambda a: a.view((7, 256), (256, 1), 0), sb.ArgumentError),
        (pickle.dumps, sb.ArgumentError),
        (np.asarray, sb.DeviceError),
        (lambda a: sb.quantize(a, "nf4", backend="reference"), sb.DeviceError),
    ],
)
def test_misuse_is_refused(misuse, error):
    with pytest.raises(error):
        misuse(on_device(X))


def test_a_strided_out_on_the_device_takes_a_result_from_host_operands():
    wide = on_device(np.full((6, 12), 7, np.float32))
    sb.matmul(X, W, out=wide[:, ::2])
    assert sb.to_host(wide)[:, ::2].tobytes() == Y.tobytes()
    assert (sb.to_host(wide)[:, 1::2] == 7).all()


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_a_column_of_minus_one_reads_the_first_of_its_row(dtype):
    host = np.arange(1, 25).astype(dtype).reshape(4, 6)
    columns, into = np.array([-1, 3, 4, -1, 0], np.int32), on_device(np.zeros((3, 5), dtype))
    arrays.copy(on_device(host)[1:, 1:], into, on_device(columns))
    assert sb.to_host(into).tolist() == host[1:, 1:][:, [0, 3, 4, 0, 0]].tolist()


def test_uploads_larger_than_the_staging_buffer_and_changed_afterwards():
    host = np.arange(9_000_000, dtype=np.int32)
    with sb.batch("vulkan"):
        array, expected = on_device(host), host.tobytes()
        host[...] = 0
    assert sb.to_host(array).tobytes() == expected


def test_a_batch_is_one_submission(runtime):
    x, w = on_device(X), sb.prepare(W, backend="vulkan")
    before = runtime.queue.submissions
    with sb.batch("vulkan"):
        with sb.batch("vulkan"):
            results = [sb.matmul(x, w) for _ in range(5)]
        assert runtime.queue.submissions == before
    assert runtime.queue.submissions == before + 1
    assert {sb.to_host(y).tobytes() for y in results} == {Y.tobytes()}


def test_a_batch_survives_reads_errors_and_any_length(runtime):
    x, w = on_device(X), sb.prepare(W, backend="vulkan")
    with pytest.raises(sb.ShapeError), sb.batch("vulkan"):
        assert sb.to_host(sb.matmul(x, w)).tobytes() == Y.tobytes()
        results = [sb.matmul(x, w) for _ in range(queue.MOST_DISPATCHES // 2 + 3)]
        before = runtime.queue.submissions
        sb.matmul(x.T, w)
    assert runtime.queue.submissions == before + 1
    assert {sb.to_host(y).tobytes() for y in results} == {Y.tobytes()}


def test_other_backends_take_a_batch_too():
    with sb.batch("reference"):
        assert sb.matmul(X, W).tobytes() == Y.tobytes()
    with pytest.raises(sb.ArgumentError, match="vulcan"):
        sb.batch("vulcan")


def test_calls_make_no_new_vulkan_object(runtime, monkeypatch):
    x, w = on_device(X), sb.prepare(W, backend="vulkan")

    def multiply():
        # Outside a batch, the count of submissions in flight depends on the device's pace.
        with sb.batch("vulkan"):
            sb.to_host(sb.matmul(x, w))

    for _ in range(2):
        multiply()
    calls, call = [], queue.api.call
    monkeypatch.setattr(queue.api, "call", lambda *given: (calls.append(given[0]), call(*given)))
    for _ in range(30):
        multiply()
    assert calls.count("vkBeginCommandBuffer") >= 30
    assert not [name for name in calls if name.startswith(("vkCreate", "vkAllocate"))]


def test_trimming_gives_back_idle_blocks_and_keeps_the_arrays(runtime):
    kept = on_device(X)
    gc.collect()
    arrays.trim(kept)
    before = runtime.heap.reserved_bytes
    on_device(np.zeros(20 << 20, np.uint8))
    assert runtime.heap.reserved_bytes == before + (20 << 20)
    arrays.trim(kept)
    assert runtime.heap.reserved_bytes == before
    assert np.array_equal(sb.to_host(kept), X)


def test_the_next_call_frees_dropped_arrays_without_a_collection(runtime, monkeypatch):
    gc.collect()
    monkeypatch.setattr(runtime.heap, "most_idle_bytes", 0)
    on_device(np.zeros(20 << 20, np.uint8))  # Dropping it also lets go of all that was idle.
    gc.disable()
    try:
        with sb.batch("vulkan"):
            keeps_the_shared_block, before = on_device(X), runtime.heap.reserved_bytes
            large = on_device(np.ones((2048, 4096), np.float32))
            w = sb.quantize(large[:8], "q8_0")
            view = large[5]
            del large
            sb.to_host(keeps_the_shared_block)
            assert runtime.heap.reserved_bytes == before + (32 << 20)
            del view
            sb.to_host(keeps_the_shared_block)
            assert runtime.heap.reserved_bytes == before
    finally:
        gc.enable()
    assert np.allclose(sb.to_host(sb.dequantize(w)), 1, atol=1e-3)
    assert sb.to_host(keeps_the_shared_block).tobytes() == X.tobytes()


def test_dropping_an_array_runs_no_code_that_could_swallow_ctrl_c(runtime):
    large, calls = on_device(np.zeros(20 << 20, np.uint8)), []
    sys.settrace(lambda frame, *_: calls.append(frame.f_code))
    del large
    sys.settrace(None)
    assert calls == []


def test_no_submission_outlasts_a_watchdog(runtime, monkeypatch):
    most, submitted, submit = 2**19, [], runtime.queue.submit
    monkeypatch.setattr(runtime, "capabilities", runtime.capabilities._replace(work=most))
    monkeypatch.setattr(runtime.queue, "most_work", most)
    monkeypatch.setattr(
        runtime.queue,
        "submit",
        lambda: (submitted.append(runtime.queue.recording().work), submit()),
    )
    x = np.tile(X, (24, 1))
    w = sb.quantize(x, "q8_0")
    with sb.batch("vulkan"):
        y = sb.matmul(on_device(x), w)
    assert sb.to_host(y).tobytes() == sb.matmul(x, w).tobytes()
    assert max(submitted) <= most
    assert sum(submitted) >= x.size * len(x) // 4 > 2 * most


def test_ctrl_c_at_any_statement_loses_no_earlier_call(runtime):
    def interrupt_at(moment):
        counter = itertools.count()

        def trace(frame, event, _):
            if "samebits_vulkan/native" not in frame.f_code.co_filename:
                return None
            # Not at a `try` or as a `with` ends, where Python looks for no signal.
            ending = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()
            if (
                event == "line"
                and not ending.startswith(("with ", "try:"))
                and next(counter) == moment
            ):
                raise KeyboardInterrupt
            return trace

        return trace

    x, tracebacks = on_device(X), []
    for moment in itertools.count():
        with sb.batch("vulkan"):
            earlier = on_device(X + moment)
            sys.settrace(interrupt_at(moment))
            try:
                sb.to_host(x[:, 1])
            except KeyboardInterrupt as error:
                tracebacks.append(error)  # As a notebook keeps them.
            finally:
                sys.settrace(None)
        assert (sb.to_host(earlier) == X + moment).all()
        if len(tracebacks) == moment:
            break
    assert moment > 100


def test_threads_share_a_device():
    w = sb.prepare(W, backend="vulkan")

    def work(seed):
        x = np.random.default_rng(seed).standard_normal(X.shape).astype(np.float32)
        with sb.batch("vulkan" if seed % 2 else "reference"):
            results = [sb.matmul(on_device(x), w) for _ in range(20)]
        return {sb.to_host(y).tobytes() for y in results} == {sb.matmul(x, W).tobytes()}

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(8)))


def test_the_heap_never_hands_out_a_byte_twice_and_takes_all_back():
    live, choose = set(), random.Random(0)

    def create(nbytes):
        live.add(buffer := object())
        return buffer

    parts, held = heap.Heap(create, live.remove, threading.Lock(), 0), []
    for _ in range(3000):
        if held and choose.random() < 0.48:
            held.pop(choose.randrange(len(held)))
            continue
        nbytes = choose.randrange(1 << choose.randrange(27))
        held.append(parts.allocate(nbytes))
        assert held[-1].nbytes >= nbytes
        assert held[-1].offset + held[-1].nbytes <= held[-1].block.nbytes
        spans = sorted((m.block.address + m.offset, m.nbytes) for m in held)
        assert all(a + size <= b for (a, size), (b, _) in itertools.pairwise(spans))
        assert {m.block.buffer for m in held} <= live
    held.clear()
    parts.collect()
    assert 0 < parts.reserved_bytes <= parts.most_idle_bytes


def test_a_full_device_gives_up_its_idle_blocks_first():
    live = []

    def create(nbytes):
        if sum(live) + nbytes > 100 << 20:
            raise sb.OutOfMemoryError("full")
        live.append(nbytes)
        return nbytes

    parts = heap.Heap(create, live.remove, threading.Lock(), 0)
    parts.allocate(60 << 20)
    held = parts.allocate(90 << 20)
    assert live == [held.nbytes]
    with pytest.raises(sb.OutOfMemoryError):
        parts.allocate(20 << 20)


@pytest.mark.parametrize(
    ("source", "target", "barriers"), [(0, 2, 0), (1, 2, 1), (2, 0, 1), (2, 1, 1)]
)
def test_a_recording_orders_only_what_depends(source, target, barriers, monkeypatch):
    expected = np.arange(3 * 64, dtype=np.float32).reshape(3, 64)
    rows, backend = sb.to_device(expected, backend="vulkan"), VulkanBackend()
    with (recording := Recording(backend)).noting():
        for read, written in ((0, 1), (source, target)):
            sb.nn.add(rows[read], rows[read], backend=backend, out=rows[written])
    seen, order = [], queue.Queue._order
    monkeypatch.setattr(queue.Queue, "_order", lambda *given: (seen.append(given), order(*given)))
    recording.replay()
    assert len(seen) == barriers + 1  # One comes before the whole.
    for read, written in ((0, 1), (source, target)) * 2:
        expected[written] = 2 * expected[read]
    np.testing.assert_array_equal(sb.to_host(rows), expected)


def test_a_pipeline_is_freed_once_no_command_needs_it(runtime, monkeypatch):
    monkeypatch.setattr(pipelines, "MOST_PIPELINES", 1)
    monkeypatch.setattr(pipelines, "MOST_CPU_PIPELINES", 1)
    runtime.with_queue(queue.Queue.finish)
    monkeypatch.setattr(runtime, "queue", own := queue.Queue(runtime.adapter, runtime.device))
    single, half = on_device(X), on_device(X.astype(np.float16))
    with (recording := Recording(backend := VulkanBackend())).noting():
        sb.nn.add(single, single, backend=backend, out=single)
    recording.replay()
    sb.nn.add(half, half)
    used = [weakref.ref(each) for each in own._in_flight[-1].pipelines]
    sb.to_host(sb.nn.silu_mul(half, half))
    assert [each() for each in used] == [None]
    recording.replay()
    np.testing.assert_array_equal(sb.to_host(single), 8 * X)
