"""Unpacks Debian's packages into a folder. It needs no root, and installs nothing."""

import subprocess
import sysconfig
from collections.abc import Sequence
from pathlib import Path


def run(*command: str | Path) -> None:
    subprocess.run(command, check=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def libraries(root: Path) -> Path:
    return root / "usr/lib" / sysconfig.get_config_var("MULTIARCH")


def unpack(root: Path, packages: Sequence[str]) -> None:
    """Unpacks the packages, and those that they depend on and the system lacks."""
    for part in ("lists/partial", "cache/archives/partial"):
        (root / part).mkdir(parents=True, exist_ok=True)
    # Docker's images hook a clean-up of the system's cache to each update.
    (root / "apt.conf").write_text(
        "#clear APT::Update::Post-Invoke;\n#clear APT::Update::Post-Invoke-Success;\n"
    )
    places = (f"-oDir::State::Lists={root / 'lists'}", f"-oDir::Cache={root / 'cache'}")
    apt = ("apt-get", "--yes", "-c", root / "apt.conf", "-oDebug::NoLocking=1", *places)
    run(*apt, "update")
    run(*apt, "install", "--download-only", "--reinstall", "--no-install-recommends", *packages)
    for package in root.glob("cache/archives/*.deb"):
        run("dpkg", "--extract", package, root)
