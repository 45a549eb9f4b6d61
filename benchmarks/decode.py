"""Tokens per second and peak memory of a Llama of Llama-3-8B's shape, decoding under CUDA graphs.

Each contender has a process, so that its memory and its faults are its own. They all build and
compile at once, which takes about 45 GB of the GPU, and are then timed one at a time.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import time
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

CONTENDERS = ("bitsandbytes", "nf4:cuda", "nf4:triton", "int4_group:cuda", "bf16")
REST = ("stock", "fused")
Row = dict[str, Any]


def _options(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--contenders", nargs="+", default=CONTENDERS, help="bf16, bitsandbytes or FORMAT:BACKEND")
    add("--rest", nargs="+", default=REST, choices=REST, help="norms, rotary and attention")
    add("--batches", nargs="+", type=int, default=(1, 16))
    add("--tokens", type=int, default=32, help="steps in a timed round")
    add("--cache", type=int, default=256, help="positions in the static KV cache")
    add("--patience", type=float, default=180, help="seconds to wait for a contender")
    add("--tiny", action="store_true", help="a tiny model on the CPU, without graphs")
    add("--output", type=Path, help="write the rows as JSON, after each")
    options = parser.parse_args(arguments)
    if min(options.tokens, *options.batches) < 1 or options.cache < max(options.tokens, 8):
        parser.error("--tokens and --batches must be positive, and --cache at least --tokens and 8")
    return options


def _serve(contender: str, options: argparse.Namespace, parent: Connection) -> None:
    # A pool of compilers in each process would take longer to start than their few kernels do.
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    import decode_worker

    decode_worker.serve(contender, options, parent)


class _Worker:
    def __init__(self, contender: str, options: argparse.Namespace) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(contender, options, theirs))
        self._process.daemon = True
        self._process.start()
        theirs.close()
        self._contender, self._options = contender, options
        self._fault: str | None = None

    def receive(self, seconds: float) -> Row:
        """Nothing, if the process has ended or hangs."""
        if self._fault is None:
            try:
                if self._pipe.poll(max(seconds, 0)):
                    return self._pipe.recv()
                self._fault = "it took longer than --patience"
            except (EOFError, OSError):
                self._fault = "its process ended early; see its output"
            self.end()
        return {}

    def end(self) -> None:
        self._process.kill()
        self._process.join()

    def rows(self) -> Iterator[Row]:
        with contextlib.suppress(OSError):  # receive finds out why.
            self._pipe.send("go")
        for _ in range(len(self._options.rest) * len(self._options.batches)):
            yield self.receive(self._options.patience) or {
                "by": self._contender,
                "error": self._fault,
            }
            if self._fault:
                return


def _line(row: Row, rows: list[Row]) -> str:
    words = [f"{row['by']:16}"]
    if "rest" in row:
        words.append(f"{row['rest']}  batch {row['batch']:2}")
    if rate := row.get("tokens_per_second"):
        words.append(f"{rate:7.1f} tokens/s  logits {row['logits']}")
        if row["peak_bytes"]:
            words.append(f"{row['peak_bytes'] / 2**20:8.1f} MiB")
        words += [
            f"{rate / peer['tokens_per_second']:.2f}x bitsandbytes"
            for peer in rows
            if peer["by"] == "bitsandbytes" and "tokens_per_second" in peer
            if (peer["rest"], peer["batch"]) == (row["rest"], row["batch"])
        ]
    return "  ".join(words + ([f"FAILED: {row['error']}"] if "error" in row else []))


def main(arguments: Sequence[str] | None = None) -> int:
    options, start = _options(arguments), time.monotonic()
    if options.output:
        options.output.parent.mkdir(parents=True, exist_ok=True)
    workers = [_Worker(contender, options) for contender in options.contenders]
    header = {"cache": options.cache, "tokens": options.tokens}
    for worker in workers:
        header |= worker.receive(start + options.patience - time.monotonic())
    print(f"{header}, ready after {time.monotonic() - start:.0f} s", flush=True)
    rows: list[Row] = []
    for worker in workers:
        for row in worker.rows():
            rows.append(row)
            print(_line(row, rows), flush=True)
            if options.output:
                options.output.write_text(json.dumps({**header, "rows": rows}, indent=1) + "\n")
        worker.end()
    return int(any("error" in row for row in rows))


if __name__ == "__main__":
    raise SystemExit(main())
