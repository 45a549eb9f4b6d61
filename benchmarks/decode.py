"""A transformers Llama of Llama-3-8B's shape in nested NF4: decoding under CUDA graphs, and QLoRA.

Each contender has a process, so that its memory and its faults are its own. They all build and
compile at once, which takes about 100 GB of the GPU, and are then timed one at a time. They take
turns at the steps of training, which wait for the host, since its speed wanders for seconds.
"""

import argparse
import contextlib
import json
import multiprocessing
from collections.abc import Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from results import today

CONTENDERS = ("bitsandbytes", "cuda", "cuda reproducible", "triton", "bf16")


def _options(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--contenders", nargs="+", default=CONTENDERS, help=f"as in {CONTENDERS}")
    add("--batches", nargs="+", type=int, default=(1, 16))
    add("--tokens", type=int, default=32, help="steps in a timed round of decoding")
    add("--cache", type=int, default=256, help="positions in the static KV cache")
    add("--train-tokens", type=int, default=4096, help="tokens in a step of QLoRA")
    add("--patience", type=float, default=300, help="seconds to wait for a contender")
    add("--tiny", action="store_true", help="a tiny model on the CPU, without graphs")
    add("--output", type=Path, help="write the results as JSON")
    options = parser.parse_args(arguments)
    if min(options.tokens, *options.batches) < 1 or options.cache < max(options.tokens, 8):
        parser.error("--tokens and --batches must be positive, and --cache at least --tokens and 8")
    return options


def _serve(contender: str, options: argparse.Namespace, parent: Connection) -> None:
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
        self._contender, self._patience = contender, options.patience
        self.rows: list[dict[str, Any]] = []

    def receive(self) -> dict[str, Any]:
        """Nothing, if the process has ended or hangs."""
        try:
            if self._pipe.poll(self._patience):
                return self._pipe.recv()
            print(f"{self._contender} took longer than --patience")
        except (EOFError, OSError):
            print(f"{self._contender} ended early; see its output")
        self._process.kill()
        return {}

    def take_turn(self) -> bool:
        """Whether it wants another."""
        with contextlib.suppress(OSError):  # `receive` tells of a process that has ended.
            self._pipe.send("go")
        message = self.receive()
        self.rows += message.get("rows", [])
        return bool(message.get("more"))

    def end(self) -> None:
        """A process that leaves the GPU would disturb the others' timing, so it waits for this."""
        self._pipe.close()
        self._process.join(self._patience)
        self._process.kill()


def main(arguments: Sequence[str] | None = None) -> int:
    options = _options(arguments)
    workers = [_Worker(contender, options) for contender in options.contenders]
    results: dict[str, Any] = {"date": today(), "versions": {}, "rows": []}
    results["shape"] = "tiny" if options.tiny else "8B"
    results |= {name: getattr(options, name) for name in ("cache", "tokens", "train_tokens")}
    ready = [(worker, header) for worker in workers if (header := worker.receive())]
    waiting = [worker for worker, _ in ready]
    while waiting:
        waiting = [worker for worker in waiting if worker.take_turn()]
    for worker, header in ready:
        results |= header | {"versions": results["versions"] | header["versions"]}
        results["rows"] += worker.rows
        print(*worker.rows, sep="\n", flush=True)
    if options.output:
        options.output.parent.mkdir(parents=True, exist_ok=True)
        options.output.write_text(json.dumps(results, indent=1) + "\n")
    for worker in workers:
        worker.end()
    return int({row["by"] for row in results["rows"]} != set(options.contenders))


if __name__ == "__main__":
    raise SystemExit(main())
