"""The frozen digests of every case's inputs and expected bytes.

The reference and the kernels both read the spec, so a typo there would move them together. These
would not move.
"""

import functools
import hashlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np

import samebits as sb
from samebits import arrays
from samebits.arrays import HostArray
from samebits_conformance.case import Problem, Program

FILE = Path(__file__).with_name("digests.txt")


def inputs(problem: Problem | Program) -> dict[str, HostArray]:
    named: dict[str, HostArray] = {}
    if isinstance(problem, Program):
        given: Mapping[str, object] = problem.inputs
    else:
        given = {"x": problem.x, "w": problem.w, "bias": problem.bias}
        given = {n: v for n, v in given.items() if v is not None} | dict(problem.arguments)
    for name, operand in given.items():
        if isinstance(operand, sb.QuantizedTensor | sb.FoldedActivations):
            named |= {f"{name}.{plane}": array for plane, array in operand.planes.items()}
        elif isinstance(operand, np.ndarray):
            named[name] = operand
    return named


def digest(problem: Problem | Program, expected: Mapping[str, HostArray]) -> str:
    hasher = hashlib.sha256()
    for name, array in (*inputs(problem).items(), *expected.items()):
        hasher.update(f"{name} {arrays.dtype(array)} {list(array.shape)}\n".encode())
        hasher.update(array.tobytes())
    return hasher.hexdigest()[:16]


@functools.cache
def frozen() -> Mapping[str, str]:
    lines = FILE.read_text(encoding="ascii").splitlines()
    return {name: value for value, name in (line.split() for line in lines)}


def freeze(new: Mapping[str, str]) -> int:
    """Adds the digests of cases that have none, and gives their number. It never changes one."""
    merged = {**new, **frozen()}
    added = len(merged) - len(frozen())
    FILE.write_text("".join(f"{merged[name]} {name}\n" for name in sorted(merged)), "ascii")
    frozen.cache_clear()
    return added
