"""Generates for many prompts at once. One that ends leaves the batch, and a waiting one enters."""

import collections
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from samebits.arrays import HostArray
from samebits.errors import Error
from samebits.model.cache import Span
from samebits.model.runner import Runner, Sampling
from samebits.model.text import Text


def digest(tokens: Sequence[int] | HostArray, logprobs: HostArray) -> str:
    """model.digest."""
    parts = np.asarray(tokens, "<i4"), np.asarray(logprobs, "<f4")
    return hashlib.sha256(b"".join(part.tobytes() for part in parts)).hexdigest()


@dataclass(frozen=True, eq=False)
class Generation:
    """What `Model.generate` gives for one prompt."""

    tokens: list[int]
    """The new ones, with any that stopped it."""
    text: str | None
    """Without special tokens, and up to any stop string. None if there is no tokenizer."""
    logprobs: HostArray
    """Of each token, in f32, before the temperature and the filters."""
    finish_reason: str
    """Either "stop" or "length"."""

    @property
    def digest(self) -> str:
        return digest(self.tokens, self.logprobs)


class Stops(NamedTuple):
    most: int
    ids: frozenset[int]
    strings: Sequence[str]


@dataclass
class _Run:
    index: int
    prompt: HostArray
    seed: int
    span: Span
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    def last(self) -> list[int]:
        return self.tokens[-1:] or self.prompt[-1:].tolist()

    def result(self, text: Text, stops: Stops) -> Generation | None:
        """None while it goes on."""
        stopped = bool(self.tokens) and self.tokens[-1] in stops.ids
        if not (stopped or stops.strings or len(self.tokens) == stops.most):
            return None
        written = text.after(self.prompt[-1:].tolist(), self.tokens)
        if written and (found := [written.find(s) for s in stops.strings if s in written]):
            written, stopped = written[: min(found)], True
        if not stopped and len(self.tokens) < stops.most:
            return None
        logprobs = np.array(self.logprobs, np.float32)
        return Generation(self.tokens, written, logprobs, "stop" if stopped else "length")


def generate(
    runner: Runner,
    text: Text,
    prompts: Sequence[tuple[HostArray, int]],
    sampling: Sampling,
    stops: Stops,
    on_token: Callable[[int, int], object] | None,
) -> list[Generation]:
    """Each prompt comes with its seed."""
    waiting = collections.deque(
        _Run(i, *each, Span(runner.cache)) for i, each in enumerate(prompts)
    )
    running: list[_Run] = []
    results: dict[int, Generation] = {}
    while waiting or running:
        entering = [
            waiting.popleft() for _ in range(min(runner.batch - len(running), len(waiting)))
        ]
        running += entering
        if stops.most:
            # A prompt's last token goes through a step, so that only steps sample.
            runner.feed([(run.span, run.prompt[:-1]) for run in entering])
            _extend(runner, running, sampling, on_token)
        for run in running:
            if (result := run.result(text, stops)) is not None:
                results[run.index] = result
                run.span.clear()
        running = [run for run in running if run.index not in results]
    return [results[index] for index in range(len(prompts))]


def _extend(
    runner: Runner,
    runs: Sequence[_Run],
    sampling: Sampling,
    on_token: Callable[[int, int], object] | None,
) -> None:
    pieces, seeds = [(run.span, run.last()) for run in runs], [run.seed for run in runs]
    tokens, logprobs = (each.tolist() for each in runner.sample(pieces, seeds, sampling))
    for run, token, logprob in zip(runs, tokens, logprobs, strict=True):
        if token < 0:
            raise Error(
                f"the logits of prompt {run.index} are not finite at position {run.span.length}; "
                "a weight is damaged, or the model overflows its dtype"
            )
        run.tokens.append(token)
        run.logprobs.append(logprob)
        if on_token is not None:
            on_token(run.index, token)
