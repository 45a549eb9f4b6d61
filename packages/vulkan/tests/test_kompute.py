"""The Kompute runtime beside a program's own use of Kompute. `nox -s kompute` has `kp`."""

import numpy as np
import pytest

import samebits as sb
from samebits_conformance import compare
from samebits_vulkan import KomputeBackend, heap

kp = pytest.importorskip("kp")

X = np.random.default_rng(0).standard_normal((4, 128)).astype(np.float32)
W = sb.quantize(X, "nf4")


@pytest.fixture
def manager():
    return kp.Manager()


def test_a_programs_own_tensors_are_read_and_written_in_place(manager):
    backend = KomputeBackend(manager)
    x, y, copy = manager.tensor(X), manager.tensor(np.full(17, 9.0)), manager.tensor(np.zeros(17))
    manager.sequence().eval(kp.OpTensorSyncDevice([x, y]))
    x.data()[...] = 0  # Only the device's side counts.
    sb.matmul(backend.wrap(x, X.shape), W, out=backend.wrap(y, (4, 4)))
    manager.sequence().eval(kp.OpTensorCopy([y, copy]))
    manager.sequence().eval(kp.OpTensorSyncLocal([copy]))
    assert copy.data()[:16].tobytes() == sb.matmul(X, W).tobytes()
    assert copy.data()[16] == 9


def test_a_tensor_can_hold_narrower_elements_and_be_its_own_output(manager):
    backend, halves = KomputeBackend(manager), np.tile(X.astype(np.float16), (32, 1))
    tensor = manager.tensor_t(halves.view(np.uint32))
    manager.sequence().eval(kp.OpTensorSyncDevice([tensor]))
    w = sb.quantize(halves, "nf4")
    x, out = (backend.wrap(tensor, halves.shape, "float16") for _ in range(2))
    assert x.address == out.address
    sb.matmul(x, w, out=out)
    assert sb.to_host(x).tobytes() == sb.matmul(halves, w).tobytes()


def test_repeated_calls_build_no_new_algorithm(manager):
    backend = KomputeBackend(manager)
    x, w = sb.to_device(X, backend=backend), sb.prepare(W, backend=backend)
    sb.to_host(sb.matmul(x, w))
    built = set(backend._own._algorithms.by_key)
    with sb.batch(backend):
        for _ in range(10):
            assert sb.to_host(sb.matmul(x, w)).tobytes() == sb.matmul(X, W).tobytes()
    assert set(backend._own._algorithms.by_key) == built


@pytest.mark.parametrize("format", ["q8_0", "int8_tensorwise"])
def test_an_array_larger_than_a_binding_visits_the_device_in_parts(format, monkeypatch):
    # Any real binding has 128 MiB or more and so holds a block, which must stay true at this scale.
    monkeypatch.setattr(heap, "BLOCK_BYTES", 16 << 20)
    backend, x = KomputeBackend(), np.tile(X, (34_000, 1))[1:]
    backend._own.capabilities = backend._own.capabilities._replace(binding_bytes=17 << 20)
    w = sb.quantize(x, format, backend=backend)
    assert compare.difference(w.planes, sb.quantize(x, format).planes) is None
    assert sb.dequantize(w, backend=backend).tobytes() == sb.dequantize(w).tobytes()


def test_misuse_is_refused(manager):
    backend, other = KomputeBackend(manager), KomputeBackend()
    with pytest.raises(sb.DTypeError, match=r"expected a kp\.Manager"):
        KomputeBackend("gpu")
    with pytest.raises(sb.DTypeError, match=r"expected a live kp\.Tensor"):
        backend.wrap(X)
    with pytest.raises(sb.ArgumentError, match="Manager of its own"):
        other.wrap(manager.tensor(X))
    with pytest.raises(sb.DTypeError, match="32-bit"):
        backend.wrap(manager.tensor_t(np.zeros(4)))
    with pytest.raises(sb.ShapeError, match="holds 512 elements"):
        backend.wrap(manager.tensor(X), (513,))
    with pytest.raises(sb.DeviceError, match="different devices"):
        sb.matmul(sb.to_device(X, backend=backend), sb.prepare(W, backend=other))
    with pytest.raises(sb.OutOfMemoryError):
        sb.QuantizedTensor.empty("int8_tensorwise", (2**50,), backend=backend)


def test_a_destroyed_tensor_or_manager_raises(manager):
    backend, tensor = KomputeBackend(manager), manager.tensor(X)
    wrapped, own = backend.wrap(tensor), sb.to_device(X, backend=backend)
    tensor.destroy()
    with pytest.raises(sb.DeviceLostError, match="destroyed"):
        sb.quantize(wrapped, "nf4")
    manager.destroy()
    for call in (lambda: sb.to_host(own), lambda: sb.quantize(X, "nf4", backend=backend)):
        with pytest.raises(sb.DeviceLostError, match="destroyed"):
            call()


def test_without_a_driver_the_process_goes_on(python):
    code = """
        import samebits as sb, samebits_vulkan
        try:
            samebits_vulkan.KomputeBackend()
        except sb.BackendUnavailableError as error:
            print(error)
    """
    missing = dict.fromkeys(["VK_DRIVER_FILES", "VK_ICD_FILENAMES"], "/none.json")
    assert "no Vulkan driver" in python(code, **missing)
