import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from samebits import spec

CORE = Path(__file__).parents[1]


@pytest.mark.parametrize("how", [["--wheel"], []], ids=["from the checkout", "through the sdist"])
def test_the_wheel_carries_the_spec(tmp_path, how):
    command = [sys.executable, "-m", "build", "--no-isolation", *how, "-o", tmp_path, CORE]
    subprocess.run(command, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    assert spec.read(tmp_path / "site/samebits/spec/data").digest == spec.load().digest
    assert (tmp_path / "site/samebits/spec/data/schema.json").is_file()
