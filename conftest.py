"""Fixtures that the tests of several packages share."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from samebits.backend import registry

# In most tests, a call on host arrays that names no backend is the oracle, and gets the reference.
# These are about what a user gets, which is the CPU backend.
_AS_INSTALLED = (
    "packages/cpu/tests/*",
    *(f"packages/core/tests/test_{n}.py" for n in ("commands", "default_backend", "files_gguf")),
    *(f"packages/core/tests/test_torch_{n}.py" for n in ("layers", "models")),
)
_HOST_BACKEND = registry.host_backend
registry.host_backend = lambda: registry.get_backend(registry.REFERENCE)


@pytest.fixture(autouse=True)
def _host_backend(request, monkeypatch):
    if any(map(request.path.match, _AS_INSTALLED)):
        monkeypatch.setattr(registry, "host_backend", _HOST_BACKEND)


@pytest.fixture
def python():
    """Runs code in a fresh process, on the source tree, and gives what it printed."""

    def run(code, **environment):
        paths = os.pathsep.join(map(str, Path(__file__).parent.glob("packages/*/src")))
        environment = {**os.environ, "PYTHONPATH": paths, **environment}
        command = [sys.executable, "-c", textwrap.dedent(code)]
        result = subprocess.run(command, capture_output=True, text=True, env=environment)
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run
