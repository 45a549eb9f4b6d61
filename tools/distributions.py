"""The packages of this repository, and what their manifests ask for."""

import re
import tomllib
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
FOLDERS = {
    "samebits": "packages/core",
    "samebits-cpu": "packages/cpu",
    "samebits-triton": "packages/triton",
    "samebits-cuda": "packages/cuda",
    "samebits-vulkan": "packages/vulkan",
    "samebits-conformance": "conformance",
}


def project(name: str) -> dict[str, Any]:
    return tomllib.loads((ROOT / FOLDERS[name] / "pyproject.toml").read_text("utf-8"))["project"]


def oldest(name: str, extra: str | None = None) -> dict[str, str]:
    """The lowest version that the package allows of each dependency that has one."""
    manifest = project(name)
    wanted = manifest["dependencies"] + (manifest["optional-dependencies"][extra] if extra else [])
    return {m[1]: m[2] for each in wanted if (m := re.match(r"(.+)>=([\d.]+)", each))}
