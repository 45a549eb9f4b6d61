"""One contender of decode.py, in a process of its own."""

import argparse
import gc
import hashlib
import importlib.metadata
import itertools
import statistics
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import torch

import decode_model
import samebits as sb

_CHECKED_STEPS = 3
_ROUNDS = 3


@torch.no_grad()
def serve(contender: str, options: argparse.Namespace, parent: Connection) -> None:
    """Builds and compiles, says where it runs, waits for its turn, and sends a row per case."""
    device = torch.device("cpu" if options.tiny else "cuda")
    sizes = decode_model.TINY if options.tiny else decode_model.LLAMA_3_8B
    model = decode_model.build(contender, sizes, device)
    cases = list(itertools.product(options.rest, options.batches))
    for rest, batch in cases:
        try:
            decode_model.DECODERS[rest](model, batch, options.cache).step().cpu()
        except Exception:  # It fails again in its turn, and is recorded then.
            traceback.print_exc()
    libraries = ["torch", "transformers", *{contender} & {"bitsandbytes"}]
    name = "cpu" if options.tiny else torch.cuda.get_device_name()
    parent.send({"device": name, **{each: importlib.metadata.version(each) for each in libraries}})
    parent.recv()
    for rest, batch in cases:
        try:
            row = _measure(model, rest, batch, options)
        except Exception as error:
            traceback.print_exc()
            row = {"error": repr(error)[:300]}
        parent.send({"by": contender, "rest": rest, "batch": batch, **row})


def _measure(model: Any, rest: str, batch: int, options: argparse.Namespace) -> dict[str, Any]:
    on_gpu = not options.tiny
    if on_gpu:
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
    decoder = decode_model.DECODERS[rest](model, batch, options.cache)
    eager = _digest(decoder.step)
    step = captured(decoder.step) if on_gpu else decoder.step
    decoder.restart()
    repeats = _digest(step) == eager
    rates = []
    for _ in range(_ROUNDS):
        decoder.restart()
        torch.get_device_module(model.device).synchronize()
        start = time.perf_counter()
        for _ in range(options.tokens):
            step()
        torch.get_device_module(model.device).synchronize()
        rates.append(round(batch * options.tokens / (time.perf_counter() - start), 1))
    row = {
        "tokens_per_second": statistics.median(rates),
        "low": min(rates),
        "high": max(rates),
        "peak_bytes": torch.cuda.max_memory_allocated() if on_gpu else None,
        # Without what the allocator adds when it does not split a free block.
        "requested_bytes": torch.cuda.memory_stats()["requested_bytes.all.peak"]
        if on_gpu
        else None,
        "logits": eager,
    }
    return row if repeats else row | {"error": "the timed steps' logits differ from eager's"}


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
