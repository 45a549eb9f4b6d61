"""What the wheels and sdists hold. `python3 run.py packages` installs and runs them."""

import email
import subprocess
import sys
import tarfile
import zipfile

import pytest

import samebits as sb
from tools import distributions, installs
from tools.distributions import FOLDERS, ROOT


@pytest.mark.parametrize("name", FOLDERS)
def test_a_package_ships_all_its_files_and_the_licence(name, tmp_path):
    folder, module = ROOT / FOLDERS[name], name.replace("-", "_")
    command = [sys.executable, "-m", "build", "--no-isolation", "-o", tmp_path, folder]
    subprocess.run(command, check=True, capture_output=True)
    stem, licence = f"{module}-{sb.__version__}", (ROOT / "LICENSE").read_bytes()
    with tarfile.open(tmp_path / f"{stem}.tar.gz") as sdist:
        assert sdist.extractfile(f"{stem}/LICENSE").read() == licence
    # The wheel is built from the sdist.
    with zipfile.ZipFile(tmp_path / f"{stem}-py3-none-any.whl") as wheel:
        assert wheel.read(f"{stem}.dist-info/licenses/LICENSE") == licence
        assert f"{module}/py.typed" in wheel.namelist()
        for path in (folder / "src").rglob("*"):
            if path.is_file() and "__pycache__" not in path.parts:
                assert wheel.read(path.relative_to(folder / "src").as_posix()) == path.read_bytes()
        metadata = email.message_from_bytes(wheel.read(f"{stem}.dist-info/METADATA"))
    assert metadata["License-Expression"] == "MIT"
    needs = metadata.get_all("Requires-Dist")
    assert name == "samebits" or f"samebits=={sb.__version__}" in needs
    torch = [need for need in needs if need.startswith("torch") and "== 'torch'" not in need]
    assert bool(torch) == (name == "samebits-triton")


def test_every_package_of_the_checkout_is_listed():
    found = [*ROOT.glob("*/pyproject.toml"), *ROOT.glob("packages/*/pyproject.toml")]
    assert {path.parent for path in found} == {ROOT / folder for folder in FOLDERS.values()}


def test_the_oldest_versions_are_the_lower_bounds():
    assert distributions.oldest("samebits-triton", "interpreter") == {
        "torch": "2.11",
        "triton": "3.6",
    }
    assert distributions.oldest("samebits-cuda", "cuda12")["cuda-bindings"] == "12.8"


@pytest.mark.parametrize(
    ("code", "expect"), [("print('Same bits'); exit(1)", "Same bits"), ("print('No')", "Same bits")]
)
def test_an_install_fails_on_the_wrong_status_or_output(tmp_path, code, expect):
    with pytest.raises(installs.Failure):
        installs.Environment(tmp_path).run("python", "-c", code, expect=expect)


def test_a_fresh_environment_cannot_see_the_checkout(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "packages/core/src"))
    command = ("python", "-c", "import samebits")
    with pytest.raises(installs.Failure, match="No module named 'samebits'"):
        installs.Environment(tmp_path).run(*command)
