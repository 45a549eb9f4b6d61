"""All that follows from a signature, for an operation that mutates and masks with -inf."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SIGNATURE = """
name: track_maximum
title: The largest that each column has held
function: toys.track_maximum
operands:
  x: {shape: [..., C], dtype: floats, fill: -.inf}
  best: {shape: [..., C], dtype: x, fill: -.inf}
attributes:
  steps: {type: int, least: 1}
mutates: [best]
results:
  out: {shape: [..., steps], dtype: uint8}
limits: [{size: C, most: 2000, reason: it is a toy}]
trials: {attributes: {steps: [2, 5]}}
rules:
  track_maximum.value: {text: It keeps the larger., cases: ["toys:track_maximum:*"]}
"""
REFERENCE = """
import numpy as np
from samebits.backend.collected import plans

@plans("track_maximum", paths=("one", "other"))
def track_maximum(x, best, steps):
    best[...] = np.where(x.astype("f4") > best.astype("f4"), x, best)
    return np.ones((*x.shape[:-1], steps), np.uint8)
"""
PUBLIC = """
from samebits.ops.apply import apply

def track_maximum(x, best, steps, *, backend=None, out=None):
    return apply("track_maximum", backend, out, x=x, best=best, steps=steps)
"""
BACKENDS = """
from samebits.backend import Plan
from samebits.reference import ReferenceBackend

class ForgetsOnOnePath(ReferenceBackend):
    def _bind(self, function, request, work):
        run = super()._bind(function, request, work)
        forgetful = lambda buffers: run({**buffers, "best": buffers["best"].copy()})
        return forgetful if request.path == "other" else run
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = tmp_path_factory.mktemp("tree")
    for part in ("packages", "spec", "conformance/src"):
        shutil.copytree(ROOT / part, root / part, ignore=shutil.ignore_patterns("tests"))
    core = root / "packages/core/src/samebits"
    (root / "spec/operations/track_maximum.yaml").write_text(SIGNATURE)
    (core / "reference/toys.py").write_text(REFERENCE)
    (core / "toys.py").write_text(PUBLIC)
    with (core / "__init__.py").open("a") as file:
        file.write("from samebits import toys\n")
    (root / "backends.py").write_text(BACKENDS)
    shutil.copy(Path(__file__).with_name("outsider.py"), root)
    paths = [str(path) for path in (*root.glob("packages/*/src"), root / "conformance/src")]

    def run(code):
        command = [sys.executable, "-c", f"import sys; sys.path[:0] = {paths}\n{code}"]
        result = subprocess.run(command, capture_output=True, text=True, cwd=root)
        assert not result.returncode, result.stderr
        return result.stdout

    run.root = root
    assert "added" in suite(run, "--freeze")
    return run


def suite(run, *options):
    return run(f"from samebits_conformance import cli; cli.main({[*options, 'toys:*']})")


def test_it_has_cases_of_every_kind_and_passes_them(run):
    families = {name.split(":")[2] for name in suite(run, "--list").split()}
    assert families >= {"tail", "strides", "empty", "extremes", "refused", "huge", "stream"}
    assert " 0 failed, 0 unsupported, 3 not run" in suite(run, "--backend", "reference")


def test_each_of_its_paths_is_forced_and_what_it_mutates_is_compared(run):
    printed = suite(run, "--backend", "backends:ForgetsOnOnePath")
    assert "best differs" in printed
    assert "(variant other)" in printed
    assert "(variant one)" not in printed


def test_a_backend_of_version_1_is_not_asked(run):
    assert "0 failed, 0 unsupported" in suite(run, "--backend", "outsider:Outsider", "--complete")


def test_its_vectors_are_exported(run):
    suite(run, "--export", "vectors")
    case = json.loads((run.root / "vectors/index.json").read_text())["cases"][0]
    assert (case["op"], case["params"]) == ("track_maximum", {"steps": 2})
    assert (list(case["inputs"]), list(case["expected"])) == (["x", "best"], ["out", "best"])


def test_it_is_an_operator_of_torch(run):
    code = """
import torch, samebits.torch
x, best = torch.ones(3, 4), torch.zeros(3, 4)
torch.library.opcheck(torch.ops.samebits.track_maximum, (x, best.clone(), 2, "reference"))
print(torch.ops.samebits.track_maximum(x, best, 2, "reference").shape, best.sum().item())
"""
    assert run(code) == "torch.Size([3, 2]) 12.0\n"


def test_its_fill_reaches_the_kernels(run):
    code = """
from samebits_cuda import compiler
from samebits_cuda.kernel import Kernel
from samebits_vulkan import specialization
compiler._files()["fill.cu"] = "__global__ void fill(float* y) { *y = TRACK_MAXIMUM_X_FILL; }"
print(compiler.compile_kernel(Kernel.of("fill", None), 90).ptx, specialization.header())
"""
    printed = run(code)
    assert f"{-(2**23)}" in printed or "0fFF800000" in printed
    assert "const float TRACK_MAXIMUM_X_FILL = -1.0 / 0.0;" in printed
