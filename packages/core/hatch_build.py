"""Puts the repository's spec inside the package.

From a checkout, the spec is two folders up and is added to the wheel or sdist. An sdist already
has it in place, and an editable install reads the checkout's. A static `force-include` would fail
from an sdist, and a symlink where git has none.
"""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_INSIDE = "samebits/spec/data"


class SpecHook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        if version == "editable" or (root / "src" / _INSIDE).is_dir():
            return
        target = f"src/{_INSIDE}" if self.target_name == "sdist" else _INSIDE
        build_data["force_include"][str(root.parents[1] / "spec")] = target
