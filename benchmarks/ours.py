"""samebits' side of each benchmark. Every function checks bytes before it hands out calls.

The reference is slow at these sizes, so it checks a sample: the first and the last 128 rows.
Those are independent of the rest in every format, given the tensor's amax or its mean of scales.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

import samebits as sb
from samebits.arrays import dtypes
from samebits.backend import Encoding
from samebits_conformance import compare
from timing import Call, Multiplier, copies_for

EDGE_ROWS = 128
SAMPLE_TOKENS = 12
CAST_ROWS = 14336
_CHECKED_CAST_ROWS = 288


def require_equal(what: str, actual: Mapping[str, Any], expected: Mapping[str, Any]) -> None:
    on_host = [{name: sb.to_host(a) for name, a in side.items()} for side in (actual, expected)]
    if found := compare.difference(*on_host):
        raise SystemExit(f"{what} is wrong, so nothing is timed: {found}")


def copy_for(backend: str, tensor: torch.Tensor) -> Any:
    """A new copy where the backend works. A transposed matrix stays transposed."""
    if backend != "vulkan":
        return tensor.clone()
    if not tensor.is_contiguous():
        return copy_for(backend, tensor.T).T
    return sb.to_device(tensor.cpu(), backend=backend)


def edges_of(array: Any, rows: int) -> Any:
    """The sample, on the host, of an array that goes through so many rows in order."""
    parts = array.reshape(rows // EDGE_ROWS, -1)
    return np.concatenate([sb.to_host(parts[0]), sb.to_host(parts[-1])])


def sample_of(matrix: Any) -> Any:
    return edges_of(matrix, matrix.shape[0]).reshape(2 * EDGE_ROWS, -1)


def sampled(w: sb.QuantizedTensor) -> sb.QuantizedTensor:
    n, k = w.shape
    planes = {
        name: sb.to_host(plane) if plane.shape == (1,) else edges_of(plane, n)
        for name, plane in w.planes.items()
    }
    return sb.QuantizedTensor.from_planes(w.format, (2 * EDGE_ROWS, k), planes, **w.params)


def weight(floats: Any, encoding: Encoding, backend: str) -> sb.QuantizedTensor:
    return sb.quantize(floats, encoding.format.name, backend=backend, **encoding.params)


def quantize(floats: torch.Tensor, encoding: Encoding, backend: str) -> list[Call]:
    copies = [copy_for(backend, floats) for _ in range(copies_for(floats.nbytes))]
    if encoding.nested is not None:
        floats = floats[: 8 * EDGE_ROWS]  # The mean is of all rows, so fewer are checked in full.
        actual = weight(copy_for(backend, floats), encoding, backend)
        expected = weight(sb.to_host(floats), encoding, "reference")
    else:
        actual = sampled(weight(copies[0], encoding, backend))
        expected = weight(sample_of(floats), encoding, "reference")
    require_equal(f"quantize {encoding}", actual.planes, expected.planes)
    return [functools.partial(weight, copy, encoding, backend) for copy in copies]


def dequantize(floats: torch.Tensor, encoding: Encoding, backend: str) -> list[Call]:
    placed = copy_for(backend, floats)
    w = weight(placed, encoding, backend)
    actual = sample_of(sb.dequantize(w, backend=backend))
    expected = sb.dequantize(sampled(w), dtypes.name_of(floats.dtype), backend="reference")
    require_equal(f"dequantize {encoding}", {"out": actual}, {"out": expected})
    copies = [weight(placed, encoding, backend) for _ in range(copies_for(w.nbytes))]
    return [functools.partial(sb.dequantize, copy, backend=backend) for copy in copies]


def matmul(floats: torch.Tensor, encoding: Encoding, backend: str) -> Multiplier:
    w = weight(copy_for(backend, floats), encoding, backend)
    copies = [sb.prepare(w, backend=backend) for _ in range(copies_for(w.nbytes))]
    return multiplier(copies, sampled(w), backend)


def multiplier(copies: list[Any], sample: Any, backend: str) -> Multiplier:
    """Of copies of a prepared weight, whose sampled rows the reference can multiply."""

    def calls(x: torch.Tensor) -> list[Call]:
        placed = copy_for(backend, x)
        tokens = sorted({round(each) for each in np.linspace(0, len(x) - 1, SAMPLE_TOKENS)})
        y = sb.matmul(placed, copies[0])
        actual = np.stack([edges_of(y[token], copies[0].shape[0]) for token in tokens])
        expected = sb.matmul(sb.to_host(x[tokens]), sample, backend="reference")
        require_equal(f"matmul {copies[0]} at M={len(x)}", {"out": actual}, {"out": expected})
        return [functools.partial(sb.matmul, placed, copy) for copy in copies]

    return calls


def rms_norm(floats: torch.Tensor, backend: str) -> list[Call]:
    function = functools.partial(sb.nn.rms_norm, eps=1e-6, backend=backend)
    copies = [copy_for(backend, floats) for _ in range(copies_for(floats.nbytes))]
    gains = copy_for(backend, floats[0])
    expected = function(sample_of(floats), sb.to_host(gains), backend="reference")
    require_equal("rms_norm", {"out": sample_of(function(copies[0], gains))}, {"out": expected})
    return [functools.partial(function, copy, gains) for copy in copies]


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

    def moved(arguments: dict[str, Any], move: Callable[[Any], Any]) -> dict[str, Any]:
        return {n: move(a) if torch.is_tensor(a) else a for n, a in arguments.items()}

    short, place = build(_CHECKED_CAST_ROWS), functools.partial(copy_for, backend)
    expected = function(**moved(short, sb.to_host), backend="reference")
    require_equal(name, {"out": function(**moved(short, place))}, {"out": expected})
    full = build(CAST_ROWS)
    read = sum(a.nbytes for a in full.values() if torch.is_tensor(a))
    total = read + function(**moved(full, place)).nbytes
    copies = min(copies_for(read), 2 * copies_for(total) + 4)
    return [functools.partial(function, **moved(full, place)) for _ in range(copies)], total
