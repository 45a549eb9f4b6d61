"""Peak memory and time of the file commands, on a model and on one ten times larger. Linux only.

    python benchmarks/files.py [--format "nf4 --nested" --format q4_k_m] [--backend NAME] [--all]

The models are generated, with SmolLM2-135M's layer shapes and one large matrix that is quantized.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import ml_dtypes
import numpy as np

import samebits as sb
from samebits.files.quantize import resolve
from samebits.files.schemes import GGUF

LARGEST = (16384, 1024)
LAYER = {
    "attn_q": (576, 576),
    "attn_k": (192, 576),
    "attn_v": (192, 576),
    "attn_output": (576, 576),
    "ffn_gate": (1536, 576),
    "ffn_up": (1536, 576),
    "ffn_down": (576, 1536),
}
# The child reports for itself, since the figure from wait4 starts at its parent's size.
_CHILD = """
import pathlib, re, sys, time, samebits.cli
assert samebits.cli.main(sys.argv[1:]) == 0
status = pathlib.Path("/proc/self/status").read_text()
print(time.process_time(), re.search(r"VmHWM:\\s*(\\d+)", status)[1])
"""


def generate(path: Path, copies: int, layers: int, layout: str) -> int:
    """Writes a bf16 model, and gives its number of weights. No copies make the least one."""
    random = np.random.default_rng(0)
    arrays = {
        name: (random.standard_normal(shape, np.float32) / 50).astype(ml_dtypes.bfloat16)
        for name, shape in {"large": LARGEST, **LAYER}.items()
    }
    tensors = {f"blk.{i}.large.weight": arrays["large"] for i in range(copies)}
    tensors |= {f"blk.{i}.{n}.weight": arrays[n] for i in range(copies * layers) for n in LAYER}
    tensors = tensors or {"blk.0.large.weight": arrays["large"][:8]}
    sb.save(tensors, path, layout=layout)
    return sum(tensor.size for tensor in tensors.values())


def measure(*words: object) -> str:
    """The seconds from start to exit, those on a CPU, and the peak resident MiB."""
    start = time.perf_counter()
    command = [sys.executable, "-W", "ignore", "-c", _CHILD, *map(str, words), "--quiet"]
    busy, peak = map(float, subprocess.check_output(command).split()[-2:])
    return f"{time.perf_counter() - start:>8.2f} {busy:>8.2f} {peak / 2**10:>9.0f}"


def report(format: str, copies: int, options: argparse.Namespace) -> None:
    name, *flags = format.split()
    layout = GGUF if resolve(name, None)[1] == GGUF else "safetensors"
    with tempfile.TemporaryDirectory() as scratch:
        model, out, floats = (Path(scratch, file) for file in ("model", "out", "floats"))
        weights = generate(model, copies, options.layers, layout)
        commands: list[list[object]] = [["quantize", model, "--format", name, *flags, "-o", out]]
        if options.all:
            commands.append(["inspect", out, "--against", model])
            commands.append(["convert", out, "--to", "safetensors", "-o", floats])
        for words in commands:
            figures = measure(*words, "--backend", options.backend)
            print(f"{format:<12} {words[0]!s:<9} {weights:>12,} {figures}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--format", action="append")
    parser.add_argument("--backend", default="reference")
    parser.add_argument("--layers", type=int, default=2, help="of the smaller model")
    parser.add_argument("--all", action="store_true", help="inspect and convert too")
    options = parser.parse_args()
    print(f"The largest tensor takes {4 * LARGEST[0] * LARGEST[1] / 2**20:.0f} MiB in f32.")
    print(f"{'format':<12} {'command':<9} {'weights':>12} {'seconds':>8} {'on CPU':>8}  peak MiB")
    for format in options.format or ["nf4"]:
        for copies in (0, 1, 10):
            report(format, copies, options)


if __name__ == "__main__":
    main()
