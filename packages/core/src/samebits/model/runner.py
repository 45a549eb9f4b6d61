"""Feeds tokens to the transformer: many in a chunk, or one of each sequence in a recorded step."""

import collections
import functools
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from samebits import arrays, nn
from samebits.arrays import Array, Extent, HostArray, striding
from samebits.formats.layout import power_of_two
from samebits.model.cache import Cache, SequencePages
from samebits.model.inputs import Inputs
from samebits.model.transformer import Batch, Transformer
from samebits.ops.call import Call
from samebits.ops.recording import Recording

_STEPS_KEPT = 8
_LOGIT_BYTES = 128 << 20

Piece = tuple[SequencePages, HostArray | list[int]]
"""A sequence, and its next tokens."""


class SamplingOptions(NamedTuple):
    temperature: float
    top_k: int | None
    top_p: float | None


class _Step(NamedTuple):
    inputs: Inputs
    recording: Recording
    logits: Array
    drawn: Array | None
    """One download: a row of tokens, and then the `_columns` of their log-probabilities."""


class Runner:
    def __init__(
        self, model: Transformer, call: Call, cache: Cache, dtype: str, chunk: int, batch: int
    ) -> None:
        self.model, self.call, self.dtype = model, call, dtype
        self.cache, self.chunk, self.batch = cache, chunk, batch
        self._steps: collections.OrderedDict[Any, _Step] = collections.OrderedDict()
        self._rotary_table = functools.cache(self._new_rotary_table)
        self._lock = threading.Lock()

    def feed(self, pieces: Iterable[Piece]) -> None:
        """Only puts these tokens into the cache."""
        collections.deque(self._chunks(pieces, caches_only=True), 0)

    def _chunks(self, pieces: Iterable[Piece], caches_only: bool = False) -> Iterator[Array]:
        """Gives the hidden states of all these tokens, in order, a chunk at a time."""
        waiting = collections.deque(piece for piece in pieces if len(piece[1]))
        while waiting:
            taken, room = list[Piece](), self.chunk
            while waiting and room and len(taken) < self.batch:
                sequence, ids = waiting.popleft()
                if len(ids) > room:
                    waiting.appendleft((sequence, ids[room:]))
                taken.append((sequence, ids[:room]))
                room -= len(taken[-1][1])
            with self._lock, self.call.backend.batch():
                given = {n: self.call.clone(each) for n, each in self._describe(taken, 0).items()}
                x = self._hidden(given, caches_only)
                _advance(taken)
            yield x

    def logits(self, pieces: Iterable[Piece]) -> Iterator[Array]:
        """Feeds these tokens, and gives their logits, of which only a few rows exist at a time."""
        most = min(max(_LOGIT_BYTES // (4 * self.model.config.vocabulary), 1), self.chunk)
        for x in self._chunks(pieces):
            tokens, width = x.shape
            for first in range(0, tokens, most):
                part = arrays.view(x, (min(most, tokens - first), width), (width, 1), first * width)
                yield self.model.logits(part)

    def logprobs(self, logits: Array, ids: HostArray) -> HostArray:
        """The log-probability of one id in each row."""
        square = self.call.alloc(Extent((len(ids), len(ids)), "int32"))
        self._columns(logits, self.call.clone(ids), square)
        return _diagonal(self.call.backend.download(square))

    def step(self, piece: Piece) -> HostArray:
        """The logits of a sequence's one next token."""
        with self._lock, self.call.backend.batch():
            return self.download(self._step([piece], None, None).logits)

    def sampling(self, temperature: Any, top_k: Any, top_p: Any) -> SamplingOptions:
        """Checks the options of `sample`, before any work."""
        shapes = {
            "logits": ((1, 1), "float32"),
            "seeds": ((1,), "int64"),
            "positions": ((1,), "int32"),
        }
        operands = {name: Extent(*each) for name, each in shapes.items()}
        self.call.request("sample", operands, temperature=temperature, top_k=top_k, top_p=top_p)
        return SamplingOptions(temperature, top_k, top_p)

    def sample(
        self, pieces: Sequence[Piece], seeds: Sequence[int], sampling: SamplingOptions
    ) -> tuple[HostArray, HostArray]:
        """Feeds each sequence one token, and gives the next with its log-probability."""
        with self._lock, self.call.backend.batch():
            drawn = self.download(self._step(pieces, seeds, sampling).drawn)
        return drawn[0, : len(pieces)], _diagonal(drawn[1:])[: len(pieces)]

    def download(self, array: Array) -> HostArray:
        """A copy, even on the host, where a step would overwrite the array."""
        return np.array(self.call.backend.download(array))

    def _columns(self, logits: Array, ids: Array, square: Array) -> None:
        """Gathers the columns `ids` of the log-probabilities, whose diagonal is each row's own."""
        logprobs = nn.log_softmax(logits, backend=self.call.backend)
        self.call.copy(arrays.as_integers(logprobs), square, ids)

    def _step(
        self, pieces: Sequence[Piece], seeds: Sequence[int] | None, sampling: SamplingOptions | None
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

    def _record(self, values: Mapping[str, HostArray], sampling: SamplingOptions | None) -> _Step:
        backend, inputs = self.call.backend, Inputs(self.call, values)
        given, recording = inputs.arrays, Recording(backend)
        count, drawn = len(values["positions"]), None
        if sampling is not None:
            drawn = self.call.alloc(Extent((1 + count, count), "int32"))
        inputs.fill(values)
        self._rotary_table(values["page_table"].shape[1])  # An upload cannot be recorded.
        with recording.noting():
            logits = self.model.logits(self._hidden(given))
            if sampling is not None:
                # model.sampling: the new token's position is the length so far.
                keys, tokens = (given["seeds"], given["k_lengths"]), striding.entry(drawn, 1, 0)
                nn.sample(logits, *keys, **sampling._asdict(), backend=backend, out=tokens)
                self._columns(logits, tokens, arrays.view(drawn, (count, count), (count, 1), count))
        return _Step(inputs, recording, logits, drawn)

    def _describe(self, pieces: Sequence[Piece], padding: int) -> dict[str, HostArray]:
        """Takes the pages that they need. `padding` more tokens follow, of no sequence."""
        self.cache.reserve([(sequence, len(ids)) for sequence, ids in pieces], self._steps.clear)
        # The device waits for this before each step, and for so few numbers lists beat NumPy.
        size, none = self.cache.page_size, [0] * padding
        width = power_of_two(max(len(sequence.pages) for sequence, _ in pieces))
        added = [
            (sequence.pages, range(sequence.length, sequence.length + len(ids)))
            for sequence, ids in pieces
        ]
        integers = {
            "positions": [position for _, new in added for position in new] + none,
            "slots": [pages[at // size] * size + at % size for pages, new in added for at in new]
            + [-1] * padding,
            "q_lengths": [len(new) for _, new in added] + none,
            "k_lengths": [new.stop for _, new in added] + none,
            "page_table": [pages + [0] * (width - len(pages)) for pages, _ in added]
            + [[0] * width] * padding,
        }
        ids = np.array([each for _, ids in pieces for each in ids] + none, np.intp)
        rows = {f"rows.{name}": each for name, each in self.model.embeddings.rows(ids).items()}
        return rows | {name: np.array(each, np.int32) for name, each in integers.items()}

    def _hidden(self, given: Mapping[str, Array], caches_only: bool = False) -> Array:
        rows = {n.removeprefix("rows."): a for n, a in given.items() if n.startswith("rows.")}
        table = self._rotary_table(given["page_table"].shape[1])
        integers = {name: given[name] for name in Batch._fields if name in given}
        batch = Batch(rows, rotary_table=table, **integers)
        return self.model.hidden(batch, self.cache.blocks, caches_only)

    def _new_rotary_table(self, pages: int) -> Array:
        """Only as long as it must be, since one for a whole long context takes seconds."""
        config, positions = self.model.config, pages * self.cache.page_size
        table = nn.rotary_table(positions, config.head_size, config.theta, config.scaling)
        return self.call.clone(table)


def _diagonal(square: HostArray) -> HostArray:
    return square.diagonal().view(np.float32).copy()


def _advance(pieces: Sequence[Piece]) -> None:
    for sequence, ids in pieces:
        sequence.length += len(ids)
