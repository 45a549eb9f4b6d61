"""Peak memory and time of `samebits quantize`, on a model and on one ten times larger. Linux only.

    python benchmarks/files.py [--format "nf4 --nested" --format q4_k_m] [--backend NAME]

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
from samebits.files.layouts import GGUF
from samebits.files.quantize import resolve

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
import pathlib, re, sys, samebits.cli
assert samebits.cli.main(sys.argv[1:]) == 0
print(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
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


def measure(format: str, backend: str, copies: int, layers: int) -> tuple[int, float, float]:
    """The weights, the seconds from start to exit, and the peak resident MiB."""
    with tempfile.TemporaryDirectory() as scratch:
        model, out = Path(scratch, "model"), Path(scratch, "out")
        name, *flags = format.split()
        layout = GGUF if resolve(name, None)[1] == GGUF else "safetensors"
        weights = generate(model, copies, layers, layout)
        words = ["quantize", str(model), "--format", name, *flags, "--backend", backend]
        words += ["-qo", str(out)]
        start = time.perf_counter()
        peak = subprocess.check_output([sys.executable, "-W", "ignore", "-c", _CHILD, *words])
        return weights, time.perf_counter() - start, int(peak) / 2**10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--format", action="append")
    parser.add_argument("--backend", default="reference")
    parser.add_argument("--layers", type=int, default=2, help="of the smaller model")
    options = parser.parse_args()
    print(f"The largest tensor takes {4 * LARGEST[0] * LARGEST[1] / 2**20:.0f} MiB in f32.")
    print(f"{'format':<12} {'weights':>12} {'seconds':>8} {'peak MiB':>9}")
    for format in options.format or ["nf4"]:
        for copies in (0, 1, 10):
            weights, seconds, peak = measure(format, options.backend, copies, options.layers)
            print(f"{format:<12} {weights:>12,} {seconds:>8.2f} {peak:>9.0f}", flush=True)


if __name__ == "__main__":
    main()
