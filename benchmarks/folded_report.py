"""The folded matmul's targets, how far a run got, and its times, as tables."""

import statistics
from collections.abc import Iterator
from typing import NamedTuple

from results import BACKENDS, FOLDED_FORMATS, ON_MMA, Results, Shape
from tables import table, time_cell

_FOUR_BITS = FOLDED_FORMATS[:5]
_NAMES = {**BACKENDS, ON_MMA: "CUDA on `mma.sync`"}
_TITLES = {
    "folded": "Folded,",
    "formats": "The other formats,",
    "grouped": "Grouped, 8 of 128 experts of",
}
_PEER_FORMATS = {"Humming": "int4_group", "cuBLAS": "bf16", "torch": "bf16"}


class Target(NamedTuple):
    """So many times as fast as the peer in each format, as a geometric mean over the shapes."""

    m: int
    peer: str
    ratios: dict[str, float]
    formats: tuple[str, ...] = FOLDED_FORMATS
    work: str = "folded"


def _each(cuda: float, triton: float, vulkan: float) -> dict[str, float]:
    return {"cuda": cuda, "triton": triton, "vulkan": vulkan}


TARGETS = (
    *(Target(m, "Humming", _each(1.25, 0.9, 0.8), ("int4_group",)) for m in (1, 16)),
    Target(64, "Humming", _each(1.15, 0.8, 0.65), ("int4_group",)),
    *(Target(m, "cuBLAS", _each(2.1, 1.5, 1.3), _FOUR_BITS) for m in (1, 16)),
    *(Target(m, "cuBLAS", _each(1.0, 0.7, 0.45)) for m in (128, 256)),
    Target(512, "cuBLAS", _each(1.1, 0.85, 0.45)),
    Target(4096, "cuBLAS", _each(1.35, 1.25, 0.45)),
    Target(4096, "cuBLAS", {ON_MMA: 0.8}),
    *(Target(m, "torch", _each(2, 1.3, 0), ("int4_group",), "grouped") for m in (1, 16)),
    Target(4096, "torch", _each(1, 0.9, 0), ("int4_group",), "grouped"),
)


def speedups(results: Results, target: Target, by: str) -> dict[str, float]:
    """By format, where the run has figures."""
    found, peer = {}, (target.peer, _PEER_FORMATS[target.peer])
    for format in target.formats:
        ratios = [
            theirs / row["us"]
            for row in results.rows(target.work, by=by, format=format, m=target.m)
            if (theirs := _peer_us(results, peer, row["shape"], target))
        ]
        if ratios:
            found[format] = statistics.geometric_mean(ratios)
    return found


def _peer_us(results: Results, peer: tuple[str, str], shape: Shape, target: Target) -> float | None:
    """From the same run or, if that lacks the peer, from the run of the unfolded matmul."""
    own = results.matmul_us(*peer, shape, target.m, target.work)
    return own or results.matmul_us(*peer, shape, target.m)


def _cell(results: Results, target: Target, by: str) -> str:
    if not (found := speedups(results, target, by)):
        return ""
    wanted = target.ratios[by]
    text = " to ".join(dict.fromkeys(f"{end(found.values()):.2f}x" for end in (min, max)))
    below = [f"`{format}`" for format, ratio in found.items() if ratio < wanted]
    if below:
        which = "" if len(below) == len(found) else f" for {', '.join(below)}"
        return f"{text}, **below {wanted:g}x**{which}"
    return f"{text} ({wanted:g}x)" if wanted else text


def _target_row(results: Results, target: Target) -> tuple[str, ...]:
    formats = {1: "`int4_group`", len(_FOUR_BITS): "4-bit"}.get(len(target.formats), "all")
    how = ", grouped" * (target.work == "grouped") + ", on `mma.sync`" * (ON_MMA in target.ratios)
    cells = [_cell(results, target, by) for by in target.ratios]
    return f"{target.m}{how}", formats, target.peer, *cells, *[""] * (len(BACKENDS) - len(cells))


def section(results: Results) -> Iterator[str]:
    yield from ("## The folded matmul", "")
    yield (
        "A ratio says how many times as fast as the peer it is, as a geometric mean over the four "
        "shapes. A range is over the formats, and a target that is met is in brackets."
    )
    yield ""
    rows = (_target_row(results, target) for target in TARGETS)
    yield from table(("Tokens", "Formats", "Against", "CUDA", "Triton", "Vulkan"), rows, texts=6)
    for work, title in _TITLES.items():
        for shape in results.distinct(work, "shape"):
            tokens = results.distinct(work, "m", shape=shape)
            times = (
                (
                    f"`{f}`",
                    _NAMES.get(by, by),
                    *(time_cell(results.matmul_us(by, f, shape, m, work)) for m in tokens),
                )
                for f, by in results.distinct(work, "format", "by", shape=shape)
            )
            yield from (f"### {title} {shape[0]} x {shape[1]}", "")
            yield from table(("µs", "", f"M = {tokens[0]}", *map(str, tokens[1:])), times, texts=2)
