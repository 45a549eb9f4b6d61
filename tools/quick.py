"""What `python3 run.py quick` checks, by the files that have changed."""

import fnmatch
import subprocess
from typing import NamedTuple

from tools.distributions import ROOT

_CORE, _CORE_TESTS = "packages/core/src/samebits", "packages/core/tests/test_"


class Checks(NamedTuple):
    tests: tuple[str, ...] = ()
    """Patterns of files."""
    suites: tuple[str, ...] = ()
    """Backends, each of which runs a sample."""


_ARITHMETIC = Checks(
    tuple(
        f"{_CORE_TESTS}{name}.py"
        for name in ("api", "cast", "folded", "nn", "spec", "stacks", "version_1")
    ),
    ("triton", "vulkan", "reference"),
)
# The first that matches a file counts.
_BY_FILE = {
    "*.md": Checks(("tools/tests/test_examples.py", "tools/tests/test_site_*.py")),
    "*/fingerprints.json": Checks(),
    f"{_CORE}/files/*": Checks((f"{_CORE_TESTS}files*.py",)),
    f"{_CORE}/cli/*": Checks((f"{_CORE_TESTS}commands.py", f"{_CORE_TESTS}files_output.py")),
    f"{_CORE}/model/*": Checks((f"{_CORE_TESTS}model*.py",)),
    f"{_CORE}/torch/*": Checks((f"{_CORE_TESTS}torch_*.py",)),
    "packages/core/*": _ARITHMETIC,
    "spec/*": _ARITHMETIC,
    "packages/cpu/*": Checks(("packages/cpu/tests/test_*.py",), ("cpu",)),
    "packages/triton/*": Checks(("packages/triton/tests/test_properties.py",), ("triton",)),
    "packages/cuda/*": Checks(("packages/cuda/tests/test_*.py",)),
    "packages/vulkan/*": Checks(("packages/vulkan/tests/test_[als]*.py",), ("vulkan",)),
    "conformance/*": Checks(("conformance/tests/test_[bc]*.py",), ("reference",)),
    "benchmarks/*": Checks(("benchmarks/tests/test_*.py",)),
    "examples/*": Checks((f"{_CORE_TESTS}torch_examples.py",)),
    "tools/*": Checks(("tools/tests/test_*.py",)),
}


def changed(since: str) -> list[str]:
    commands = (("diff", "--name-only", since), ("ls-files", "--others", "--exclude-standard"))
    listed = (subprocess.check_output(["git", *each], cwd=ROOT, text=True) for each in commands)
    return [path for text in listed for path in text.splitlines()]


def checks(paths: list[str]) -> Checks:
    """With the tests as files that exist. A changed file of tests stands for itself."""
    found = []
    for path in paths:
        if fnmatch.fnmatch(path, "*/tests/test_*.py"):
            found.append(Checks((path,)))
        else:
            found += [each for name, each in _BY_FILE.items() if fnmatch.fnmatch(path, name)][:1]
    files = {file for each in found for pattern in each.tests for file in ROOT.glob(pattern)}
    return Checks(
        tuple(sorted(file.relative_to(ROOT).as_posix() for file in files)),
        tuple(dict.fromkeys(backend for each in found for backend in each.suites)),
    )
