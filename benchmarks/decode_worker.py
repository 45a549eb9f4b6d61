"""One contender of decode.py, in a process of its own."""

import argparse
import gc
import hashlib
import importlib.metadata
import statistics
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import torch

import decode_model
import samebits as sb
from llamas import LLAMAS
from results import Row

_CHECKED_STEPS = 3
_ROUNDS = 11
# One step of training can be a quarter off the median, and 11 leave a ratio a tenth off.
_TRAINING_ROUNDS = 41


def serve(contender: str, options: argparse.Namespace, parent: Connection) -> None:
    """Builds and compiles, says where it runs, works in its turns, and sends its rows."""
    device = torch.device("cpu" if options.tiny else "cuda")
    sizes = LLAMAS["tiny" if options.tiny else "8B"]
    model = decode_model.build(contender, sizes, device)
    for batch in options.batches:
        decode_model.Decoder(model, batch, options.cache).step()
    trainer = decode_model.Trainer(model, options.train_tokens)
    trainer.step()
    trainer.end()
    del trainer
    libraries = ["torch", "transformers", "peft", *{contender} & {"bitsandbytes"}]
    parent.send(
        {
            "device": "cpu" if options.tiny else torch.cuda.get_device_name(),
            "versions": {each: importlib.metadata.version(each) for each in libraries},
        }
    )
    parent.recv()
    rows = [_decode(model, batch, options) for batch in options.batches]

    def wait_for_turn() -> None:
        parent.send({"more": True})
        parent.recv()

    rows.append(_train(model, options, wait_for_turn))
    parent.send({"rows": [{"by": contender, **row} for row in rows]})
    parent.poll(None)


def _decode(model: Any, batch: int, options: argparse.Namespace) -> Row:
    _forget_peak()
    decoder = decode_model.Decoder(model, batch, options.cache)
    eager = _digest(decoder.step)
    step = decoder.step if options.tiny else captured(decoder.step)
    decoder.restart()
    if _digest(step) != eager:
        raise RuntimeError("the timed steps' logits differ from those without a graph")

    def run() -> None:
        decoder.restart()
        for _ in range(options.tokens):
            step()

    return {"work": "decode", "batch": batch, "logits": eager} | _timed(run, batch * options.tokens)


def _train(model: Any, options: argparse.Namespace, wait_for_turn: Callable[[], None]) -> Row:
    _forget_peak()
    trainer = decode_model.Trainer(model, options.train_tokens)
    losses = [trainer.step()]
    tokens, rounds = options.train_tokens, _TRAINING_ROUNDS
    row = _timed(lambda: losses.append(trainer.step()), tokens, rounds, wait_for_turn)
    if not losses[-1] < losses[0]:
        raise RuntimeError(f"the loss did not fall: {losses}")
    return {"work": "qlora", "batch": 1, "losses": [round(float(x), 4) for x in losses]} | row


def _forget_peak() -> None:
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def _timed(
    run: Callable[[], object],
    tokens: int,
    rounds: int = _ROUNDS,
    before: Callable[[], None] = lambda: None,
) -> Row:
    device, rates = torch.get_device_module(), []
    for _ in range(rounds):
        device.synchronize()
        before()
        start = time.perf_counter()
        run()
        device.synchronize()
        rates.append(round(tokens / (time.perf_counter() - start), 1))
    return {
        "tokens_per_s": statistics.median(rates),
        "low": min(rates),
        "high": max(rates),
        "peak_mib": round(torch.cuda.max_memory_allocated() / 2**20, 1),
    }


def _digest(step: Callable[[], torch.Tensor]) -> str:
    digest = hashlib.sha256()
    for _ in range(_CHECKED_STEPS):
        logits = step().cpu()
        if not logits.isfinite().all():
            raise RuntimeError("the logits are not finite")
        digest.update(sb.to_host(logits).tobytes())
    return digest.hexdigest()[:16]


def captured(step: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = step()

    def replay() -> torch.Tensor:
        graph.replay()
        return logits

    return replay
