"""Attention and the streaming operations of a model. A sample of each is checked first."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import ours
import samebits as sb
from results import Row
from sweep import Job, Measure
from timing import copies_for

HEADS, KEY_HEADS, HEAD_SIZE, PAGE, TOKENS = 32, 8, 128, 128, 4096
# Sequences, and the queries and the keys of each.
ATTENTIONS = {
    "causal, 4,096 tokens": (1, 4096, 4096),
    "decode, 16 of 4,096": (16, 1, 4096),
    "decode, 1 of 256": (1, 1, 256),
    "decode, 1 of 32,768": (1, 1, 32768),
}
_PEERS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FlashAttention-2": SDPBackend.FLASH_ATTENTION}
_MOST_COPIES = 16


def _floats(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def _ints(values: Any) -> torch.Tensor:
    return torch.as_tensor(values, dtype=torch.int32, device="cuda")


# By operation: its operands that have a row for each token, and then the others.
_STREAMS: dict[str, Callable[[], tuple[list[torch.Tensor], list[torch.Tensor]]]] = {
    "add": lambda: ([_floats(TOKENS, 4096), _floats(TOKENS, 4096)], []),
    "silu_mul": lambda: ([_floats(TOKENS, 14336), _floats(TOKENS, 14336)], []),
    "log_softmax": lambda: ([_floats(TOKENS, 32000)], []),
    "rotary": lambda: (
        [_floats(TOKENS, HEADS, HEAD_SIZE), _ints(range(TOKENS))],
        [torch.from_numpy(sb.nn.rotary_table(TOKENS, HEAD_SIZE)).cuda()],
    ),
}


def _stream(job: Job, measure: Measure) -> Iterator[Row]:
    function, (by_token, others) = getattr(sb.nn, job.format), _STREAMS[job.format]()
    operands = [*by_token, *others]
    count = copies_for(read := sum(each.nbytes for each in operands))
    copies = [[ours.copy_for(job.by, each) for each in operands] for _ in range(count)]
    calls = [functools.partial(function, *each, backend=job.by) for each in copies]
    y, expected = (
        calls[0](),
        function(*(each[-2:].cpu() for each in by_token), *(each.cpu() for each in others)),
    )
    ours.require_equal(job.format, {"out": y[TOKENS - 1]}, {"out": expected[-1]})
    yield job.row(measure(calls, backend=job.by), bytes=read + y.nbytes)


def _attention(job: Job, measure: Measure) -> Iterator[Row]:
    """A prompt includes quantizing its keys and values. Decoding reads shuffled pages."""
    (count, queries, keys), place = ATTENTIONS[job.format], functools.partial(ours.copy_for, job.by)
    q = _floats(count * queries, HEADS, HEAD_SIZE)
    k, v = (_floats(count * keys, KEY_HEADS, HEAD_SIZE) for _ in range(2))
    copies = range(min(copies_for(2 * k.nbytes), _MOST_COPIES) if queries == 1 else 1)
    if job.by in _PEERS:
        q, k, v = (each.view(count, -1, *each.shape[1:]).transpose(1, 2) for each in (q, k, v))
        attend = functools.partial(
            torch.nn.functional.scaled_dot_product_attention, is_causal=queries > 1, enable_gqa=True
        )
        with sdpa_kernel(_PEERS[job.by]):
            time = measure(
                [functools.partial(attend, q, k.clone(), v.clone()) for _ in copies], least=4
            )
        yield job.row(time)
        return
    if queries > 1:
        calls = [functools.partial(sb.nn.attention, *map(place, (q, k, v)), backend=job.by)]
    else:
        table = _ints(torch.randperm(count * keys // PAGE).view(count, -1))
        slots = (table[..., None] * PAGE + _ints(range(PAGE))).ravel()
        written = [place(each) for each in (k, v, slots)]
        rest, calls = (
            [place(each) for each in (table, _ints([1] * count), _ints([keys] * count))],
            [],
        )
        for _ in copies:
            cache = sb.nn.new_cache(table.numel(), PAGE, KEY_HEADS, HEAD_SIZE, backend=job.by)
            sb.nn.write_cache(cache, *written, backend=job.by)
            calls.append(
                functools.partial(sb.nn.paged_attention, place(q), cache, *rest, backend=job.by)
            )
    # The last query's first head.
    expected = sb.nn.attention(q[-1:, :1].cpu(), k[-keys:, :1].cpu(), v[-keys:, :1].cpu())
    ours.require_equal(job.format, {"out": calls[0]()[len(q) - 1][0]}, {"out": expected[0, 0]})
    yield job.row(measure(calls, backend=job.by, least=4))


def jobs(backends: Sequence[str]) -> Iterator[Job]:
    for name in _STREAMS:
        yield from (Job("model", by, name, (TOKENS, 0), _stream) for by in backends)
    for name in ATTENTIONS:
        yield from (
            Job("attention", by, name, (HEADS, HEAD_SIZE), _attention)
            for by in (*backends, *_PEERS)
        )
