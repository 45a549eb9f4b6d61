"""rotary on real tables. A digest covers the inputs, so these freeze `rotary_table` too."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

import samebits as sb
from samebits_conformance.case import Case, Problem
from samebits_conformance.source import Source

_CONTEXT = {"original_max_position_embeddings": 512}
SCALINGS: dict[str, dict[str, Any]] = {
    "default": {},
    "linear": {"factor": 4.0},
    "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **_CONTEXT},
    "yarn": {"factor": 4.0, **_CONTEXT},
}


def cases() -> Iterator[Case]:
    for kind, settings in SCALINGS.items():
        build = functools.partial(_turned, scaling={"rope_type": kind, **settings})
        yield Case(f"nn:rotary:table:scaling={kind}", build)


def _turned(source: Source, scaling: Mapping[str, Any]) -> Problem:
    arguments = {
        "x": source.floats((9, 2, 64)),
        "positions": source.integers((9,), 2048).astype(np.int32),
        "table": sb.nn.rotary_table(2048, 64, 500000.0, scaling),
    }
    return Problem.of("rotary", {**arguments, "interleaved": False})
