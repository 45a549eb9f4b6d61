"""Model, and the checks of what it is given."""

import numbers
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from samebits import arrays
from samebits.arrays import Extent, HostArray, dtypes
from samebits.backend import Backend, registry
from samebits.errors import ArgumentError, DTypeError, ShapeError
from samebits.files import load as files
from samebits.files import schemes
from samebits.files.checkpoint import Checkpoint, Progress
from samebits.files.faults import blame
from samebits.files.gguf import foreign
from samebits.model import adapter as adapters
from samebits.model import config as configs
from samebits.model import generation, tensors
from samebits.model.cache import Cache, SequencePages
from samebits.model.generation import Generation, Stops
from samebits.model.loading import Loader
from samebits.model.runner import Runner
from samebits.model.text import Text
from samebits.nn import integers
from samebits.ops.call import Call

_Path = str | os.PathLike[str]
_GPU_CHUNK, _CPU_CHUNK = 4096, 256
# So that a chunk's activations stay well below 1 GiB.
_MOST_CHUNK_BYTES = 128 << 20


class Model:
    """A Llama, Mistral, Qwen2 or Qwen3 whose results are the same bits on every backend.

    Wherever it takes ids it also takes text, which gets the special tokens of its tokenizer.
    """

    def __init__(self, runner: Runner, text: Text, context: int) -> None:
        """Use `load`."""
        self._runner, self._text = runner, text
        self.backend, self.device = runner.call.backend.name, runner.call.place.device
        self.dtype, self.vocabulary_size = runner.dtype, runner.model.config.vocabulary
        self.context = context
        """The most tokens of a sequence."""

    @classmethod
    def load(
        cls,
        path: _Path | Checkpoint,
        format: str | None = None,
        backend: str | Backend | None = None,
        device: Any = None,
        dtype: Any = "bfloat16",
        fold: bool = True,
        context: int | None = None,
        revision: str | None = None,
        adapter: _Path | Checkpoint | None = None,
        *,
        max_batch: int = 64,
        chunk_size: int | None = None,
        page_size: int = 128,
        max_cache_bytes: int | None = None,
        ignore_keys: Collection[str] = (),
        progress: Progress | None = None,
        **params: Any,
    ) -> "Model":
        """Opens a folder, a GGUF or a Hub name, by default on the fastest backend that is there.

        A float model is quantized to `format` with its `params`, or else to q8_0. The weights,
        `dtype`, `fold` and `adapter` decide the bits, and no other option does.
        """
        dtype = dtypes.float_name(dtype, "dtype")
        if fold not in (False, True):
            raise ArgumentError(f"fold is {fold!r}; expected True or False")
        max_batch = _integer("max_batch", max_batch, 1, 4096)
        if (page_size := _integer("page_size", page_size, 16, 2**17)) % 16:
            raise ArgumentError(f"page_size is {page_size}; expected a multiple of 16")
        if max_cache_bytes is not None:
            max_cache_bytes = _integer("max_cache_bytes", max_cache_bytes, 1)
        if revision is not None and isinstance(path, Checkpoint):
            raise ArgumentError(f"revision is {revision!r}; a Checkpoint is open and takes none")
        call = Call(registry.fastest(device) if backend is None else backend, {}, device)
        checkpoint = path if isinstance(path, Checkpoint) else files.load(path, revision=revision)
        with blame(checkpoint._path):
            config = configs.read(checkpoint, ignore_keys)
        context = config.context if context is None else _integer("context", context, 1)
        if context > config.context:
            raise ArgumentError(f"context is {context}; this model's is at most {config.context}")
        if chunk_size is None:
            usual = _GPU_CHUNK if registry.devices(call.backend)[0].is_accelerator else _CPU_CHUNK
            chunk_size = min(usual, _MOST_CHUNK_BYTES // Extent((config.inner,), dtype).nbytes or 1)
        chunk_size = _integer("chunk_size", chunk_size, 1)

        checkpoint = foreign.converted(schemes.for_loader(checkpoint), call.backend)
        entries = tensors.quantized(checkpoint, config, format, params, call.backend)
        loras = {} if adapter is None else adapters.read(adapter, config)
        transformer = Loader(entries, loras, call, dtype, fold).transformer(config, progress)
        cache = Cache(config, call, page_size, max_cache_bytes)
        runner = Runner(transformer, call, cache, dtype, chunk_size, max_batch)
        return cls(runner, Text(checkpoint), context)

    def __repr__(self) -> str:
        return f"Model(backend={self.backend}, device={self.device}, dtype={self.dtype})"

    @property
    def tokenizer(self) -> Any:
        """A `tokenizers.Tokenizer`."""
        return self._text.tokenizer

    def chat_prompt(
        self, messages: str | Sequence[Mapping[str, Any]], **variables: Any
    ) -> list[int]:
        """The ids that ask for the assistant's reply. A string is one message of the user's."""
        listed = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        return self._text.encode(self._text.chat(listed, **variables), special=False)

    def sequence(self) -> "TokenSequence":
        """An empty sequence, which holds its part of the cache until it is dropped."""
        return TokenSequence(self)

    def logits(self, ids: Any) -> HostArray:
        """For each token, the f32 logits of the one after it."""
        return self.sequence().feed(ids)

    def score(
        self, sequences: Iterable[Any], *, progress: Callable[[int, int], object] | None = None
    ) -> list[HostArray]:
        """For each sequence, the f32 log-probabilities of its tokens after the first.

        `progress` takes the number of those that are done, and their total.
        """
        every, runner = self._each(sequences, "sequences", 0), self._runner
        targets = np.concatenate([np.empty(0, np.int32), *(ids[1:] for ids in every)])
        found, done = np.empty(len(targets), np.float32), 0
        for logits in runner.logits((SequencePages(runner.cache), ids[:-1]) for ids in every):
            rows = slice(done, done + logits.shape[0])
            found[rows], done = runner.logprobs(logits, targets[rows]), rows.stop
            if progress is not None:
                progress(done, len(targets))
        return np.split(found, np.cumsum([len(ids) - 1 for ids in every], dtype=int))[:-1]

    def generate(
        self,
        prompts: Iterable[Any],
        max_tokens: int = 64,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | Sequence[int] = 0,
        stop: str | int | Iterable[str | int] | None = None,
        on_token: Callable[[int, int], object] | None = None,
    ) -> list[Generation]:
        """Continues each prompt. Its result does not depend on the others.

        `seed` is one for each prompt, or a number s that gives prompt i the seed s + i. `stop` has
        ids and strings that end a text, as the model's end tokens do; if it is an empty list,
        nothing does. `on_token` takes the index of a prompt, and its new token.
        """
        max_tokens = _integer("max_tokens", max_tokens, 0)
        every = self._each(prompts, "prompts", max_tokens)
        if not isinstance(seed, Iterable):
            seed = range(first := _integer("seed", seed, 0), first + len(every))
        if len(seeds := [_integer("seed", each, 0) for each in seed]) != len(every):
            raise ArgumentError(f"seed has {len(seeds)} entries, for {len(every)} prompts")
        sampling = self._runner.sampling(temperature, top_k, top_p)
        if on_token is not None and not callable(on_token):
            raise DTypeError(f"on_token is {on_token!r:.40}; expected a function")
        seeded, stops = list(zip(every, seeds, strict=True)), self._stops(stop, max_tokens)
        return generation.generate(self._runner, self._text, seeded, sampling, stops, on_token)

    def _stops(self, stop: Any, max_tokens: int) -> Stops:
        is_list = isinstance(stop, Iterable) and not isinstance(stop, str)
        listed = list(stop) if is_list else [] if stop is None else [stop]
        strings = [each for each in listed if isinstance(each, str)]
        ids = self._ids([each for each in listed if not isinstance(each, str)], "stop").tolist()
        if "" in strings:
            raise ArgumentError("stop holds an empty string")
        if strings:
            _ = self.tokenizer  # It raises if there is none.
        ends = self._text.end_tokens if listed or stop is None else ()
        return Stops(max_tokens, frozenset([*ids, *ends]), strings)

    def _each(self, sequences: Any, name: str, more: int) -> list[HostArray]:
        if isinstance(sequences, str | bytes) or not isinstance(sequences, Iterable):
            raise DTypeError(
                f"{name} is {sequences!r:.40}; expected a list of texts or of id lists"
            )
        every = [self._ids(each, f"{name}[{i}]") for i, each in enumerate(sequences)]
        for i, ids in enumerate(every):
            if not len(ids):
                raise ArgumentError(f"{name}[{i}] has no token")
            self._check_length(len(ids) + more, f"{name}[{i}]" + " with max_tokens" * bool(more))
        return every

    def _ids(self, given: Any, name: str) -> HostArray:
        if isinstance(given, str):
            given = self._text.encode(given)
        elif not isinstance(given, numbers.Number | list | tuple | range):
            given = arrays.to_numpy(arrays.adopt(given, name))
        ids = integers.as_array(given, name, "int64")
        if ids.ndim != 1:
            raise ShapeError(f"{name} has shape {ids.shape}; expected a text or one list of ids")
        if (outside := (ids < 0) | (ids >= self.vocabulary_size)).any():
            raise ArgumentError(
                f"{name} holds the id {ids[outside][0]}; expected 0 to {self.vocabulary_size - 1}"
            )
        return ids.astype(np.int32)

    def _check_length(self, tokens: int, what: str) -> None:
        if tokens > self.context:
            raise ShapeError(f"{what} has {tokens} tokens, and the context is {self.context}")


class TokenSequence:
    """The tokens that a model has seen so far. Made by `Model.sequence`."""

    def __init__(self, model: Model) -> None:
        self._model, self._pages = model, SequencePages(model._runner.cache)

    @property
    def length(self) -> int:
        return self._pages.length

    def feed(self, ids: Any) -> HostArray:
        """Adds tokens, and gives their rows of `Model.logits`. If it raises, it has added none."""
        model, runner, before = self._model, self._model._runner, self.length
        if isinstance(ids, str) and before:
            ids = model._text.encode(ids, special=False)
        ids = model._ids(ids, "ids")
        model._check_length(before + len(ids), "the sequence")
        rows, done = np.empty((len(ids), model.vocabulary_size), np.float32), 0
        try:
            if len(ids) == 1:
                return runner.step((self._pages, ids))
            for logits in runner.logits([(self._pages, ids)]):
                rows[done:][: logits.shape[0]] = runner.download(logits)
                done += logits.shape[0]
        except BaseException:
            self._pages.length = before
            raise
        return rows


def _integer(name: str, value: Any, least: int, most: int = 2**63 - 1) -> int:
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Integral)
        or not least <= int(value) <= most
    ):
        bound = (
            f"from {least} to {most}" if most < 2**63 - 1 else f"of at least {least}, below 2^63"
        )
        raise ArgumentError(f"{name} is {value!r:.40}; expected an integer {bound}")
    return int(value)
