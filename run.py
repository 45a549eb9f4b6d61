"""Runs a nox session on a machine that has nothing but Python: `python3 run.py demo`.

It keeps nox in an environment of its own under .nox/, and passes any further arguments on to the
session.
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
LAUNCHER = ROOT / ".nox" / "launcher"


def main(arguments: list[str]) -> int:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("samebits needs Python 3.11 or later")
    python = LAUNCHER / ("Scripts" if os.name == "nt" else "bin") / "python"
    ready = LAUNCHER / "ready"
    if not ready.exists():
        venv.create(LAUNCHER, clear=True, with_pip=True)
        install = ["-m", "pip", "install", "--quiet", "-c", ROOT / "constraints.txt", "nox"]
        if subprocess.call([python, *map(str, install)]):
            sys.exit("could not install nox, which needs PyPI or a mirror of it")
        ready.touch()
    session = ["-s", arguments[0], "--", *arguments[1:]] if arguments else ["--list"]
    return subprocess.call([python, "-m", "nox", "-f", ROOT / "noxfile.py", *session])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
