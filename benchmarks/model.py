"""Tokens per second of sb.Model, for a Q4_K_M of Llama-3-8B's shape with generated weights.

The times are the host's, through `generate`. Every backend must give the same digests.
"""

import argparse
import dataclasses
import functools
import hashlib
import json
import os
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

import samebits as sb
from llamas import LLAMAS
from results import BACKENDS, DECODED, LONG_PROMPT, SHORT_PROMPT, Row, today
from samebits.backend import registry
from samebits.files import quantize
from samebits.files.checkpoint import Entry
from samebits.formats.encoding import Encoding
from samebits.model import config, tensors

ROUNDS, BATCHES = 3, (1, 16, 64)
_DISTINCT_ROWS = 512


def checkpoint(shape: str, backend: str) -> sb.Checkpoint:
    """All blocks have equal weights, which a model cannot know, and so copies for each."""
    blocks, hidden, inner, heads, key_heads, vocabulary = LLAMAS[shape].values()
    sizes = {
        "block_count": blocks,
        "embedding_length": hidden,
        "feed_forward_length": inner,
        "attention.head_count": heads,
        "attention.head_count_kv": key_heads,
        "context_length": 8192,
        "attention.layer_norm_rms_epsilon": 1e-5,
    }
    keys = {"general.architecture": "llama", **{f"llama.{key}": n for key, n in sizes.items()}}

    def described(shapes: dict[str, Any]) -> sb.Checkpoint:
        ones = {name: functools.partial(np.ones, s, np.float32) for name, s in shapes.items()}
        entries = {name: Entry(shapes[name], "float32", read) for name, read in ones.items()}
        return sb.Checkpoint(entries, "gguf", keys)

    ends = dict.fromkeys((tensors.EMBEDDINGS, tensors.HEAD), (vocabulary, hidden))
    norms = {f"blk.{i}.attn_norm.weight": (hidden,) for i in range(blocks)}
    whole = described(tensors.shapes(config.read(described(ends | norms), ())))
    entries: Any = whole._entries
    matrices = [name for name, entry in entries.items() if len(entry.shape) == 2]
    for name, encoding in quantize.choose(whole, matrices, "q4_k_m", {}).items():
        read = functools.partial(_matrix, entries[name].shape, encoding, backend)
        entries[name] = dataclasses.replace(entries[name], read=read, encoding=encoding)
    return whole


@functools.cache
def _matrix(shape: tuple[int, int], encoding: Encoding, backend: str) -> sb.QuantizedTensor:
    random = np.random.default_rng(shape)
    floats = random.standard_normal((_DISTINCT_ROWS, shape[1]), np.float32) / 50
    some = sb.quantize(floats, encoding.format.name, backend=backend)
    rows = random.integers(_DISTINCT_ROWS, size=shape[0])
    planes = {name: plane[rows] for name, plane in some.planes.items()}
    return sb.QuantizedTensor.from_planes(some.format, shape, planes)


def rounds(run: Callable[[], tuple[float, str]]) -> list[tuple[float, str]]:
    return [run() for _ in range(ROUNDS)]


def _row(by: str, work: str, batch: int, run: Callable[[], tuple[float, str]]) -> Row:
    """`run` gives tokens per second, and a digest. Its first call compiles."""
    _, digest = run()
    rates, digests = zip(*rounds(run), strict=True)
    if {*digests} != {digest}:
        raise SystemExit(f"{by} gave other bits in another round of {work}")
    figures = {"tokens_per_second": statistics.median(rates), "low": min(rates), "high": max(rates)}
    return {"by": by, "work": work, "batch": batch, "digest": digest} | {
        name: round(rate, 1) for name, rate in figures.items()
    }


def _device_mib(backend: str) -> int:
    """What this process has of an NVIDIA GPU's memory, or 0 on any other device."""
    if "NVIDIA" not in registry.devices(registry.get_backend(backend))[0].name:
        return 0
    report = ElementTree.fromstring(subprocess.check_output(["nvidia-smi", "-q", "-x"]))
    own = report.iterfind(f".//process_info[pid='{os.getpid()}']/used_memory")
    return sum(int(str(each.text).split()[0]) for each in own)


def _ours(backend: str, options: argparse.Namespace) -> Iterator[Row]:
    weights = checkpoint(options.shape, backend)
    sb.to_device(np.zeros(1, np.float32), backend=backend)
    before = _device_mib(backend)
    model = sb.Model.load(weights, backend=backend)
    loaded = _device_mib(backend)

    def run(batch: int, length: int, new: int) -> tuple[float, str]:
        prompts = np.random.default_rng(0).integers(model.vocabulary_size, size=(batch, length))
        times = [time.perf_counter()]
        results = model.generate(
            prompts, new, stop=[], on_token=lambda *_: times.append(time.perf_counter())
        )
        # A first token ends the prompt, and decoding is what follows.
        tokens, start = (length, times[0]) if new == 1 else (batch * (new - 1), times[batch])
        digest = hashlib.sha256("".join(each.digest for each in results).encode()).hexdigest()
        return tokens / (time.perf_counter() - start), digest[:16]

    decodes = (("decode", batch, SHORT_PROMPT, options.decoded) for batch in options.batches)
    for work, batch, *lengths in (("prompt", 1, options.prompt, 1), *decodes):
        row = _row(backend, work, batch, functools.partial(run, batch, *lengths))
        yield row | {"loaded_mib": loaded - before, "running_mib": _device_mib(backend) - before}


def _bf16(options: argparse.Namespace) -> Iterator[Row]:
    """transformers' own layers, decoding under a CUDA graph with no sampling on the host."""
    import torch

    import decode_model
    import decode_worker

    torch.set_grad_enabled(False)
    model = decode_model.build("bf16", LLAMAS[options.shape], torch.device("cuda"))
    ids = torch.randint(model.config.vocab_size, (1, options.prompt), device="cuda")

    def rate(tokens: int, step: Callable[[], Any], count: int) -> tuple[float, str]:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            step()
        torch.cuda.synchronize()
        return tokens * count / (time.perf_counter() - start), ""

    def decode(decoder: decode_model.Decoder, step: Any, batch: int) -> tuple[float, str]:
        decoder.restart()
        return rate(batch, step, 32)

    whole = functools.partial(model, ids, logits_to_keep=1)
    yield _row("bf16", "prompt", 1, functools.partial(rate, options.prompt, whole, 1))
    for batch in options.batches:
        decoder = decode_model.Decoder(model, batch, SHORT_PROMPT + options.decoded)
        decoder.step()
        step = decode_worker.captured(decoder.step)
        yield _row("bf16", "decode", batch, functools.partial(decode, decoder, step, batch))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--by", nargs="+", default=[*BACKENDS, "bf16"], help="backends, and bf16 for transformers")
    add("--shape", choices=LLAMAS, default="8B")
    add("--batches", nargs="+", type=int, default=BATCHES)
    add("--prompt", type=int, default=LONG_PROMPT, metavar="TOKENS")
    add("--decoded", type=int, default=DECODED, metavar="TOKENS")
    add("--output", type=Path, default=Path("build/bench/model.json"))
    options = parser.parse_args(arguments)
    options.output.parent.mkdir(parents=True, exist_ok=True)
    rows: list[Row] = []
    header = {"date": today()} | {key: vars(options)[key] for key in ("shape", "prompt", "decoded")}
    for by in options.by:
        for row in _bf16(options) if by == "bf16" else _ours(by, options):
            print(row, flush=True)
            rows.append(row)
            options.output.write_text(json.dumps(header | {"rows": rows}, indent=1) + "\n")
    found = {(row["work"], row["batch"], row["digest"]) for row in rows if row["digest"]}
    if len(found) > 1 + len(options.batches):
        raise SystemExit("The backends DISAGREE.")


if __name__ == "__main__":
    main()
