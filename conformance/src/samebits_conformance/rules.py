"""Which cases check which rule. Each rule of the spec names its cases by patterns."""

import fnmatch
from collections.abc import Collection

from samebits import spec


def rules_of(case_name: str) -> list[str]:
    return [
        name
        for name, rule in spec.load().rules.items()
        if any(fnmatch.fnmatchcase(case_name, pattern) for pattern in rule.cases)
    ]


def uncovered(rules: spec.Spec, case_names: Collection[str]) -> list[str]:
    """Each pattern of a rule that matches no case."""
    return [
        f"rule {name} has no case matching {pattern}"
        for name, rule in rules.rules.items()
        for pattern in rule.cases
        if not fnmatch.filter(case_names, pattern)
    ]
