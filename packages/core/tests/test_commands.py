"""The `samebits` command, and what a fresh process imports."""

import numpy as np
import pytest
import safetensors.numpy

import samebits as sb
from samebits import cli, spec
from samebits.backend import registry
from samebits.cli import demo
from samebits.reference import ReferenceBackend


def test_host_work_imports_no_heavy_library(python):
    loaded = python("""
        import sys, numpy as np, samebits as sb, samebits_cuda, samebits_triton, samebits_vulkan
        x = np.ones((2, 64), np.float32)
        sb.matmul(x, sb.prepare(sb.quantize(x, "nf4")))
        print(*sys.modules)
    """).split()
    assert not {"torch", "triton", "cupy", "vulkan", "kp", "huggingface_hub", "safetensors"} & set(
        loaded
    )


def test_doctor_lists_the_devices(capsys):
    assert cli.main(["doctor"]) == 0
    lines = {line.split()[0]: line for line in capsys.readouterr().out.splitlines()}
    assert "NumPy" in lines["reference"]
    assert sb.backends()["triton"].devices[0].name in lines["triton"]


@pytest.mark.parametrize(
    ("missing", "fix"),
    [("torch", "pip install torch"), ("samebits_triton", "pip install ./packages/core ./packages")],
)
def test_a_missing_backend_names_the_command_that_mends_it(missing, fix, python):
    printed = python(f"""
        import sys; sys.modules[{missing!r}] = None
        import numpy as np, samebits as sb, samebits.cli
        samebits.cli.main(["doctor"])
        try:
            sb.quantize(np.ones(2, np.float32), "nf4", backend="triton")
        except sb.BackendUnavailableError as error:
            print(error)
    """)
    assert "triton     unavailable: " in printed
    assert f"fix: {fix}" in printed
    assert f"; run: {fix}" in printed


@pytest.fixture
def model(tmp_path):
    random = np.random.default_rng(0)
    layers = {name: random.standard_normal((8, 96)).astype(np.float16) for name in demo.LAYERS}
    safetensors.numpy.save_file(layers, tmp_path / "model.safetensors")
    return str(tmp_path)


def test_the_demo_shows_equal_digests(model, capsys):
    assert cli.main(["demo", "--model", model, "--backend", "triton"]) == 0
    lines = [line for line in capsys.readouterr().out.splitlines() if "_proj " in line]
    rows = [line.split() for line in lines if not line.endswith("not whole blocks")]
    weights = [each for each in spec.load().formats.values() if each.encoder and each.matmul]
    fitting = [each for each in weights if each.blocks.size != 256]  # The layers are 96 wide.
    assert len(lines) == len(demo.LAYERS) * len(weights)
    assert len(rows) == len(demo.LAYERS) * len(fitting)
    assert all(row[4] == row[6] and 0 < float(row[2].rstrip("%")) < 20 for row in rows)
    assert len({row[4] for row in rows}) == len(rows)


def test_the_demo_fails_when_a_backend_differs(model, capsys, monkeypatch):
    class Off(ReferenceBackend):
        def run(self, task, inputs, outputs):
            super().run(task, inputs, outputs)
            if task.op == "matmul":
                outputs["out"].view(np.uint32)[0, 0] ^= 1

    load = registry._load
    monkeypatch.setattr(registry, "_load", lambda name: Off() if name == "triton" else load(name))
    assert cli.main(["demo", "--model", model, "--format", "nf4"]) == 1
    assert "DIFFERENT" in capsys.readouterr().out


def test_offline_the_demo_says_so_and_generates_weights(tmp_path, python):
    printed = python(
        """
        import samebits.cli
        assert samebits.cli.main(["demo", "--backend", "reference", "--format", "nf4"]) == 0
        """,
        HF_HUB_OFFLINE="1",
        HF_HUB_CACHE=str(tmp_path),
    )
    assert "offline" in printed
    assert "GENERATED weights" in printed
    assert printed.count("nf4/64") == 2


def test_a_model_that_was_asked_for_is_never_replaced(tmp_path, capsys):
    assert cli.main(["demo", "--model", str(tmp_path)]) == 2
    assert f"cannot read the layers of {tmp_path}" in capsys.readouterr().err
