"""A few small calls that a device must get right before its first use.

Most pairs of a compiler and a device have never run the conformance suite. One that fuses a product
with a sum, or divides approximately, would return other bits without a sign.
"""

import hashlib
import threading
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

import samebits as sb
from samebits import arrays, caching, spec
from samebits.arrays import HostArray, Place
from samebits.backend import Backend, registry
from samebits.backend.registry import REFERENCE

# The rows and tokens end in a partial tile. The two batches take a decode and a prefill kernel.
_ROWS, _K, _TOKENS = 70, 512, (3, 131)


class Verdict:
    """The result of a device's one check. Other threads wait for it, and its own calls pass."""

    def __init__(self, device: str) -> None:
        self._device, self._lock = device, threading.RLock()
        self._fault: str | None = None
        self._under_way = self.is_known = False

    def require(self, check: Callable[[], str | None]) -> None:
        if not self.is_known:
            with self._lock:
                if not (self.is_known or self._under_way):
                    try:
                        self._under_way = True
                        with np.errstate(all="ignore"):
                            self._fault, self.is_known = check(), True
                    finally:
                        self._under_way = False
        if self._fault:
            raise sb.BackendUnavailableError(
                f"{self._device} is refused, since it would not give the spec's bits: {self._fault}"
            )


@caching.unique
def _verdict(kind: type[Backend], device: str) -> Verdict:
    return Verdict(device)


def require(kind: type[Backend], place: Place, kernels: Path, compiler: str = "") -> None:
    """Raises unless the device passes. A pass is cached on disk, for these kernels and device.

    `compiler` has whatever else decides the machine code, beyond the device's `driver`.
    """
    verdict = _verdict(kind, place.device)
    if not verdict.is_known and arrays.is_capturing(place):
        message = f"{place.device} cannot be checked while a graph is captured; make a call first"
        warnings.warn(message, stacklevel=2)
        return

    def check() -> str | None:
        backend = kind()
        (device,) = (each for each in registry.devices(backend) if each.id == place.device)
        sources = b"".join(path.read_bytes() for path in sorted(kernels.glob("*.*")))
        facts = sb.__version__, spec.load().digest, hashlib.sha256(sources).hexdigest()
        key = repr((*facts, backend.name, device.name, device.driver, compiler))
        if caching.read("checked", key) is None:
            if fault := next(faults(backend, place.device), None):
                return fault
            caching.write("checked", key, key.encode())
        return None

    verdict.require(check)


def faults(backend: Backend, device: str) -> Iterator[str]:
    """How the device differs from the reference, in quantizing, decoding and multiplying."""
    x = _floats(_ROWS, _K)
    x[0] *= np.float32(2.0**-126)
    x[1, 0], x[2, 0], x[3, :2] = np.nan, np.inf, (3e38, -1e38)
    expected = sb.quantize(x, "nf4", backend=REFERENCE)
    w = sb.quantize(sb.to_device(x, backend=backend, device=device), "nf4", backend=backend)
    for name, plane in w.planes.items():
        yield from _difference(f"quantizing, in its {name},", plane, expected.planes[name])
    decoded = sb.dequantize(w, "float16", backend=backend)
    yield from _difference(
        "dequantizing", decoded, sb.dequantize(expected, "float16", backend=REFERENCE)
    )
    for tokens in _TOKENS:
        yield from product_faults(backend, device, "nf4", tokens)


def product_faults(backend: Backend, device: str, format: str, tokens: int) -> Iterator[str]:
    x, w = _floats(tokens, _K), sb.quantize(_floats(_ROWS, _K), format, backend=REFERENCE)
    prepared = sb.prepare(w, backend=backend, device=device)
    y = sb.matmul(sb.to_device(x, backend=backend, device=device), prepared)
    yield from _difference(f"a matmul of {tokens} tokens", y, sb.matmul(x, w, backend=REFERENCE))


def _floats(rows: int, columns: int) -> HostArray:
    return np.random.default_rng(rows).standard_normal((rows, columns), np.float32)


def _difference(what: str, result: arrays.Array, expected: HostArray) -> Iterator[str]:
    got, wanted = (arrays.as_integers(each) for each in (sb.to_host(result), expected))
    if count := int((got != wanted).sum()):
        yield f"{what} differs from the reference in {count} of {wanted.size} values"
