"""What is measured, as jobs that each give some rows."""

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

import ours
import peers
import samebits as sb
import timing
from results import Row, Shape
from samebits import spec
from samebits.backend import Encoding, Layout
from timing import Multiplier, Timing

Measure = Callable[..., Timing]

SHAPES: tuple[Shape, ...] = ((14336, 4096), (4096, 4096), (4096, 14336), (28672, 8192))
TOKENS = (1, 4, 16, 64, 512, 4096)
ON_EVERY_SHAPE = ("int4_group", "nf4", "q4_k", "int8_rowwise")
"""The other formats, and all that streams, are measured on the first shape."""
_TRANSPOSED = ("nf4", "int8_rowwise", "int8_tensorwise")
# From here on a call is long, and a round needs few.
_MANY_TOKENS = 512
# Small, so that the GPU keeps up with the host.
_HOST_SHAPE = (1024, 1024)
_NN_SHAPE = (4096, 4096)


class Job(NamedTuple):
    work: str
    by: str
    format: str
    shape: Shape
    run: Callable[["Job", Measure], Iterator[Row]]
    tokens: Sequence[int] = ()

    def row(self, time: Timing, **more: float) -> Row:
        row: Row = {"work": self.work, "by": self.by, "format": self.format, "shape": self.shape}
        times = zip(("us", "low", "high"), time, strict=True)
        return row | more | {name: round(us, 2) for name, us in times}

    @property
    def encoding(self) -> Encoding:
        name, *flags = self.format.split()
        return Encoding.of(name, dict.fromkeys(flags, True))

    @property
    def peer(self) -> peers.Peer | None:
        return next(
            (p for p in peers.MATMULS if (p.name, p.format) == (self.by, self.format)), None
        )

    @property
    def floats(self) -> torch.Tensor:
        return _floats(self.shape)


@functools.lru_cache(maxsize=1)
def _floats(shape: Shape) -> torch.Tensor:
    torch.manual_seed(0)
    floats = torch.randn(shape, dtype=torch.bfloat16, device="cuda")
    floats[0, 0] = floats.abs().max()  # So that the sampled rows hold the tensor's amax.
    return floats


def _copy(job: Job, measure: Measure) -> Iterator[Row]:
    yield job.row(measure(peers.copy(job.floats)), bytes=2 * job.floats.nbytes)


def _stream(job: Job, measure: Measure) -> Iterator[Row]:
    floats, encodes = job.floats, job.work.startswith("quantize")
    if job.by == "ggml":
        time = peers.q4_k_quantize_on_cpu(floats)
    elif job.by == "bitsandbytes":
        build = peers.nf4_quantize if encodes else peers.nf4_dequantize
        time = measure(build(floats), graph=not encodes)
    else:
        floats = floats.T.contiguous().T if job.work.endswith("transposed") else floats
        calls = (ours.quantize if encodes else ours.dequantize)(floats, job.encoding, job.by)
        time = measure(calls, backend=job.by)
    yield job.row(time, bytes=floats.nbytes + Layout.of(job.encoding, job.shape).nbytes)


def _cast(job: Job, measure: Measure) -> Iterator[Row]:
    calls, moved = ours.cast(job.format, ours.casts(job.floats.numel())[job.format], job.by)
    yield job.row(measure(calls, backend=job.by), bytes=moved)


def _rms_norm(job: Job, measure: Measure) -> Iterator[Row]:
    calls = peers.rms_norm(job.floats) if job.by == "torch" else ours.rms_norm(job.floats, job.by)
    yield job.row(measure(calls, backend=job.by), bytes=2 * job.floats.nbytes)


def _multiplier(job: Job) -> Multiplier:
    return (
        job.peer.matmul(job.floats) if job.peer else ours.matmul(job.floats, job.encoding, job.by)
    )


def _x(job: Job, m: int) -> torch.Tensor:
    return torch.randn(m, job.shape[1], dtype=torch.bfloat16, device="cuda")


def _matmul(job: Job, measure: Measure) -> Iterator[Row]:
    return measure_tokens(job, _multiplier(job), measure)


def measure_tokens(job: Job, multiplier: Multiplier, measure: Measure) -> Iterator[Row]:
    for m in job.tokens:
        least = 16 if m < _MANY_TOKENS else 2
        yield job.row(measure(multiplier(_x(job, m)), backend=job.by, least=least), m=m)


def _host(job: Job, measure: Measure) -> Iterator[Row]:
    call = _multiplier(job)(_x(job, 1))[0]
    yield job.row(timing.measure_host(call), m=1)


def _memory(job: Job, measure: Measure) -> Iterator[Row]:
    w, x = ours.weight(job.floats, job.encoding, job.by), _x(job, 16)
    prepared = sb.prepare(w, backend=job.by)
    sb.matmul(x, prepared)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    sb.matmul(x, prepared)
    sizes = {
        "stored": w.nbytes,
        "prepared": prepared.nbytes,
        "call": torch.cuda.max_memory_allocated() - before,
    }
    yield {
        "work": job.work,
        "by": job.by,
        "format": job.format,
        "shape": job.shape,
        "m": len(x),
    } | sizes


def jobs(backends: Sequence[str], shapes: Sequence[Shape], tokens: Sequence[int]) -> Iterator[Job]:
    first, formats = shapes[0], spec.load().formats
    names = [*(name for name, each in formats.items() if each.encoder), "nf4 nested"]
    weights = [name for name in names if formats[name.split()[0]].matmul]
    installed = [peer for peer in peers.MATMULS if peers.is_installed(peer.module)]
    has_bitsandbytes = peers.is_installed("bitsandbytes")

    yield Job("copy", "torch", "bf16", first, _copy)
    on_torch = [by for by in backends if by != "vulkan"]
    for by in ["bitsandbytes"] * has_bitsandbytes + on_torch:
        yield Job("host", by, "nf4", _HOST_SHAPE, _host)
    yield from (
        Job("memory", by, name, first, _memory) for by in on_torch for name in ON_EVERY_SHAPE
    )
    for work in ("quantize", "dequantize"):
        if has_bitsandbytes:
            yield Job(work, "bitsandbytes", "nf4", first, _stream)
        yield from (Job(work, by, name, first, _stream) for by in backends for name in names)
    if "SAMEBITS_LIBGGML" in os.environ:
        yield Job("quantize", "ggml", "q4_k", first, _stream)
    for by in backends:
        yield from (Job("quantize transposed", by, name, first, _stream) for name in _TRANSPOSED)
        yield from (Job("cast", by, name, first, _cast) for name in ours.casts(0))
    yield from (Job("nn", by, "rms_norm", _NN_SHAPE, _rms_norm) for by in (*backends, "torch"))
    for shape in shapes:
        yield from (Job("matmul", p.name, p.format, shape, _matmul, tokens) for p in installed)
        for name in weights if shape == first else ON_EVERY_SHAPE:
            yield from (Job("matmul", by, name, shape, _matmul, tokens) for by in backends)
