"""Every case, derived from the spec: a new format or operation needs no change here."""

import fnmatch
import functools
from collections.abc import Mapping, Sequence

import samebits as sb
from samebits import spec
from samebits_conformance.case import Case
from samebits_conformance.cases import (
    attention,
    casts,
    dequantize,
    fold_activations,
    folded,
    fused,
    gpu,
    hazards,
    matmul,
    models,
    nested,
    prepare,
    quantize,
    refusals,
    rotary_tables,
    seeded,
    signatures,
)


@functools.cache
def all_cases() -> Mapping[str, Case]:
    modules = (
        *(quantize, dequantize, prepare, matmul, nested),
        *(hazards, refusals, seeded, gpu, folded, fused),
    )
    formats = spec.load().formats.values()
    found = (case for module in modules for format in formats for case in module.cases(format))
    plain = (op for op in spec.load().operations.values() if op.namespace)
    written = (*casts.FORMS, *attention.OPERATIONS)
    derived = (case for op in plain if op.name not in written for case in signatures.cases(op))
    # Sizes derived in different ways may coincide, and are then one case.
    return {
        case.name: case
        for case in (
            *found,
            *casts.cases(),
            *fold_activations.cases(),
            *attention.cases(),
            *rotary_tables.cases(),
            *derived,
            *models.cases(),
        )
    }


def select(patterns: Sequence[str] = (), skip: Sequence[str] = ()) -> list[Case]:
    """The cases that match any of `patterns`, or all, less those that match any of `skip`."""
    cases = all_cases()
    for pattern in (*patterns, *skip):
        if not fnmatch.filter(cases, pattern):
            raise sb.ArgumentError(f"no case matches {pattern!r}; --list shows the names")
    selected = [
        case
        for name, case in cases.items()
        if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns or ["*"])
        and not any(fnmatch.fnmatchcase(name, pattern) for pattern in skip)
    ]
    if not selected:
        raise sb.ArgumentError("every selected case is skipped")
    return selected
