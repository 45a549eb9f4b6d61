"""Which backend a tensor on a GPU gets, with stand-ins for Triton and CUDA."""

import numpy as np
import pytest

import samebits as sb
from samebits import arrays
from samebits.backend import Device, Place, registry
from samebits.reference import ReferenceBackend


class Triton(ReferenceBackend):
    name, frameworks = "triton", ("torch",)

    def probe(self):
        return [Device("cuda:0", "a GPU")]


class Cuda(Triton):
    name, frameworks = "cuda", ("cupy", "torch")
    checks, fault = 0, None

    def _check(self, place):
        self.checks += 1
        if self.fault:
            raise self.fault


@pytest.fixture
def cuda(monkeypatch):
    loaded = {"reference": ReferenceBackend(), "triton": Triton(), "cuda": Cuda()}
    monkeypatch.setattr(registry, "_factories", lambda: loaded)
    monkeypatch.setattr(registry, "_load", loaded.get)
    monkeypatch.setattr(registry, "_cuda_works", {})
    monkeypatch.setattr(registry, "own_backend_for", registry.own_backend_for.__wrapped__)
    monkeypatch.setattr(arrays, "is_capturing", lambda place: False)
    return loaded["cuda"]


def chosen(framework="torch"):
    return registry.backend_for("cuda:0", framework).name


def test_a_tensor_goes_to_cuda_which_is_tried_once(cuda):
    assert (chosen(), chosen(), chosen("cupy"), cuda.checks) == ("cuda", "cuda", "cuda", 1)
    assert chosen(None) == "triton"


def test_triton_takes_over_if_cuda_has_no_device(cuda):
    cuda.probe = list
    assert chosen() == "triton"


def test_triton_takes_over_if_cuda_fails_and_that_is_said_once(cuda):
    cuda.fault = RuntimeError("libnvrtc is broken")
    with pytest.warns(UserWarning, match="libnvrtc is broken") as warned:
        assert chosen() == chosen() == "triton"
    assert len(warned) == 1


def test_cuda_is_not_first_tried_inside_a_capture(cuda, monkeypatch):
    monkeypatch.setattr(arrays, "is_capturing", lambda place: True)
    assert (chosen(), cuda.checks) == ("triton", 0)
    monkeypatch.setattr(arrays, "is_capturing", lambda place: False)
    assert chosen() == "cuda"
    monkeypatch.setattr(arrays, "is_capturing", lambda place: True)
    assert chosen() == "cuda"


@pytest.mark.parametrize("fold", [False, True])
def test_a_weight_prepared_without_a_name_accepts_triton(cuda, fold):
    w = sb.quantize(np.ones((2, 64), np.float32), "nf4")
    unnamed, named = sb.prepare(w, fold=fold), sb.prepare(w, fold=fold, backend="reference")
    for each in (unnamed, named):
        each._backend, each._home = cuda, Place("torch", "cuda:0")
    assert sb.ops.operands.weight(unnamed, "triton")[0].name == ("triton" if fold else "cuda")
    for each, backend in ((named, "triton"), (unnamed, "reference")):
        with pytest.raises(sb.ArgumentError, match="prepared for 'cuda'"):
            sb.unprepare(each, backend=backend)
