"""The folded and the grouped matmul, beside peers that run under the same name of work."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

import ours
import peers
import samebits as sb
from results import FOLDED_FORMATS, FOLDED_PEERS, ON_MMA, OTHER_FORMATS, Row, Shape
from samebits.backend import Backend, Encoding, registry
from samebits.folding import weight
from samebits.ops.call import Call as Placement
from samebits.ops.fold import FoldedWeight
from sweep import Job, Measure, measure_tokens
from timing import Call, Multiplier, copies_for

TOKENS = (1, 16, 64, 128, 256, 512, 4096)
OTHER_TOKENS = (1, 16, 4096)
# samebits has no encoder for these.
_CHANNELS = {"fp8_channel": (torch.float8_e4m3fn, 448), "int8_channel": (torch.int8, 127)}
EXPERTS, CHOICES, EXPERT_SHAPE, GROUPED_TOKENS = 128, 8, (768, 2048), (1, 16, 4096)


def _by_channel(floats: torch.Tensor, format: str) -> sb.QuantizedTensor:
    dtype, largest = _CHANNELS[format]
    scales = floats.float().abs().amax(dim=1) / largest
    codes = floats / scales[:, None]
    planes = {
        "codes": (codes if dtype.is_floating_point else codes.round()).to(dtype),
        "scales": scales,
    }
    return sb.QuantizedTensor.from_planes(format, floats.shape, planes)


@functools.lru_cache(maxsize=1)
def _folded(floats: torch.Tensor, encoding: Encoding) -> tuple[sb.QuantizedTensor, weight.Folded]:
    """The tiles are the same for every backend and every copy, so they are made once."""
    name = encoding.format.name
    w = (
        _by_channel(floats, name)
        if name in _CHANNELS
        else sb.quantize(floats, name, **encoding.params)
    )
    w = sb.to_host(w)
    return w, weight.fold(w.layout, w.planes, None, check=True)


def copies(floats: torch.Tensor, encoding: Encoding, backend: str | Backend) -> list[Any]:
    w, made = _folded(floats, encoding)
    place = Placement(backend, {} if backend_name(backend) == "vulkan" else {"x": floats})
    return [FoldedWeight(w, place, made) for _ in range(copies_for(w.nbytes))]


def backend_name(backend: str | Backend) -> str:
    return registry.get_backend(backend).name


def matmul(floats: torch.Tensor, encoding: Encoding, backend: str | Backend) -> Multiplier:
    weights = copies(floats, encoding, backend)
    sample = sb.prepare(ours.sampled(_folded(floats, encoding)[0]), fold=True)
    return ours.multiplier(weights, sample, backend_name(backend))


def _routings(m: int) -> list[torch.Tensor]:
    """Uniform ones. For few tokens there are enough to reach every expert in turn."""
    order = torch.rand(m, EXPERTS, generator=torch.Generator().manual_seed(0)).argsort(dim=1).int()
    return [
        part.contiguous().cuda()
        for part in torch.split(order, CHOICES, dim=1)[: 16 if m < 512 else 1]
    ]


def grouped(floats: torch.Tensor, encoding: Encoding, backend: str | Backend) -> Multiplier:
    stacks, name = copies(floats, encoding, backend), backend_name(backend)
    w = _folded(floats, encoding)[0]

    def calls(x: torch.Tensor) -> list[Call]:
        placed, routings = (
            ours.copy_for(name, x),
            [ours.copy_for(name, r) for r in _routings(len(x))],
        )
        y = sb.grouped_matmul(placed, stacks[0], routings[0])
        for token, choice in ((0, 0), (len(x) - 1, CHOICES - 1)):
            expert = sb.prepare(w[sb.to_host(routings[0])[token, choice]], fold=True)
            expected = {"out": sb.matmul(sb.to_host(x[token]), expert)}
            ours.require_equal(f"grouped_matmul at M={len(x)}", {"out": y[token][choice]}, expected)
        return [
            functools.partial(sb.grouped_matmul, placed, s, r) for s in stacks for r in routings
        ]

    return calls


def _torch_grouped(floats: torch.Tensor) -> Multiplier:
    """Its tokens are sorted and gathered beforehand, and it does not put its results in order."""
    stacks = [floats.clone().transpose(1, 2) for _ in range(2)]

    def calls(x: torch.Tensor) -> list[Call]:
        routed = [
            (
                x[r.ravel().argsort() // CHOICES],
                r.ravel().bincount(minlength=EXPERTS).cumsum(0).int(),
            )
            for r in _routings(len(x))
        ]
        return [
            functools.partial(torch._grouped_mm, rows, s, ends)
            for s in stacks
            for rows, ends in routed
        ]

    return calls


def _dense(job: Job, measure: Measure) -> Iterator[Row]:
    if job.peer:
        return measure_tokens(job, job.peer.matmul(job.floats), measure)
    backend = registry.get_backend(job.by.split()[0])
    if job.by == ON_MMA:
        backend = backend.forcing("mma", "folded_matmul")
    return measure_tokens(job, matmul(job.floats, job.encoding, backend), measure)


def _grouped(job: Job, measure: Measure) -> Iterator[Row]:
    stack = _stack()
    multiplier = (
        _torch_grouped(stack) if job.by == "torch" else grouped(stack, job.encoding, job.by)
    )
    return measure_tokens(job, multiplier, measure)


@functools.cache
def _stack() -> torch.Tensor:
    return torch.randn(EXPERTS, *EXPERT_SHAPE, dtype=torch.bfloat16, device="cuda")


def jobs(
    backends: Sequence[str], shapes: Sequence[Shape], tokens: Sequence[int] | None
) -> Iterator[Job]:
    for by in ("torch", *backends):
        format = "bf16" if by == "torch" else "int4_group"
        yield Job("grouped", by, format, EXPERT_SHAPE, _grouped, tokens or GROUPED_TOKENS)
    few = tokens or OTHER_TOKENS
    yield Job("formats", "cuBLAS", "bf16", shapes[0], _dense, few)
    for name in ("q8_0", "fp8_block", *OTHER_FORMATS):
        yield from (Job("formats", by, name, shapes[0], _dense, few) for by in backends)
    # Only CUDA's target for the most tokens takes these formats on the other shapes.
    for shape in shapes[1:] if "cuda" in backends else ():
        yield Job("formats", "cuBLAS", "bf16", shape, _dense, few[-1:])
        yield from (Job("formats", "cuda", name, shape, _dense, few[-1:]) for name in OTHER_FORMATS)
    wanted = tokens or TOKENS
    beside = [
        peer
        for peer in peers.MATMULS
        if peer.format in ("bf16", FOLDED_PEERS.get(peer.name)) and peers.is_installed(peer.module)
    ]
    for shape in shapes:
        yield from (Job("folded", peer.name, peer.format, shape, _dense, wanted) for peer in beside)
        for name in FOLDED_FORMATS:
            yield from (Job("folded", by, name, shape, _dense, wanted) for by in backends)
            if "cuda" in backends:
                yield Job("folded", ON_MMA, name, shape, _dense, wanted[-1:])
