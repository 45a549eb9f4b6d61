"""Which backend data gets: on the host, and on a GPU, with stand-ins for Triton and CUDA."""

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
    monkeypatch.setattr(registry, "host_backend", lambda: loaded["reference"])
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


@pytest.mark.parametrize("fold", [False, True])
def test_a_host_weight_goes_to_the_cpu_backend_and_accepts_the_reference(fold):
    import torch

    x = np.linspace(-1, 1, 256, dtype=np.float32).reshape(2, 128)
    w = sb.quantize(x, "nf4")
    assert sb.prepare(sb.quantize(torch.from_numpy(x), "nf4"), fold=fold).backend == "cpu"
    unnamed, named = sb.prepare(w, fold=fold), sb.prepare(w, fold=fold, backend="cpu")
    assert unnamed.backend == registry.fastest("cpu").name == "cpu"
    assert sb.ops.operands.weight(unnamed, "reference")[0].name == "reference"
    assert sb.matmul(x, unnamed, backend="reference").tobytes() == sb.matmul(x, named).tobytes()
    with pytest.raises(sb.ArgumentError, match="prepared for 'cpu'"):
        sb.matmul(x, named, backend="reference")


@pytest.mark.parametrize(
    ("fault", "warning"),
    [
        ("sys.modules['samebits_cpu'] = None", ""),
        ("sys.modules['ziglang'] = None", ""),
        ("import platform; platform.machine = lambda: 'riscv64'", "on riscv64"),
    ],
)
def test_the_reference_takes_over_and_says_so_unless_a_package_is_missing(python, fault, warning):
    backend, *warned = python(f"""
        import sys, warnings; {fault}
        import numpy as np, samebits as sb
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            print(sb.prepare(sb.quantize(np.ones((2, 64), np.float32), "nf4")).backend)
        for each in warned:
            print(each.message)
    """).splitlines()
    assert backend == "reference"
    assert [warning in line for line in warned] == [True] * bool(warning)
