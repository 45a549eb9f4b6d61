"""For each of our backends, a hash of what each operation and format compiles and launches.

A report stores the hashes that it ran with, so it is out of date only where one has changed. The
repository's `tools/fingerprints` makes the file.
"""

import functools
import json
from collections.abc import Mapping
from pathlib import Path

from samebits.backend import Backend

FILE = Path(__file__).with_name("fingerprints.json")


@functools.cache
def by_package() -> Mapping[str, Mapping[str, str]]:
    return json.loads(FILE.read_text("utf-8"))["packages"]


def of(backend: Backend) -> Mapping[str, str]:
    """By subject, such as `matmul:nf4`. Empty for the reference and for third-party backends."""
    return by_package().get(type(backend).__module__.partition(".")[0], {})
