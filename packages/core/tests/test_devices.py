"""Where data and results live, on a pretend accelerator with two devices and its own arrays."""

import numpy as np
import pytest

import samebits as sb
from samebits import arrays
from samebits.backend import Device, DeviceArray, Place
from samebits.reference import ReferenceBackend


class Remote(DeviceArray):
    def __init__(self, memory, place):
        self.memory, self.place = memory, place
        self.shape, self.dtype = arrays.extent(memory)
        self.strides, self.address = arrays.strides(memory), arrays.address(memory)

    def view(self, shape, strides, offset):
        return Remote(arrays.view(self.memory, shape, strides, offset), self.place)

    def copy_from(self, source, columns):
        arrays.copy(source.memory, self.memory, columns and columns.memory)

    def to_numpy(self):
        return self.memory.copy()


class Accelerator(ReferenceBackend):
    name = "pretend"
    frameworks = ("pretend",)

    def __init__(self):
        self.transfers, self.allocations = 0, 0

    def probe(self):
        return [Device("npu:0", "first"), Device("npu:1", "second")]

    def alloc(self, extent, place):
        self.allocations += 1
        return Remote(arrays.empty(*extent, arrays.NUMPY), place)

    def upload(self, host, into):
        self.transfers += 1
        into.memory[...] = host

    def download(self, array):
        self.transfers += 1
        return array.to_numpy()

    def run(self, task, inputs, outputs):
        assert {array.place for array in (*inputs.values(), *outputs.values())} == {task.place}
        super().run(task, *({n: a.memory for n, a in side.items()} for side in (inputs, outputs)))


X = np.random.default_rng(0).standard_normal((4, 64)).astype(np.float32)
W = sb.quantize(X, "nf4")


@pytest.fixture
def backend():
    return Accelerator()


@pytest.mark.parametrize("device", [1, "npu:1"])
def test_device_operands_stay_there_uncopied(backend, device):
    x = sb.to_device(X.T, backend=backend, device=device).view((4, 64), (1, 4), 0)
    p = sb.prepare(W, backend=backend, device=device)
    backend.transfers = backend.allocations = 0
    y = sb.matmul(x, p)
    assert (y.place, p.device) == (Place("pretend", "npu:1"), "npu:1")
    assert (backend.transfers, backend.allocations) == (0, 4)  # x's three planes, and y.
    assert sb.to_host(y).tobytes() == sb.matmul(X, W).tobytes()
    assert sb.to_device(x, backend=backend) is x


def test_a_result_lives_where_the_first_operand_does(backend):
    p = sb.prepare(W, backend=backend, device=1)
    assert isinstance(sb.matmul(X, p), np.ndarray)
    assert isinstance(sb.matmul(sb.to_device(X, backend=backend), W, backend=backend), Remote)
    assert sb.unprepare(p).planes["codes"].place.device == "npu:1"
    out = sb.to_device(np.zeros((4, 4), np.float32), backend=backend, device=1)
    assert sb.matmul(X, p, out=out) is out
    assert out.memory.tobytes() == sb.matmul(X, W).tobytes()


def test_operands_on_two_devices_are_refused(backend):
    x, p = sb.to_device(X, backend=backend), sb.prepare(W, backend=backend, device=1)
    with pytest.raises(sb.DeviceError, match=r"x on npu:0, w\.codes on npu:1"):
        sb.matmul(x, p)
    with pytest.raises(sb.DeviceError, match="the data is on npu:0"):
        sb.to_device(x, backend=backend, device=1)


def test_a_named_backend_does_not_fetch_another_devices_data(backend):
    with pytest.raises(sb.DeviceError, match="reference runs on cpu, not on npu:0"):
        sb.quantize(sb.to_device(X, backend=backend), "nf4", backend="reference")


def test_an_unsupported_call_raises_before_any_work(backend):
    backend.supports = lambda task: task.op == "matmul"
    with pytest.raises(sb.UnsupportedError, match="pretend does not support quantize for q8_act"):
        sb.matmul(X, W, backend=backend)
    assert backend.allocations == 0


@pytest.mark.parametrize("version", [3, None])
def test_an_unknown_interface_version_is_refused(backend, version):
    backend.api_version = version
    with pytest.raises(sb.BackendUnavailableError, match=f"interface version {version}"):
        sb.quantize(X, "nf4", backend=backend)
