"""A share of the suite that still checks every rule."""

import fnmatch
import hashlib
from collections.abc import Sequence

from samebits import spec
from samebits_conformance.case import Case


def sample(cases: Sequence[Case], percent: int) -> list[Case]:
    """The cases whose names hash below `percent`, and one for each pattern of a rule and for each
    operation and format. The same names always give the same choice.
    """
    ranked = sorted((case for case in cases if not case.needs_gpu), key=_rank)
    names = [case.name for case in ranked]
    chosen = {case.name for case in cases if _rank(case) < percent}
    patterns = [pattern for rule in spec.load().rules.values() for pattern in rule.cases]
    for pattern in {*patterns, *(f"{case.subject}:*" for case in cases)}:
        matching = fnmatch.filter(names, pattern)
        # A refusal or an empty tensor runs no kernel.
        running = [name for name in matching if ":refused:" not in name and ":empty:" not in name]
        chosen.update((running or matching)[:1])
    return [case for case in cases if case.name in chosen]


def _rank(case: Case) -> float:
    return int.from_bytes(hashlib.sha256(case.name.encode()).digest()[:4]) * 100 / 2**32
