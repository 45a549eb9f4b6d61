"""Feeds tokens to the transformer: many in a chunk, or one of each sequence in a recorded step."""

import collections
import functools
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from samebits import arrays, nn
from samebits.arrays import Array, Extent, HostArray, striding
from samebits.formats.layout import ceil_div
from samebits.model.cache import Cache, Span
from samebits.model.transformer import Batch, Transformer
from samebits.ops.call import Call
from samebits.ops.recording import Recording

_STEPS_KEPT = 8
_LOGIT_BYTES = 128 << 20

Piece = tuple[Span, HostArray]
"""A sequence, and its next tokens."""


class Sampling(NamedTuple):
    temperature: float
    top_k: int | None
    top_p: float | None


class _Inputs:
    """Named arrays on the device. Those of one dtype share a buffer, and so take one upload."""

    def __init__(self, call: Call, like: Mapping[str, HostArray]) -> None:
        self._upload, self.arrays = call.backend.upload, dict[str, Array]()
        self._staged: dict[str, HostArray] = {}
        self._buffers: list[tuple[HostArray, Array]] = []
        for dtype in {each.dtype for each in like.values()}:
            own = {name: each for name, each in like.items() if each.dtype == dtype}
            # Each starts at a multiple of 16 elements, and so is aligned.
            ends = np.cumsum([0, *(ceil_div(each.size, 16) * 16 for each in own.values())]).tolist()
            host = np.zeros(ends[-1], dtype)
            self._buffers.append((host, device := call.alloc(arrays.extent(host))))
            for (name, each), start in zip(own.items(), ends, strict=False):
                where = each.shape, striding.dense_strides(each.shape), start
                self._staged[name] = arrays.view(host, *where)
                self.arrays[name] = arrays.view(device, *where)

    def fill(self, values: Mapping[str, HostArray]) -> None:
        for name, each in values.items():
            self._staged[name][...] = each
        for host, device in self._buffers:
            self._upload(host, device)


class _Step(NamedTuple):
    inputs: _Inputs
    recording: Recording
    logits: Array
    tokens: Array | None
    logprobs: Array | None


class Runner:
    def __init__(
        self, model: Transformer, call: Call, cache: Cache, dtype: str, chunk: int, batch: int
    ) -> None:
        self.model, self.call, self.dtype = model, call, dtype
        self.cache, self.chunk, self.batch = cache, chunk, batch
        self._steps: collections.OrderedDict[Any, _Step] = collections.OrderedDict()
        self._rotary_table = functools.cache(self._new_rotary_table)
        self._lock = threading.Lock()

    def feed(self, pieces: Iterable[Piece]) -> Iterator[Array]:
        """Gives the hidden states of all these tokens, in order, a chunk at a time."""
        waiting = collections.deque(piece for piece in pieces if len(piece[1]))
        while waiting:
            taken, room = list[Piece](), self.chunk
            while waiting and room and len(taken) < self.batch:
                span, ids = waiting.popleft()
                if len(ids) > room:
                    waiting.appendleft((span, ids[room:]))
                taken.append((span, ids[:room]))
                room -= len(taken[-1][1])
            with self._lock, self.call.backend.batch():
                values = self._describe(taken, 0)
                (inputs := _Inputs(self.call, values)).fill(values)
                self._hidden(inputs.arrays, x := self._new_hidden(self.chunk - room))
                _advance(taken)
            yield x

    def logits(self, pieces: Iterable[Piece]) -> Iterator[Array]:
        """As `feed`, but their logits, of which only a few rows exist at a time."""
        most = min(max(_LOGIT_BYTES // (4 * self.model.config.vocabulary), 1), self.chunk)
        for x in self.feed(pieces):
            tokens, width = x.shape
            for first in range(0, tokens, most):
                part = arrays.view(x, (min(most, tokens - first), width), (width, 1), first * width)
                yield self.model.logits(part)

    def logprobs(self, logits: Array, ids: HostArray) -> HostArray:
        """That of one id in each row."""
        return self._pick(nn.log_softmax(logits, backend=self.call.backend), ids)

    def step(self, piece: Piece) -> HostArray:
        """The logits of a sequence's one next token."""
        with self._lock, self.call.backend.batch():
            return self.download(self._step([piece], None, None).logits)

    def sampling(self, temperature: Any, top_k: Any, top_p: Any) -> Sampling:
        """Checks the options of `sample`, before any work."""
        shapes = {
            "logits": ((1, 1), "float32"),
            "seeds": ((1,), "int64"),
            "positions": ((1,), "int32"),
        }
        operands = {name: Extent(*each) for name, each in shapes.items()}
        self.call.request("sample", operands, temperature=temperature, top_k=top_k, top_p=top_p)
        return Sampling(temperature, top_k, top_p)

    def sample(
        self, pieces: Sequence[Piece], seeds: Sequence[int], sampling: Sampling
    ) -> tuple[HostArray, HostArray]:
        """Feeds each sequence one token, and gives the next with its log-probability."""
        with self._lock, self.call.backend.batch():
            step = self._step(pieces, seeds, sampling)
            tokens = self.download(step.tokens)
            logprobs = self._pick(step.logprobs, np.maximum(tokens, 0))
        return tokens[: len(pieces)], logprobs[: len(pieces)]

    def download(self, array: Array) -> HostArray:
        """A copy, even on the host, where a step would overwrite the array."""
        return np.array(self.call.backend.download(array))

    def _pick(self, rows: Array, ids: HostArray) -> HostArray:
        """Every backend can gather columns, and the diagonal of those is what is wanted."""
        square = self.call.alloc(Extent((len(ids), len(ids)), "float32"))
        arrays.copy(rows, square, self.call.clone(ids))
        return self.call.backend.download(square).diagonal().copy()

    def _step(
        self, pieces: Sequence[Piece], seeds: Sequence[int] | None, sampling: Sampling | None
    ) -> _Step:
        # Sizes are rounded up to two leading bits, so that a few recordings serve every batch.
        unit = 1 << max(len(pieces).bit_length() - 2, 0)
        values = self._describe(pieces, padding := -len(pieces) % unit)
        if seeds is not None:
            values["seeds"] = np.array([*seeds, *[0] * padding], np.int64)
        key = values["page_table"].shape, sampling
        if (step := self._steps.pop(key, None)) is None:
            step = self._record(values, sampling)
        else:
            step.inputs.fill(values)
            step.recording.replay()
        self._steps[key] = step
        if len(self._steps) > _STEPS_KEPT:
            self._steps.popitem(last=False)
        _advance(pieces)
        return step

    def _record(self, values: Mapping[str, HostArray], sampling: Sampling | None) -> _Step:
        backend, inputs = self.call.backend, _Inputs(self.call, values)
        given, recording = inputs.arrays, Recording(backend)
        x, tokens, logprobs = self._new_hidden(len(values["positions"])), None, None
        inputs.fill(values)
        self._rotary_table(values["page_table"].shape[1])  # An upload cannot be recorded.
        with recording.noting():
            self._hidden(given, x)
            logits = self.model.logits(x)
            if sampling is not None:
                # model.sampling: the new token's position is the length so far.
                keys = given["seeds"], given["k_lengths"]
                tokens = nn.sample(logits, *keys, **sampling._asdict(), backend=backend)
                logprobs = nn.log_softmax(logits, backend=backend)
        return _Step(inputs, recording, logits, tokens, logprobs)

    def _describe(self, pieces: Sequence[Piece], padding: int) -> dict[str, HostArray]:
        """Takes the pages that they need. `padding` more tokens follow, of no sequence."""
        self.cache.reserve([(span, len(ids)) for span, ids in pieces], self._steps.clear)
        size, none = self.cache.page_size, [0] * padding
        width = 1 << (max(len(span.pages) for span, _ in pieces) - 1).bit_length()
        pages = np.zeros((len(pieces) + padding, width), np.int32)
        for row, (span, _) in zip(pages, pieces, strict=False):
            row[: len(span.pages)] = span.pages
        counts = np.array([len(ids) for _, ids in pieces] + none)
        lengths = np.array([span.length for span, _ in pieces] + none) + counts
        owners = np.repeat(np.arange(len(counts)), counts)
        positions = np.arange(len(owners)) + (lengths - counts.cumsum())[owners]
        slots = pages[owners, positions // size] * size + positions % size
        ids = np.concatenate([ids for _, ids in pieces] + [np.zeros(padding, np.int32)])
        integers = {
            "positions": np.append(positions, none),
            "slots": np.append(slots, [-1] * padding),
            "page_table": pages,
            "q_lengths": counts,
            "k_lengths": lengths,
        }
        rows = {f"rows.{name}": each for name, each in self.model.embeddings.rows(ids).items()}
        return rows | {name: each.astype(np.int32) for name, each in integers.items()}

    def _new_hidden(self, tokens: int) -> Array:
        return self.call.alloc(Extent((tokens, self.model.config.hidden), self.dtype))

    def _hidden(self, given: Mapping[str, Array], x: Array) -> None:
        rows = {n.removeprefix("rows."): a for n, a in given.items() if n.startswith("rows.")}
        table = self._rotary_table(given["page_table"].shape[1])
        integers = {name: given[name] for name in Batch._fields if name in given}
        batch = Batch(rows, rotary_table=table, **integers)
        self.model.hidden(batch, self.cache.blocks, x)

    def _new_rotary_table(self, pages: int) -> Array:
        """Only as long as it must be, since one for a whole long context takes seconds."""
        config, positions = self.model.config, pages * self.cache.page_size
        table = nn.rotary_table(positions, config.head_size, config.theta, config.scaling)
        return self.call.clone(table)


def _advance(pieces: Sequence[Piece]) -> None:
    for span, ids in pieces:
        span.length += len(ids)
