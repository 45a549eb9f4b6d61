"""What ages a report, and what does not."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from samebits_conformance import fingerprints
from tools.distributions import ROOT
from tools.fingerprints import text

CUDA = "packages/cuda/src/samebits_cuda"
TRITON = "packages/triton/src/samebits_triton"
VULKAN = "packages/vulkan/src/samebits_vulkan"
SOME = """
from samebits_conformance import select
from tools.fingerprints import text
print(text(select(["quantize:q8_0:values:*", "dequantize:nf4:codes:*", "cast:*:known:*"])))
"""


def test_the_file_is_current():
    assert fingerprints.FILE.read_text() == text(), "run `python3 run.py generate`"


def after(folder, *edits):
    for part in ("packages", "spec"):
        shutil.copytree(ROOT / part, folder / part, ignore=shutil.ignore_patterns("tests"))
    for file, old, new in edits:
        content = (folder / file).read_text()
        assert old in content
        (folder / file).write_text(content.replace(old, new, 1))
    paths = [*folder.glob("packages/*/src"), ROOT / "conformance/src", ROOT]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    printed = subprocess.check_output([sys.executable, "-c", SOME], env=environment, cwd=folder)
    packages = json.loads(printed)["packages"]
    return {(p, subject, h) for p, hashes in packages.items() for subject, h in hashes.items()}


@pytest.fixture(scope="module")
def before(tmp_path_factory):
    return after(tmp_path_factory.mktemp("unchanged"))


def test_comments_and_code_that_is_not_reached_age_nothing(before, tmp_path):
    edits = [
        (f"{CUDA}/kernels/floats.cuh", "// Keeps", "DEVICE int one() { return 1; }\n// It keeps"),
        (f"{TRITON}/kernels/floats.py", "@triton.jit\n", "ONE = 1  # Unused.\n@triton.jit\n"),
        (f"{TRITON}/kernels/encoders.py", "Needs no clamp", "It needs no clamp"),
        ("packages/core/src/samebits/formats/constants.py", '"TENTH"', '"NEW": 1, "TENTH"'),
        ("packages/core/src/samebits/formats/constants.py", '"PADDED"', '"ALSO": 1, "PADDED"'),
        ("spec/arithmetic.yaml", "Work is queued", "All work is queued"),
    ]
    assert after(tmp_path, *edits) == before


def test_a_change_ages_the_operations_that_it_reaches(before, tmp_path):
    edits = [
        (f"{CUDA}/kernels/cast.cu", "struct Arguments", "struct alignas(16) Arguments"),
        (f"{TRITON}/kernels/encoders.py", "floats.bits_of(scaled) | 1", "floats.bits_of(scaled)"),
        (f"{VULKAN}/tuning.py", "DEQUANTIZE_RUNS = 4", "DEQUANTIZE_RUNS = 2"),
    ]
    changed = {(package, s.partition(":")[0]) for package, s, _ in after(tmp_path, *edits) - before}
    assert changed == {
        ("samebits_cuda", "cast"),
        ("samebits_triton", "quantize"),
        ("samebits_vulkan", "dequantize"),
    }


def test_a_change_in_core_ages_every_backend(before, tmp_path):
    edit = "packages/core/src/samebits/formats/constants.py", '"limit", 1))', '"limit", 1) - 1)'
    changed = {(package, subject) for package, subject, _ in after(tmp_path, edit) - before}
    assert {p for p, subject in changed if subject == "quantize:q8_0"} == {
        *fingerprints.by_package()
    }
