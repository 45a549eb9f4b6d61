"""Generates for many prompts at once. One that ends leaves the batch, and a waiting one enters."""

import collections
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from samebits.arrays import HostArray
from samebits.errors import Error
from samebits.model.cache import SequencePages
from samebits.model.runner import Runner, SamplingOptions
from samebits.model.text import Text


def digest(tokens: Sequence[int] | HostArray, logprobs: HostArray) -> str:
    """The rule model.digest of the spec."""
    parts = np.asarray(tokens, "<i4"), np.asarray(logprobs, "<f4")
    return hashlib.sha256(b"".join(part.tobytes() for part in parts)).hexdigest()


@dataclass(frozen=True, eq=False)
class Generation:
    """What `Model.generate` gives for one prompt."""

    tokens: list[int]
    """The new tokens, including any that stopped generation."""
    text: str | None
    """The new text without special tokens, up to any stop string. None without a tokenizer."""
    logprobs: HostArray
    """The log-probability of each token, in f32, before the temperature and the filters."""
    finish_reason: str
    """Either "stop" or "length"."""

    @property
    def digest(self) -> str:
        return digest(self.tokens, self.logprobs)


class Stops(NamedTuple):
    max_tokens: int
    ids: frozenset[int]
    strings: Sequence[str]


@dataclass
class _Completion:
    index: int
    prompt: HostArray
    seed: int
    sequence: SequencePages
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    def last(self) -> list[int]:
        return self.tokens[-1:] or self.prompt[-1:].tolist()

    def result(self, text: Text, stops: Stops) -> Generation | None:
        """None while it goes on."""
        stopped = bool(self.tokens) and self.tokens[-1] in stops.ids
        if not (stopped or stops.strings or len(self.tokens) == stops.max_tokens):
            return None
        written = text.after(self.prompt[-1:].tolist(), self.tokens)
        if written and (found := [written.find(s) for s in stops.strings if s in written]):
            written, stopped = written[: min(found)], True
        if not stopped and len(self.tokens) < stops.max_tokens:
            return None
        logprobs = np.array(self.logprobs, np.float32)
        return Generation(self.tokens, written, logprobs, "stop" if stopped else "length")


def generate(
    runner: Runner,
    text: Text,
    prompts: Sequence[tuple[HostArray, int]],
    sampling: SamplingOptions,
    stops: Stops,
    on_token: Callable[[int, int], object] | None,
) -> list[Generation]:
    """Each prompt comes with its seed."""
    waiting = collections.deque(
        _Completion(i, *each, SequencePages(runner.cache)) for i, each in enumerate(prompts)
    )
    running: list[_Completion] = []
    results: dict[int, Generation] = {}
    while waiting or running:
        entering = [
            waiting.popleft() for _ in range(min(runner.batch - len(running), len(waiting)))
        ]
        running += entering
        if stops.max_tokens:
            # A prompt's last token goes through a step, so that only steps sample.
            runner.feed([(each.sequence, each.prompt[:-1]) for each in entering])
            _extend(runner, running, sampling, on_token)
        for each in running:
            if (result := each.result(text, stops)) is not None:
                results[each.index] = result
                each.sequence.clear()
        running = [each for each in running if each.index not in results]
    return [results[index] for index in range(len(prompts))]


def _extend(
    runner: Runner,
    running: Sequence[_Completion],
    sampling: SamplingOptions,
    on_token: Callable[[int, int], object] | None,
) -> None:
    pieces = [(each.sequence, each.last()) for each in running]
    seeds = [each.seed for each in running]
    tokens, logprobs = (drawn.tolist() for drawn in runner.sample(pieces, seeds, sampling))
    for each, token, logprob in zip(running, tokens, logprobs, strict=True):
        if token < 0:
            raise Error(
                f"the logits of prompt {each.index} are not finite at position "
                f"{each.sequence.length}; a weight is damaged, or the model overflows its dtype"
            )
        each.tokens.append(token)
        each.logprobs.append(logprob)
        if on_token is not None:
            on_token(each.index, token)
