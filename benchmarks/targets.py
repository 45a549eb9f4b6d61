"""Every speed that the project aims at on an H200, and how far the results get."""

import statistics
from collections.abc import Iterator
from typing import Any, NamedTuple

from results import BACKENDS, FOLDED_FORMATS, ON_MMA, OTHER_FORMATS, Results, Row
from samebits import spec

# What a target can be given in, other than a ratio to a peer.
RATE, TIME, MEMORY, MORE_MEMORY = "tokens/s", "µs", "MiB", "% more memory than bitsandbytes"
CEILINGS = (TIME, MEMORY, MORE_MEMORY)
UNITS = (RATE, *CEILINGS)


class Target(NamedTuple):
    """It holds for each format, as a geometric mean over the shapes."""

    work: str
    m: int | None
    against: str
    """A peer, or a unit."""
    wanted: dict[str, float]
    formats: tuple[str, ...] = ()
    """With none, all that were measured."""
    shapes: int = 1
    """How many it takes to judge it."""
    on_worst_shape: bool = False


def _on(*wanted: float) -> dict[str, float]:
    """On CUDA, Triton and Vulkan, as far as they are given."""
    return dict(zip(BACKENDS, wanted, strict=False))


def _each(work: str, tokens: tuple[int, ...], *fields: Any, **named: Any) -> Iterator[Target]:
    return (Target(work, m, *fields, **named) for m in tokens)


_INT4, _FOUR_BITS = ("int4_group",), ("int4_group", "nf4", "nf4 nested", "mxfp4", "q4_k")
# Arithmetic bounds a search for scales, so a copy is no measure of it.
_SEARCHED = [n for n, f in spec.load().formats.items() if isinstance(f.encoder, spec.Searching)]

TARGETS = (
    Target("generate", 1, RATE, _on(450, 300, 250)),
    Target("generate", 16, RATE, _on(6000, 4000, 2800)),
    Target("generate", 64, RATE, _on(13000, 9000, 6000)),
    Target("generate", 4096, RATE, _on(48000, 40000, 15000)),
    *_each("generate", (1, 16, 64, 4096), MEMORY, _on(1024, 1024, 1024)),
    Target("transformers", 1, "bitsandbytes", _on(1.5, 1.5)),
    Target("transformers", 16, "bitsandbytes", _on(2, 2)),
    Target("transformers", 4096, "bitsandbytes", _on(1.1, 1.1)),
    *_each("transformers", (1, 16, 4096), "bitsandbytes", {"cuda reproducible": 1}),
    *_each("transformers", (1, 16, 4096), MORE_MEMORY, _on(1, 1)),
    *_each("folded", (1, 16), "Humming", _on(1.25, 0.9, 0.8), _INT4, shapes=4),
    Target("folded", 64, "Humming", _on(1.15, 0.8, 0.65), _INT4, shapes=4),
    *_each("folded", (1, 16), "cuBLAS", _on(2.1, 1.5, 1.3), _FOUR_BITS, shapes=4),
    *_each("folded", (128, 256), "cuBLAS", _on(1, 0.7, 0.45), FOLDED_FORMATS, shapes=4),
    Target("folded", 512, "cuBLAS", _on(1.1, 0.85, 0.45), FOLDED_FORMATS, shapes=4),
    Target("folded", 4096, "cuBLAS", _on(1.35, 1.25, 0.45), FOLDED_FORMATS, shapes=4),
    Target("folded", 4096, "cuBLAS", {ON_MMA: 0.8}, FOLDED_FORMATS, shapes=4),
    *_each("formats", (1, 16), "q8_0", _on(1), (*OTHER_FORMATS, "fp8_block")),
    Target("formats", 4096, "cuBLAS", _on(1.35), OTHER_FORMATS, shapes=4),
    *_each("grouped", (1, 16), "torch", _on(2, 1.3), _INT4),
    Target("grouped", 4096, "torch", _on(1, 0.9), _INT4),
    *_each("matmul", (1, 4, 16), "Humming", _on(1.15), _INT4, shapes=4),
    *_each("matmul", (1, 4, 16), "Humming", _on(1), _INT4, shapes=4, on_worst_shape=True),
    Target("matmul", 64, "Humming", _on(1), _INT4, shapes=4),
    Target("matmul", 4096, "cuBLAS", _on(0.9), _INT4, shapes=4),
    Target("matmul", 1, "GemLite", {"triton": 1}, _INT4, shapes=4),
    *_each("matmul", (16, 512), "GemLite", {"triton": 1.5}, _INT4, shapes=4),
    Target("matmul", 1, "bitsandbytes", _on(2), ("nf4",), shapes=4),
    Target("matmul", 16, "bitsandbytes", _on(4), ("nf4",), shapes=4),
    Target("matmul", 1, "ggml", _on(1.25), ("q4_k",), shapes=4),
    Target("matmul", 16, "ggml", _on(2), ("q4_k",), shapes=4),
    Target("matmul", 4096, "ggml", _on(1.2), ("q4_k",), shapes=4),
    Target("matmul", 4096, "cuBLAS", _on(1.5, 1.5), ("int8_rowwise",), shapes=4),
    *_each("matmul", (1, 4, 16, 64, 512, 4096), "cuda", {"vulkan": 1 / 1.5}),
    Target("host", 1, "bitsandbytes", _on(1, 1), ("nf4",)),
    Target("attention", None, TIME, _on(400, 560, 2000), ("causal, 4,096 tokens",)),
    Target("attention", None, TIME, _on(60, 70, 100), ("decode, 16 of 4,096",)),
    Target("attention", None, "the faster peer", _on(1, 1 / 1.3, 0.5), ("decode, 1 of 256",)),
    Target("attention", None, "the faster peer", _on(1, 1 / 1.3, 0.5), ("decode, 1 of 32,768",)),
    Target("model", None, "a copy", _on(0.8, 0.8, 0.65)),
    Target("nn", None, "a copy", _on(0.75, 0.75, 0.6)),
    Target("quantize", None, "a copy", _on(0.65, 0.65, 0.5)),
    Target("quantize transposed", None, "a copy", _on(0.65, 0.65, 0.5)),
    Target("dequantize", None, "a copy", _on(0.85, 0.85, 0.75)),
    Target("cast", None, "a copy", _on(0.85, 0.85, 0.75)),
)


class Outcome(NamedTuple):
    figures: dict[str, float]
    """By format."""
    missed: list[str]
    complete: bool
    """Whether every format was measured, on every shape."""


def _figure(results: Results, row: Row, against: str) -> float | None:
    if against == MORE_MEMORY:
        ours, theirs = row.get("peak_mib"), results.beside(row, by="bitsandbytes").get("peak_mib")
        return 100 * (ours - theirs) / theirs if ours and theirs else None
    if against in UNITS:
        return row.get({RATE: "speed", TIME: "us", MEMORY: "working_mib"}[against])
    return results.ratio(row, against)


def outcome(results: Results, target: Target, by: str) -> Outcome:
    found: dict[str, list[float]] = {format: [] for format in target.formats}
    for row in results.rows(target.work, by=by, m=target.m):
        searched = target.work == "quantize" and row["format"] in _SEARCHED
        counts = row["format"] in target.formats if target.formats else not searched
        if counts and (figure := _figure(results, row, target.against)) is not None:
            found.setdefault(row["format"], []).append(figure)
    # A target in units has one row, which may be zero or negative.
    summary = min if target.on_worst_shape or target.against in UNITS else statistics.geometric_mean
    figures = {format: summary(each) for format, each in found.items() if each}
    sign = -1 if target.against in CEILINGS else 1
    missed = [format for format, each in figures.items() if sign * each < sign * target.wanted[by]]
    complete = bool(found) and all(len(each) >= target.shapes for each in found.values())
    return Outcome(figures, missed, complete)
