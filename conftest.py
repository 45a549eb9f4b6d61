"""Fixtures that the tests of several packages share."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest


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
