"""Programs that extend, wrap or copy a backend through version 1 of the interface."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest

import samebits as sb
from samebits import arrays
from samebits.reference import ReferenceBackend
from samebits_triton import TritonBackend
from samebits_vulkan import VulkanBackend

X = np.random.default_rng(0).standard_normal((3, 256)).astype(np.float32)
W = sb.quantize(X, "nf4", nested=True)
every_backend = pytest.mark.parametrize("kind", [ReferenceBackend, TritonBackend, VulkanBackend])


def test_a_copy_runs_as_itself():
    class Labelled(ReferenceBackend):
        def run(self, task, inputs, outputs):
            ran.append(self.label)
            super().run(task, inputs, outputs)

    ran, first = [], Labelled()
    first.label = "first"
    sb.dequantize(W, backend=first)
    second = copy.copy(first)
    second.label = "second"
    sb.dequantize(W, backend=second)
    assert ran == ["first", "second"]


@every_backend
def test_a_used_backend_can_be_pickled_and_is_freed_at_once(kind):
    backend = kind()
    sb.dequantize(W, backend=backend)
    y = sb.dequantize(W, backend=pickle.loads(pickle.dumps(backend)))
    assert y.tobytes() == sb.dequantize(W).tobytes()
    gc.disable()
    try:
        backend = weakref.ref(backend)
        assert backend() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("kind", [TritonBackend, VulkanBackend])
def test_a_subclass_gets_a_bound_matmul(kind):
    class Counting(kind):
        def bind_matmul(self, *arguments):
            bound.append(super().bind_matmul(*arguments))
            return bound[-1]

    bound, backend = [], Counting()
    x, w = sb.to_device(X, backend=backend), sb.prepare(W, backend=backend)
    for _ in range(2):
        assert sb.to_host(sb.matmul(x, w)).tobytes() == sb.matmul(X, W).tobytes()
    assert [each is not None for each in bound] == [True]


def test_a_backend_that_does_not_read_in_place_gets_an_aligned_copy():
    class Picky(ReferenceBackend):
        def reads_in_place(self, task, x):
            return False

        def run(self, task, inputs, outputs):
            assert arrays.address(inputs["x"]) % 16 == 0
            super().run(task, inputs, outputs)

    x = X.ravel()[1:65]
    ours, expected = sb.quantize(x, "nf4", backend=Picky()), sb.quantize(x, "nf4")
    assert ours.planes["codes"].tobytes() == expected.planes["codes"].tobytes()


def test_a_subclass_keeps_the_limits_under_another_name():
    class Mine(VulkanBackend):
        name = "mine"

    with pytest.raises(sb.ShapeError, match="backend mine allows at most 1048576"):
        sb.prepare(sb.QuantizedTensor.empty("q8_0", (1, 2**20 + 32)), backend=Mine())


def test_a_subclass_has_no_part_in_the_self_check(python):
    code = """
    import numpy as np, samebits as sb, samebits_vulkan

    class OnlyNf4(samebits_vulkan.VulkanBackend):
        def supports(self, task):
            return task.layout.encoding.format.name == "nf4"

    print(sb.quantize(np.ones(64, np.float32), "nf4", backend=OnlyNf4()).planes["absmax"])
    """
    assert python(code) == "[1.]\n"
