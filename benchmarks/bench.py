"""Times samebits beside its peers on one GPU. docs/performance.md has the method."""

import argparse
import datetime
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import ours
import peers
from samebits import registry, spec
from samebits.backend import Encoding, Layout
from samebits_conformance.report import source_digest
from timing import Timing, measure

Row = dict[str, Any]


def _row(work: str, who: str, what: str, timing: Timing, **ratios: float) -> Row:
    row: Row = {"work": work, "by": who, "format": what}
    row |= {name: round(us, 2) for name, us in zip(("us", "low", "high"), timing, strict=True)}
    return row | {name: round(ratio, 3) for name, ratio in ratios.items()}


def streaming(
    floats: torch.Tensor, encodings: list[Encoding], backends: list[str]
) -> Iterator[Row]:
    copy = measure(peers.copy(floats))
    bytes_per_us = 2 * floats.nbytes / copy.median
    yield _row("copy", "torch", "bf16", copy, gb_per_s=bytes_per_us / 1e3)
    theirs = {
        "quantize": measure(peers.nf4_quantize(floats), graph=False),
        "dequantize": measure(peers.nf4_dequantize(floats)),
    }
    nf4 = Encoding.of("nf4", {})

    def share(encoding: Encoding, timing: Timing) -> float:
        moved = floats.nbytes + Layout.of(encoding, tuple(floats.shape)).nbytes
        return moved / timing.median / bytes_per_us

    for work, build in (("quantize", ours.quantize), ("dequantize", ours.dequantize)):
        yield _row(work, "bitsandbytes", str(nf4), theirs[work], of_copy=share(nf4, theirs[work]))
        for backend in backends:
            for encoding in encodings:
                timing = measure(build(floats, encoding, backend), backend=backend)
                ratios = {"of_copy": share(encoding, timing)}
                if encoding is nf4:
                    ratios["x_bitsandbytes"] = theirs[work].median / timing.median
                yield _row(work, backend, str(encoding), timing, **ratios)
    if "SAMEBITS_LIBGGML" in os.environ:
        yield _row("quantize", "ggml, 1 CPU", "q4_k", peers.q4_k_quantize_on_cpu(floats))
    for backend in backends:
        for name, arguments in ours.casts(floats.numel()).items():
            calls, moved = ours.cast(name, arguments, backend)
            timing = measure(calls, backend=backend)
            yield _row("cast", backend, name, timing, of_copy=moved / timing.median / bytes_per_us)
    transposed = floats.T.contiguous().T
    for backend in backends:
        for encoding in (e for e in encodings if e.block_elems is None or e is nf4):
            timing = measure(ours.quantize(transposed, encoding, backend), backend=backend)
            yield _row(
                "quantize transposed",
                backend,
                str(encoding),
                timing,
                of_copy=share(encoding, timing),
            )


def matmul(
    floats: torch.Tensor, m: int, encodings: list[Encoding], backends: list[str]
) -> Iterator[Row]:
    work, nf4 = f"matmul M={m}", Encoding.of("nf4", {})
    x = torch.randn(m, floats.shape[1], dtype=floats.dtype, device=floats.device)
    cublas, theirs = measure(peers.cublas(x, floats)), measure(peers.nf4_matmul(x, floats))
    yield _row(work, "cuBLAS", "bf16", cublas)
    yield _row(work, "bitsandbytes", str(nf4), theirs, x_cublas=cublas.median / theirs.median)
    for backend in backends:
        for encoding in (e for e in encodings if e.format.matmul is not None):
            timing = measure(ours.matmul(x, floats, encoding, backend), backend=backend)
            ratios = {"x_cublas": cublas.median / timing.median}
            if encoding is nf4:
                ratios["x_bitsandbytes"] = theirs.median / timing.median
            yield _row(work, backend, str(encoding), timing, **ratios)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", action="append", help="default: triton, cuda and vulkan")
    parser.add_argument("--format", action="append", help="default: all")
    parser.add_argument("--shape", type=int, nargs=2, default=(14336, 4096), metavar=("N", "K"))
    parser.add_argument(
        "--tokens", type=int, nargs="*", default=(1, 16, 64, 512, 4096), metavar="M"
    )
    parser.add_argument("--output", type=Path, help="write the rows as JSON")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("The benchmarks need an NVIDIA GPU and a CUDA build of torch.")
    backends = options.backend or ["triton", "cuda", "vulkan"]
    encodings = [Encoding.of(name, {}) for name in options.format or spec.load().formats]

    torch.manual_seed(0)
    floats = torch.randn(options.shape, dtype=torch.bfloat16, device="cuda")
    floats[0, 0] = floats.abs().max()  # So that the sampled rows hold the tensor's amax.
    groups = [streaming(floats, encodings, backends)]
    groups += [matmul(floats, m, encodings, backends) for m in options.tokens]
    rows = []
    for row in (row for group in groups for row in group):
        rows.append(row)
        ratios = "  ".join(f"{name} {value}" for name, value in list(row.items())[6:])
        label = f"{row['work']:<20}{row['by']:<13}{row['format'].split('(')[0]:<28}"
        print(f"{label}{row['us']:>9} us  {ratios}", flush=True)
    if options.output:
        loaded = {name: registry.get_backend(name) for name in backends}
        header = {
            "date": datetime.datetime.now(datetime.UTC).date().isoformat(),
            "device": torch.cuda.get_device_name(),
            "drivers": {name: registry.devices(b)[0].driver for name, b in loaded.items()},
            "versions": peers.VERSIONS,
            "spec_hash": spec.load().digest,
            "kernel_source_hashes": {name: source_digest(b) for name, b in loaded.items()},
            "shape": options.shape,
        }
        options.output.write_text(json.dumps(header | {"rows": rows}, indent=1) + "\n")


if __name__ == "__main__":
    main()
