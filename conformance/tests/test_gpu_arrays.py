"""Arrays of every library on every GPU backend. Without a GPU there is nothing to run these on."""

import importlib.util
import threading

import numpy as np
import pytest
import torch

import samebits as sb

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


def test_the_backend_follows_the_library(cupy):
    assert sb.prepare(sb.quantize(cupy.asarray(X), "nf4")).backend == "cuda"
    assert sb.prepare(sb.quantize(torch.from_numpy(X).cuda(), "nf4")).backend == "triton"


def test_a_new_thread_can_launch(backend):
    p, results = sb.prepare(W, backend=backend), []
    thread = threading.Thread(target=lambda: results.append(raw(sb.matmul(X, p))))
    thread.start()
    thread.join()
    assert results == [Y]
