"""The speeds that the project aims at, and how far a run got."""

import statistics
from collections.abc import Iterator
from typing import NamedTuple

from results import BACKENDS, Results, Row, Shape
from samebits import spec

# ggml d99724f2's Q4_K on CUDA, and cuBLAS bf16 in the same run on an H200, in µs.
_GGML_TOKENS = (1, 16, 4096)
_GGML_AND_CUBLAS = {
    (14336, 4096): ((19.7, 38.1, 2609), (32.7, 33.2, 609)),
    (4096, 4096): ((7.8, 17.2, 782), (13.6, 14.2, 175)),
    (4096, 14336): ((17.5, 39.0, 2689), (34.0, 34.5, 591)),
    (28672, 8192): ((59.5, 125, 10429), (114, 115, 2445)),
}
_SEARCHED = [
    name for name, f in spec.load().formats.items() if isinstance(f.encoder, spec.Searching)
]


class Speedup(NamedTuple):
    """At least `ratio` times as fast as the peer, as a geometric mean over the shapes."""

    backend: str
    format: str
    m: int
    peer: str
    ratio: float
    on_each_shape: float = 0


_SPEEDUPS = (
    *(Speedup("cuda", "int4_group", m, "Humming", 1.15, 1.0) for m in (1, 4, 16)),
    Speedup("cuda", "int4_group", 64, "Humming", 1.0),
    Speedup("cuda", "int4_group", 4096, "cuBLAS", 0.9),
    *(Speedup("cuda", "nf4", m, "bitsandbytes", r) for m, r in ((1, 2), (16, 4))),
    *(Speedup("cuda", "q4_k", m, "ggml", r) for m, r in ((1, 1.25), (16, 2), (4096, 1.2))),
    *(Speedup("triton", "int4_group", m, "GemLite", r) for m, r in ((1, 1), (16, 1.5), (512, 1.5))),
    *(Speedup(backend, "int8_rowwise", 4096, "cuBLAS", 1.5) for backend in ("triton", "cuda")),
)
_VULKAN_OVER_CUDA = 1.5
# Of copy bandwidth: on Triton and CUDA, and on Vulkan.
_SHARES = {
    "dequantize": (0.85, 0.75),
    "cast": (0.85, 0.75),
    "nn": (0.75, 0.6),
    "model": (0.8, 0.65),
    "quantize": (0.65, 0.5),
    "quantize transposed": (0.65, 0.5),
}
# On Triton, CUDA and Vulkan: in µs, or in multiples of the faster peer's time.
_ATTENTION_US = {"causal, 4,096 tokens": (560, 400, 2000), "decode, 16 of 4,096": (70, 60, 100)}
_ATTENTION_OVER_PEER = (1.3, 1, 2)


class Outcome(NamedTuple):
    work: str
    backend: str
    target: str
    reached: str
    met: bool


def _peer_us(results: Results, target: Speedup, shape: Shape) -> float | None:
    cublas = results.matmul_us("cuBLAS", "bf16", shape, target.m)
    if target.peer == "cuBLAS":
        return cublas
    if target.peer != "ggml":
        return results.matmul_us(target.peer, target.format, shape, target.m)
    if cublas is None or shape not in _GGML_AND_CUBLAS:
        return None
    ggml, its_cublas = (times[_GGML_TOKENS.index(target.m)] for times in _GGML_AND_CUBLAS[shape])
    return cublas * ggml / its_cublas


def _speedups(results: Results) -> Iterator[Outcome]:
    for target in _SPEEDUPS:
        rows = results.rows("matmul", by=target.backend, format=target.format, m=target.m)
        ratios = [
            theirs / row["us"]
            for row in rows
            if (theirs := _peer_us(results, target, row["shape"]))
        ]
        if ratios:
            mean, wanted = statistics.geometric_mean(ratios), f"{target.ratio:g}x {target.peer}"
            wanted += f", no shape below {target.on_each_shape:g}x" * bool(target.on_each_shape)
            reached = f"{mean:.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
            met = mean >= target.ratio and min(ratios) >= target.on_each_shape
            yield Outcome(
                f"`{target.format}`, M = {target.m}", target.backend, wanted, reached, met
            )


def _vulkan(results: Results) -> Iterator[Outcome]:
    for m in results.distinct("matmul", "m", by="vulkan"):
        ratios: dict[str, list[float]] = {}
        for row in results.rows("matmul", by="vulkan", m=m):
            if cuda := results.matmul_us("cuda", row["format"], row["shape"], m):
                ratios.setdefault(row["format"], []).append(row["us"] / cuda)
        if means := [statistics.geometric_mean(each) for each in ratios.values()]:
            wanted, reached = (
                f"{_VULKAN_OVER_CUDA}x CUDA's time",
                f"{min(means):.2f}x to {max(means):.2f}x",
            )
            yield Outcome(
                f"every format, M = {m}", "vulkan", wanted, reached, max(means) <= _VULKAN_OVER_CUDA
            )


def _streams(results: Results) -> Iterator[Outcome]:
    def counts(row: Row) -> bool:
        return row["work"] != "quantize" or row["format"] not in _SEARCHED

    for work, wanted in _SHARES.items():
        for backend in BACKENDS if results.copy_bytes_per_us else ():
            least = wanted[backend == "vulkan"]
            shares = {
                row["format"]: results.share_of_copy(row)
                for row in results.rows(work, by=backend)
                if counts(row)
            }
            if shares:
                below = ", ".join(f"`{name}`" for name, share in shares.items() if share < least)
                reached = (
                    f"{min(shares.values()):.0%} to {max(shares.values()):.0%}"
                    + f"; below: {below}" * bool(below)
                )
                yield Outcome(work, backend, f"{least:.0%} of copy", reached, not below)


def _attention(results: Results) -> Iterator[Outcome]:
    for row in (row for row in results.rows("attention") if row["by"] in BACKENDS):
        work, index = row["format"], list(BACKENDS).index(row["by"])
        peers = [r["us"] for r in results.rows("attention", format=work) if r["by"] not in BACKENDS]
        if work in _ATTENTION_US or peers:
            most = (
                _ATTENTION_US[work][index]
                if work in _ATTENTION_US
                else _ATTENTION_OVER_PEER[index] * min(peers)
            )
            yield Outcome(
                f"attention, {work}",
                row["by"],
                f"{most:,.0f} µs",
                f"{row['us']:,.0f} µs",
                row["us"] <= most,
            )


def _host(results: Results) -> Iterator[Outcome]:
    for theirs in results.rows("host", by="bitsandbytes"):
        for row in (row for row in results.rows("host") if row["by"] in BACKENDS):
            wanted = f"bitsandbytes' {theirs['us']:.1f} µs"
            yield Outcome(
                "host time of a call",
                row["by"],
                wanted,
                f"{row['us']:.1f} µs",
                row["us"] <= theirs["us"],
            )


def outcomes(results: Results) -> list[Outcome]:
    """Of those targets that the run has figures for."""
    return [
        *_speedups(results),
        *_vulkan(results),
        *_streams(results),
        *_attention(results),
        *_host(results),
    ]
