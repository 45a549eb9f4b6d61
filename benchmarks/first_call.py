"""How long a process waits for its first matmul, with no kernels cached and with all."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from results import today

_SHAPE = (4096, 4096)
_TOKENS = (1, 512)


def _first_calls(backend: str) -> list[float]:
    """The seconds to quantize and prepare a weight, and then those of each matmul."""
    import torch

    import samebits as sb

    floats = torch.randn(_SHAPE, dtype=torch.bfloat16, device="cuda")
    start = time.perf_counter()
    w = sb.prepare(sb.quantize(floats, "int4_group", backend=backend), backend=backend)
    torch.cuda.synchronize()
    seconds = [round(time.perf_counter() - start, 3)]
    for m in _TOKENS:
        start = time.perf_counter()
        sb.matmul(floats[:m], w)
        torch.cuda.synchronize()
        seconds.append(round(time.perf_counter() - start, 3))
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, help="write the rows as JSON")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        print(json.dumps(_first_calls(options.child)))
        return
    rows = []
    for backend in ("triton", "cuda"):
        with tempfile.TemporaryDirectory() as cache:
            caches = dict.fromkeys(
                ("SAMEBITS_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"), cache
            )
            for state in ("cold", "warm"):
                command = [sys.executable, __file__, "--child", backend]
                seconds = json.loads(subprocess.check_output(command, env=os.environ | caches))
                steps = ("prepare", *(f"M={m}" for m in _TOKENS))
                rows.append(
                    {"by": backend, "cache": state, **dict(zip(steps, seconds, strict=True))}
                )
                print(rows[-1], flush=True)
    if options.output:
        options.output.parent.mkdir(parents=True, exist_ok=True)
        options.output.write_text(
            json.dumps({"date": today(), "shape": _SHAPE, "rows": rows}) + "\n"
        )


if __name__ == "__main__":
    main()
