"""`samebits generate` and `samebits score`."""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import numpy as np

import samebits as sb
from samebits.cli import checkpoints, output
from samebits.files.faults import need
from samebits.model import text as texts
from samebits.model.generation import digest

_WINDOW = 2048


def add_to(parsers: Any) -> None:
    add = _command(parsers, generate, "continue a prompt, with the same bits on every backend")
    add("prompt", metavar="PROMPT")
    add("--chat", action="store_true", help="take the prompt as a user's message")
    add("--max-tokens", type=int, default=64, metavar="N", help="default: 64")
    add("--temperature", type=float, default=0.0, metavar="T", help="default: 0, which is greedy")
    add("--top-k", type=int, metavar="K")
    add("--top-p", type=float, metavar="P")
    add("--seed", type=int, default=0, metavar="S")
    add("--stop", action="append", metavar="TEXT", help="end before this; repeatable")

    add = _command(
        parsers, score, "give a text's perplexity, and a digest of its log-probabilities"
    )
    add("file", metavar="FILE", type=Path, help="UTF-8 text")
    add("--window", type=int, metavar="N", help=f"tokens scored together (default: {_WINDOW})")


def _command(parsers: Any, run: Any, text: str) -> Any:
    parser = parsers.add_parser(run.__name__, help=text, description=text)
    parser.set_defaults(run=run)
    parser.add_argument("model", metavar="MODEL", help="a folder, a GGUF file or a Hub name")
    add = parser.add_argument_group("the model").add_argument
    add("--format", help="what to quantize a float model to (default: q8_0)")
    checkpoints.add_format_params(add)
    add("--dtype", default="bfloat16", help="of the activations (default: bfloat16)")
    add("--no-fold", action="store_true", help="use the unfolded matmul, which has other bits")
    add("--adapter", metavar="PATH", help="a LoRA adapter that peft saved")
    add("--revision", help="a branch, tag or commit of a Hub name (default: main)")
    add(
        "--ignore-key", action="append", default=[], metavar="KEY", help="of its config; repeatable"
    )
    add("--backend", metavar="NAME", help="where to compute (default: the fastest that is there)")
    add("--device", help="as `samebits doctor` lists it")
    parser.add_argument("--json", action="store_true", help="print only JSON")
    parser.add_argument("-q", "--quiet", action="store_true", help="show no progress")
    return parser.add_argument


def _load(options: argparse.Namespace) -> sb.Model:
    checkpoint = checkpoints.open_checkpoint(options.model, options.revision, options)
    with output.progress(options.quiet) as progress:
        return sb.Model.load(
            checkpoint,
            options.format,
            options.backend,
            options.device,
            options.dtype,
            fold=not options.no_fold,
            adapter=options.adapter,
            ignore_keys=options.ignore_key,
            progress=progress,
            **checkpoints.format_params(options),
        )


class _Stream:
    """Prints text as it comes, holding back an end that may be the start of a stop string."""

    def __init__(self, model: sb.Model, prompt: list[int], stops: list[str]) -> None:
        self._tokenizer = model.tokenizer
        self._decoder = need("tokenizers").decoders.DecodeStream(skip_special_tokens=True)
        self._held, self._text, self._shown = max(map(len, stops), default=1) - 1, "", 0
        self._stops = stops
        for token in prompt[-1:]:
            self._decoder.step(self._tokenizer, token)

    def add(self, token: int) -> None:
        self._text += self._decoder.step(self._tokenizer, token) or ""
        if not any(stop in self._text for stop in self._stops):
            self.show(self._text[: max(len(self._text) - self._held, 0)])

    def show(self, text: str) -> None:
        output.show(text[self._shown :], end="")
        self._shown = max(self._shown, len(text))


def generate(options: argparse.Namespace) -> None:
    model = _load(options)
    prompt = (
        model.chat_prompt(options.prompt) if options.chat else model._text.encode(options.prompt)
    )
    stream = None if options.json else _Stream(model, prompt, options.stop or [])
    times = [time.perf_counter()]

    def on_token(_: int, token: int) -> None:
        times.append(time.perf_counter())
        if stream is not None:
            stream.add(token)

    sampling = options.temperature, options.top_k, options.top_p, options.seed
    (result,) = model.generate([prompt], options.max_tokens, *sampling, options.stop, on_token)
    first = times[1] - times[0] if result.tokens else None
    speed = (len(times) - 2) / (times[-1] - times[1]) if len(times) > 2 else None
    if stream is None:
        own = {
            name: getattr(result, name) for name in ("text", "tokens", "finish_reason", "digest")
        }
        timed = {"seconds_to_first_token": first, "tokens_per_second": speed}
        _json(model, prompt_tokens=len(prompt), **own, logprobs=result.logprobs.tolist(), **timed)
        return
    stream.show(f"{result.text}\n")
    figures = [f"{len(result.tokens)} tokens on {model.backend}"]
    figures += [f"the first after {first:.2f} s"] if first else []
    figures += [f"then {speed:.1f} a second"] if speed else []
    output.show(f"\n{', '.join(figures)}\ndigest {result.digest}")


def score(options: argparse.Namespace) -> None:
    text, model = texts.read(options.file), _load(options)
    if len(ids := model._text.encode(text)) < 2:
        raise sb.FileError(options.file, None, f"it has {len(ids)} tokens, and scoring needs two")
    size = min(_WINDOW, model.context) if options.window is None else options.window
    if not 2 <= size <= model.context:
        raise sb.ArgumentError(f"--window is {size}; expected 2 to {model.context}")
    # Windows overlap by one token, so that every token but the text's first is scored.
    windows = [ids[first : first + size] for first in range(0, len(ids) - 1, size - 1)]
    start = time.perf_counter()
    with output.progress(options.quiet) as show:

        def report(done: int, total: int) -> None:
            if show is not None:
                show(done - 1, total, "tokens")

        logprobs = np.concatenate(model.score(windows, progress=report))
    speed = len(logprobs) / (time.perf_counter() - start)
    with np.errstate(over="ignore"):
        perplexity = float(np.exp(-logprobs.mean(dtype=np.float64)))
    if not np.isfinite(perplexity):
        raise sb.Error(
            "the logits are not finite; a weight is damaged, or the model overflows its dtype"
        )
    found = {"perplexity": perplexity, "digest": digest(ids[1:], logprobs)}
    if options.json:
        _json(model, tokens=len(logprobs), window=size, **found, tokens_per_second=speed)
        return
    figures = f"{len(logprobs)} tokens on {model.backend}, {speed:.1f} a second"
    output.show(f"perplexity {perplexity:.4f}\n{figures}\ndigest {found['digest']}")


def _json(model: sb.Model, **values: Any) -> None:
    output.show(json.dumps({**values, "backend": model.backend, "device": model.device}))
