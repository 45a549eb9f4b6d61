"""The CPU backend beside llama.cpp: decoding, prompts, quantizing and memory. Linux only.

    python benchmarks/cpu.py LLAMA_BIN [--avx2 LLAMA_BIN] [--rounds N] [--output FILE]

LLAMA_BIN is a folder with llama-bench and llama-quantize, built for this machine or for AVX2 alone.
The two sides take turns, each in a fresh process, so that a busy neighbour slows both.
"""

import argparse
import itertools
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

import samebits as sb
from llamas import LLAMAS
from results import Row, today
from samebits.cli.demo import MODEL

FORMATS, THREADS, PROMPT = ("q4_k_m", "q8_0"), (1, 2), 512
DECODED = {"smollm2": 64, "1b": 16}
_LLAMA_1B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    **LLAMAS["1B"],
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
}
_TOKENIZER = {
    "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False},
    "model": {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2}, "merges": [["a", "b"]]},
}
_LAYER = {
    **{f"self_attn.{name}_proj": (2048, 2048) for name in "qo"},
    **{f"self_attn.{name}_proj": (512, 2048) for name in "kv"},
    **{f"mlp.{name}_proj": (8192, 2048) for name in ("gate", "up")},
    "mlp.down_proj": (2048, 8192),
    **dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (2048,)),
}


def _samebits(*words: object, **variables: object) -> float:
    return _seconds([sys.executable, "-m", "samebits", *words, "--quiet"], **variables)


def _output(command: list[object], **variables: object) -> str:
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    done = subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{command} failed:\n{done.stderr}")
    return done.stdout


def _seconds(command: list[object], **variables: object) -> float:
    start = time.perf_counter()
    _output(command, **variables)
    return time.perf_counter() - start


def _generate_1b(folder: Path) -> None:
    random = np.random.default_rng(0)

    def normal(shape: tuple[int, ...]) -> Any:
        values = random.standard_normal(shape, np.float32) / 50 + (len(shape) == 1)
        return values.astype(ml_dtypes.bfloat16)

    layer = {name: normal(shape) for name, shape in _LAYER.items()}
    tensors = {f"model.layers.{i}.{n}.weight": w for i in range(16) for n, w in layer.items()}
    tensors |= {"model.embed_tokens.weight": normal((128256, 2048))}
    sb.save(tensors | {"model.norm.weight": normal((2048,))}, folder)
    (folder / "config.json").write_text(json.dumps(_LLAMA_1B))
    (folder / "tokenizer.json").write_text(json.dumps(_TOKENIZER))


def make_files(work: Path) -> None:
    """Each model as a float GGUF, and in each format. Files that are there are kept."""
    work.mkdir(parents=True, exist_ok=True)
    for name in DECODED:
        if not (floats := work / f"{name}.gguf").exists():
            with tempfile.TemporaryDirectory(dir=work) as scratch:
                if name == "1b":
                    _generate_1b(Path(scratch, name))
                source = Path(scratch, name) if name == "1b" else MODEL
                _samebits("convert", source, "--to", "gguf", "-o", floats)
        for format in FORMATS:
            if not (path := work / f"{name}-{format}.gguf").exists():
                _samebits("quantize", floats, "--format", format, "-o", path)


def time_model(path: str, decoded: int) -> None:
    """In a process of its own. As in llama-bench, each kind of work has run once before."""
    model, stamps = sb.Model.load(path, backend="cpu"), list[float]()
    for _ in range(2):
        stamps.clear()
        model.generate(
            [[1]], decoded + 1, stop=[], on_token=lambda *_: stamps.append(time.perf_counter())
        )
    prompt = np.random.default_rng(0).integers(0, model.vocabulary_size, PROMPT).tolist()
    for _ in range(2):
        start = time.perf_counter()
        model.generate([prompt], 1, stop=[])
    figures = {"prompt": PROMPT / (time.perf_counter() - start)}
    figures["decode"] = decoded / (stamps[-1] - stamps[0])
    (peak,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    print(json.dumps(figures | {"peak_mib": int(peak) / 2**10}))


def _ours(path: Path, decoded: int, threads: int, isa: str) -> Row:
    code = f"import cpu; cpu.time_model({str(path)!r}, {decoded})"
    variables = {"OMP_NUM_THREADS": threads, "SAMEBITS_CPU_ISA": isa}
    paths = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    return json.loads(_output([sys.executable, "-c", code], PYTHONPATH=paths, **variables))


def _theirs(path: Path, decoded: int, threads: int, llama: Path) -> Row:
    options = ["-p", PROMPT, "-n", decoded, "-t", threads, "-r", 1, "-o", "json"]
    prompt, decode = json.loads(_output([llama / "llama-bench", "-m", path, *options]))
    return {"prompt": prompt["avg_ts"], "decode": decode["avg_ts"]}


def _in_turns(rounds: int, ours: Callable[[], Row], theirs: Callable[[], Row]) -> Row:
    runs = [(ours(), theirs()) for _ in range(rounds)]
    sides = zip(("samebits", "llama.cpp"), zip(*runs, strict=True), strict=True)
    return {side: {key: [run[key] for run in own] for key in own[0]} for side, own in sides}


def run_models(options: argparse.Namespace) -> Iterator[Row]:
    builds = {"": options.llama} | ({"avx2": options.avx2} if options.avx2 else {})
    for (isa, llama), name, format, threads in itertools.product(
        builds.items(), options.model or DECODED, FORMATS, THREADS
    ):
        same = (path := options.work / f"{name}-{format}.gguf"), DECODED[name], threads
        figures = _in_turns(
            options.rounds, partial(_ours, *same, isa), partial(_theirs, *same, llama)
        )
        labels = {"isa": isa or "native", "model": name, "format": format, "threads": threads}
        yield labels | figures | {"file_mib": path.stat().st_size / 2**20}


def run_quantize(options: argparse.Namespace) -> Iterator[Row]:
    floats, ours, theirs = (options.work / f"{name}.gguf" for name in ("1b", "ours", "theirs"))
    for threads in THREADS:

        def by_us(threads: int = threads) -> Row:
            words = "quantize", floats, "--format", "q4_k_m", "-o", ours, "--overwrite"
            return {"seconds": _samebits(*words, "--backend", "cpu", OMP_NUM_THREADS=threads)}

        def by_them(threads: int = threads) -> Row:
            command = [options.llama / "llama-quantize", floats, theirs, "Q4_K_M", threads]
            return {"seconds": _seconds(command)}

        figures = _in_turns(1, by_us, by_them)
        made, wanted = (sb.inspect_checkpoint(sb.load(path)).tensors for path in (ours, theirs))
        if {(t.name, t.digest) for t in made} != {(t.name, t.digest) for t in wanted}:
            raise RuntimeError(f"{ours} and {theirs} have different tensors")
        yield {"isa": "native", "model": "1b", "format": "q4_k_m", "threads": threads} | figures
    ours.unlink()
    theirs.unlink()


def run_start(options: argparse.Namespace) -> Row:
    """The command's whole time for one token: with nothing compiled, and then again."""
    words = "generate", options.work / "smollm2-q4_k_m.gguf", "Hello", "--max-tokens", 1
    with tempfile.TemporaryDirectory() as cache:
        variables = {"SAMEBITS_CACHE_DIR": cache, "OMP_NUM_THREADS": max(THREADS)}
        cold, *warm = (_samebits(*words, "--backend", "cpu", **variables) for _ in range(4))
    return {"cold_seconds": cold, "warm_seconds": statistics.median(warm)}


def describe(row: Row) -> str:
    cells = [row["isa"], row["model"], row["format"], row["threads"]]
    for key, theirs in row["llama.cpp"].items():
        ours, peer = statistics.median(row["samebits"][key]), statistics.median(theirs)
        ratio = peer / ours if key == "seconds" else ours / peer
        cells.append(f"{key} {ours:.1f} / {peer:.1f} = {ratio:.2f}")
    if "file_mib" in row:
        cells.append(f"peak {max(row['samebits']['peak_mib']):.0f} MiB, file {row['file_mib']:.0f}")
    return " | ".join(map(str, cells))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama", type=Path, metavar="LLAMA_BIN")
    parser.add_argument("--avx2", type=Path, metavar="LLAMA_BIN", help="compare on AVX2 too")
    parser.add_argument("--model", action="append", choices=DECODED, help="only this; repeatable")
    parser.add_argument("--rounds", type=int, default=3, help="a figure is their median")
    parser.add_argument("--work", type=Path, default=Path("build/bench/cpu"), help="takes 7 GB")
    parser.add_argument("--output", type=Path, help="where to write every round, as JSON")
    options, rows = parser.parse_args(), []
    make_files(options.work)
    print(start := run_start(options))
    quantizing = run_quantize(options) if "1b" in (options.model or DECODED) else ()
    for row in itertools.chain(run_models(options), quantizing):
        print(describe(row), flush=True)
        rows.append(row)
    if options.output:
        (device,) = sb.backends()["cpu"].devices
        run = {"date": today(), "device": device.name, "driver": device.driver, "start": start}
        options.output.write_text(json.dumps(run | {"rows": rows}, indent=1) + "\n")


if __name__ == "__main__":
    main()
