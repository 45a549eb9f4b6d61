"""Which devices the backend takes, and what it says of those that it refuses."""

import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import triton

import samebits as sb
from samebits import cli
from samebits.backend import Place
from samebits_triton import launch

# With `wrong`, every matmul leaves out its last program.
MISCOMPILED = """
    from samebits_triton import interpreter
    run = interpreter.Interpreter.__call__

    def miscompiled(self, kernel, programs, *args, **constants):
        launched.append(kernel.__name__)
        programs -= wrong and kernel.__name__.startswith("matmul")
        run(self, kernel, programs, *args, **constants)

    interpreter.Interpreter.__call__, launched = miscompiled, []
    import numpy as np, samebits as sb
    try:
        sb.dequantize(sb.quantize(np.ones(64, "f4"), "nf4"), backend="triton")
        print(len(launched))
    except sb.BackendUnavailableError as error:
        print(error)
"""


def test_the_self_check_refuses_wrong_kernels_and_remembers_right_ones(python, tmp_path):
    def first_use(wrong, **environment):
        code = f"\n    wrong = {wrong}{MISCOMPILED}"
        return python(
            code, SAMEBITS_CACHE_DIR=str(tmp_path), CUDA_VISIBLE_DEVICES="", **environment
        )

    assert "is refused, since it would not give the spec's bits: a matmul" in first_use(True)
    assert int(first_use(False)) > 5
    assert int(first_use(False)) == 1
    assert int(first_use(False, PTXAS_OPTIONS="-O1")) > 5


def test_doctor_launches_a_kernel(monkeypatch, capsys):
    def without_compiler(*_, **__):
        raise RuntimeError("Failed to find C compiler")

    for launcher in (launch.Gpu, launch.interpreter.Interpreter):
        monkeypatch.setattr(launcher, "__call__", without_compiler)
    cli.doctor()
    assert "unusable: RuntimeError('Failed to find C compiler')" in capsys.readouterr().out


@pytest.fixture
def machine(monkeypatch):
    def install(version, *majors):
        gpus = [SimpleNamespace(name=f"sm_{major}0", major=major, minor=0) for major in majors]
        monkeypatch.setattr(triton, "__version__", version)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(gpus))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(gpus))
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda i: gpus[int(str(i)[-1])])

    return install


@pytest.mark.parametrize("major", [10, 12])
def test_a_triton_that_fuses_on_blackwell_is_refused_with_the_fix(major, machine):
    refusal = r"Triton 3\.6\.0 fuses .* 3\.7\.1 or later; run: pip install"
    machine("3.6.0", major)
    with pytest.raises(sb.BackendUnavailableError, match=refusal):
        launch.devices()
    machine("3.6.0", 9, major)
    assert len(launch.devices()) == 2
    with pytest.raises(sb.BackendUnavailableError, match=refusal):
        launch.launcher(Place("torch", "cuda:1"))
    machine("3.7.1+git0123", major)
    assert [device.id for device in launch.devices()] == ["cuda:0"]


def test_an_xpu_is_listed_as_untested(machine, monkeypatch):
    machine("3.7.0")
    monkeypatch.setattr(torch.xpu, "is_available", lambda: True)
    monkeypatch.setattr(torch.xpu, "device_count", lambda: 1)
    monkeypatch.setattr(torch.xpu, "get_device_name", lambda _: "Arc")
    (device,) = launch.devices()
    assert (device.id, device.is_accelerator, "untested" in device.driver) == ("xpu:0", True, True)


def test_installing_leaves_torchs_own_triton_alone():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    assert not [each for each in project["dependencies"] if "triton" in each]
