"""Arrays of every library on every GPU backend. Without a GPU there is nothing to run these on."""

import concurrent.futures
import importlib.util
import threading

import numpy as np
import pytest
import torch

import samebits as sb
from samebits.backend import registry

pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available() or not importlib.util.find_spec("cupy"),
    reason="needs a GPU, with torch and CuPy",
)
X = np.random.default_rng(0).standard_normal((32, 128)).astype(np.float32)
W = sb.quantize(X, "nf4")
Y = sb.matmul(X, W).tobytes()


@pytest.fixture(params=["triton", "cuda"])
def backend(request):
    return request.param


@pytest.fixture
def cupy():
    return importlib.import_module("cupy")


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def raw(array):
    return sb.to_host(array).tobytes()


def test_any_library_meets_a_prepared_weight(backend, cupy):
    p = sb.prepare(W, backend=backend)
    for x in (X, torch.from_numpy(X), torch.from_numpy(X).cuda(), cupy.asarray(X)):
        y = sb.matmul(x, p)
        assert (type(y), str(y.device), raw(y)) == (type(x), str(x.device), Y)
    assert raw(sb.matmul(OnlyDLPack(cupy.asarray(X)), p)) == Y


def test_device_arrays_are_used_in_place(backend, cupy):
    x, out = cupy.asarray(X[::-1, ::-1].copy())[::-1, ::-1], torch.empty(32, 32, device="cuda")
    assert sb.to_device(x, backend=backend) is x
    sb.matmul(x, W, out=OnlyDLPack(out), backend=backend)
    assert raw(out) == Y
    assert raw(sb.matmul(x, W, out=out.T, backend=backend)) == Y


def test_cuda_takes_either_librarys_arrays_and_triton_takes_torchs_without_it(cupy, monkeypatch):
    tensor = torch.from_numpy(X).cuda()
    for x in (cupy.asarray(X), tensor):
        assert sb.prepare(sb.quantize(x, "nf4")).backend == "cuda"
    monkeypatch.setattr(registry, "_cuda_works", dict.fromkeys(registry._cuda_works, False))
    assert sb.prepare(sb.quantize(tensor, "nf4")).backend == "triton"


def test_a_new_thread_can_launch(backend):
    p, results = sb.prepare(W, backend=backend), []
    thread = threading.Thread(target=lambda: results.append(raw(sb.matmul(X, p))))
    thread.start()
    thread.join()
    assert results == [Y]


def square_weight(format, backend):
    """One that keeps x's size, so that a result can be the next x any number of times."""
    noise = np.random.default_rng(1).standard_normal((512, 512))
    floats = torch.from_numpy(np.linalg.qr(noise)[0]).to("cuda", torch.bfloat16)
    return sb.quantize(floats, format, backend=backend)


def chain(x, w, backend, after_each=lambda: None):
    for _ in range(20):
        x = sb.matmul(x, w, backend=backend)
        after_each()
    return x


@pytest.mark.parametrize("m", [1, 16, 512, 2048])
@pytest.mark.parametrize("format", ["int4_group", "q4_k"])
def test_a_kernel_that_starts_early_waits_for_its_input(backend, format, m):
    w, x = square_weight(format, backend), torch.randn(m, 512).to("cuda", torch.bfloat16)
    p = sb.prepare(w, backend=backend)
    expected = chain(x, p, backend, torch.cuda.synchronize)
    assert 0.1 < expected.float().std() < 10
    for weight in (p, w):
        assert raw(chain(x, weight, backend)) == raw(expected)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = chain(x, weight, backend)
        for _ in range(3):
            y.zero_()
            graph.replay()
            assert raw(y) == raw(expected)


def test_threads_share_a_weight_on_their_own_streams(backend):
    p = sb.prepare(square_weight("int4_group", backend), backend=backend)
    xs = torch.randn(4, 16, 512).to("cuda", torch.bfloat16)
    expected = [raw(chain(x, p, backend, torch.cuda.synchronize)) for x in xs]

    def on_own_stream(x):
        with torch.cuda.stream(torch.cuda.Stream()):
            return raw(chain(x, p, backend))

    with concurrent.futures.ThreadPoolExecutor(len(xs)) as pool:
        assert list(pool.map(on_own_stream, xs)) == expected
