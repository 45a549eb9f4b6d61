"""samebits' side of each benchmark. Every function checks bytes before it hands out calls.

The reference is slow at these sizes, so it checks a sample of rows: the first, the last and some
between. Rows are independent in every format, given the tensor's amax.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

import samebits as sb
from samebits import dtypes
from samebits.backend import Encoding
from samebits_conformance import compare
from samebits_conformance.cases import building
from samebits_conformance.source import Source
from timing import Call, copies_for

SAMPLE_ROWS = 96
CAST_ROWS = 14336


def sample(rows: int) -> list[int]:
    return sorted({round(row) for row in np.linspace(0, rows - 1, SAMPLE_ROWS)})


def require_equal(what: str, actual: Mapping[str, Any], expected: Mapping[str, Any]) -> None:
    on_host = [{name: sb.to_host(a) for name, a in side.items()} for side in (actual, expected)]
    if found := compare.difference(*on_host):
        raise SystemExit(f"{what} is wrong, so nothing is timed: {found}")


def sampled(w: sb.QuantizedTensor) -> sb.QuantizedTensor:
    """The sample of a matrix's rows, on the host."""
    n, k = w.shape
    planes = {
        name: sb.to_host(plane if plane.numel() == 1 else plane.reshape(n, -1)[sample(n)].ravel())
        for name, plane in w.planes.items()
    }
    return sb.QuantizedTensor.from_planes(w.format, (len(sample(n)), k), planes, **w.params)


def weight(floats: torch.Tensor, encoding: Encoding, backend: str) -> sb.QuantizedTensor:
    """`floats` quantized or, for a format with no encoder, random planes of that shape."""
    if encoding.format.encoder is not None:
        return sb.quantize(floats, encoding.format.name, backend=backend, **encoding.params)
    (n, k), period = floats.shape, 128
    rows = building.random_tensor(Source("benchmark"), encoding, (period, k))
    planes = {
        name: torch.from_numpy(p).cuda().repeat(n // period, 1) for name, p in rows.planes.items()
    }
    return sb.QuantizedTensor.from_planes(rows.format, (n, k), planes, dtype=floats.dtype)


def quantize(floats: torch.Tensor, encoding: Encoding, backend: str) -> list[Call]:
    rows = sb.to_host(floats[sample(len(floats))])
    expected = sb.quantize(rows, encoding.format.name, backend="reference", **encoding.params)
    require_equal(
        f"quantize {encoding}", sampled(weight(floats, encoding, backend)).planes, expected.planes
    )
    copies = [floats.clone() for _ in range(copies_for(floats.nbytes))]
    return [functools.partial(weight, copy, encoding, backend) for copy in copies]


def dequantize(floats: torch.Tensor, encoding: Encoding, backend: str) -> list[Call]:
    w = weight(floats, encoding, backend)
    actual = sb.dequantize(w, backend=backend)[sample(len(floats))]
    expected = sb.dequantize(sampled(w), dtypes.name_of(floats.dtype), backend="reference")
    require_equal(f"dequantize {encoding}", {"out": actual}, {"out": expected})
    copies = [weight(floats, encoding, backend) for _ in range(copies_for(w.nbytes))]
    return [functools.partial(sb.dequantize, copy, backend=backend) for copy in copies]


def matmul(x: torch.Tensor, floats: torch.Tensor, encoding: Encoding, backend: str) -> list[Call]:
    w = weight(floats, encoding, backend)
    copies = [sb.prepare(w, backend=backend) for _ in range(copies_for(w.nbytes))]
    actual = sb.matmul(x, copies[0])[sample(len(x))][:, sample(len(floats))]
    expected = sb.matmul(sb.to_host(x[sample(len(x))]), sampled(w), backend="reference")
    require_equal(f"matmul {encoding} at M={len(x)}", {"out": actual}, {"out": expected})
    return [functools.partial(sb.matmul, x, copy) for copy in copies]


def casts(elems: int) -> dict[str, Callable[[int], dict[str, Any]]]:
    """For each cast, its arguments for some rows. CAST_ROWS move about 4 * `elems` bytes."""

    def bytes_of(rows: int, width: int) -> torch.Tensor:
        return torch.randint(256, (rows, width), dtype=torch.uint8, device="cuda")

    def halves(rows: int, width: int) -> torch.Tensor:
        return torch.randn((rows, width), dtype=torch.float16, device="cuda")

    k = elems // CAST_ROWS
    return {
        "extend_to_u8": lambda r: {"packed": bytes_of(r, k), "count": r * 2 * k},
        "extend_to_u16": lambda r: {"src": bytes_of(r, k), "count": r * 2 * k},
        "extend_to_u16 8-bit": lambda r: {"src": bytes_of(r, k), "count": r * k, "bits": 8},
        "compact_to_u4": lambda r: {"codes": bytes_of(r, 2 * k)},
        "transpose_u4": lambda r: {"packed": bytes_of(r, 2 * k), "rows": r, "cols": 4 * k},
        "fuse_scales_and_zeros": lambda r: {
            "scales": halves(r, k // 2),
            "zeros": halves(r, k // 2),
        },
        "interleave_output_dims": lambda r: {"a": halves(r, k // 2), "b": halves(r, k // 2)},
        "adjust_ue8m0_scale_for_half": lambda r: {"scales": bytes_of(r, 2 * k)},
        "blockscale_to_groupscale": lambda r: {
            "scales": halves(r, k // 64).float(),
            "dtype": "float16",
            "block_size": 128,
        },
    }


def cast(name: str, build: Callable[[int], dict[str, Any]], backend: str) -> tuple[list[Call], int]:
    """The calls, and the bytes that each reads and writes. A shorter input is checked in full."""
    function = functools.partial(getattr(sb.cast, name.split()[0]), backend=backend)
    short = build(SAMPLE_ROWS * 3)
    on_host = {n: sb.to_host(a) if torch.is_tensor(a) else a for n, a in short.items()}
    expected = function(**on_host, backend="reference")
    require_equal(name, {"out": function(**short)}, {"out": expected})
    first = build(CAST_ROWS)
    read = sum(a.nbytes for a in first.values() if torch.is_tensor(a))
    moved = read + function(**first).nbytes
    copies = min(copies_for(read), 2 * copies_for(moved) + 4)
    return [functools.partial(function, **build(CAST_ROWS)) for _ in range(copies)], moved
