"""Tries, on first use, the arithmetic that the shaders rely on. Most drivers are never tested."""

import threading
import weakref
from collections.abc import Iterator

import numpy as np

from samebits import BackendUnavailableError, spec
from samebits.arrays import HostArray
from samebits.backend import Backend, Encoding, Extent, Layout, Task
from samebits.layout import ceil_div
from samebits_vulkan import buffers, matmul, quantize, repack, tuning, windows
from samebits_vulkan.array import VulkanArray
from samebits_vulkan.kernel import Kernel, Launch
from samebits_vulkan.runtime import Runtime

_COUNT = 4096
_SPECIAL = np.array([0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan, 3e38, 2.0**-20], np.float32)
# A minimum makes the longest chain of float steps. The sizes leave every tile a ragged edge.
_FORMAT, _ROWS, _TOKENS, _K = "q4_k", 70, 35, 512

_faults: "weakref.WeakKeyDictionary[Runtime, str | None]" = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def require_passed(backend: Backend, runtime: Runtime) -> None:
    if runtime not in _faults:
        with _lock:
            if runtime not in _faults:
                _faults[runtime] = next(_Check(backend, runtime).faults(), None)
    if fault := _faults[runtime]:
        raise BackendUnavailableError(
            f"{runtime.place.device} is refused, since it would not give the spec's bits: {fault}"
        )


def _bits(values: HostArray) -> HostArray:
    nan = np.uint32(spec.load().arithmetic.nan("float32"))
    return np.where(np.isnan(values), nan, values.view(np.uint32))


def float_cases() -> tuple[HostArray, dict[str, HostArray]]:
    """The operands of glsl/self_check.comp, and what IEEE 754 makes of them."""
    random = np.random.default_rng(0)
    normal = random.standard_normal((5, _COUNT), np.float32)
    a, b, c, d, e = operands = normal * np.exp2(random.integers(-9, 9, normal.shape), dtype="f4")
    pairs = _SPECIAL.size**2
    a[:pairs], b[:pairs] = np.repeat(_SPECIAL, _SPECIAL.size), np.tile(_SPECIAL, _SPECIAL.size)
    d[:pairs] = np.arange(pairs) - 40.5
    with np.errstate(all="ignore"):
        # In the order of glsl/self_check.comp.
        expected = {
            "a product": a * b,
            "a sum": a + b,
            "a product and a sum, unfused,": c + d * e,
            "two sums in order": (a + b) - c,
            "an integer's conversion": c.view(np.int32).astype(np.float32),
            "rounding to an integer": np.rint(d) + np.float32(0),
            "a corrected division": d / e,
            "a corrected square root": np.sqrt(np.abs(d)),
            "rounding to f16": a.astype(np.float16).astype(np.float32),
            "a NaN's way through a term": np.where(np.isinf(a), np.nan, a) * c + d,
        }
    return operands, expected


class _Check:
    def __init__(self, backend: Backend, runtime: Runtime) -> None:
        self._backend, self._runtime = backend, runtime
        self._random = np.random.default_rng(0)

    def faults(self) -> Iterator[str]:
        yield from self._float_faults()
        yield from self._product_faults()

    def _empty(self, extent: Extent) -> VulkanArray:
        memory = self._runtime.allocate(extent.nbytes)
        return VulkanArray(self._backend, self._runtime, memory, extent)

    def _upload(self, host: HostArray) -> VulkanArray:
        array = self._empty(Extent(host.shape, host.dtype.name))
        array.copy_from(host, None)
        return array

    def _float_faults(self) -> Iterator[str]:
        operands, expected = float_cases()
        given, out = self._upload(operands), self._empty(Extent((len(expected), _COUNT), "uint32"))
        bound = {"operands": windows.whole(given), "results": windows.whole(out)}
        groups = ceil_div(_COUNT, tuning.THREADS)
        self._runtime.launch(
            [Launch(Kernel.of("self_check", None), groups, bound, {"count": _COUNT})]
        )
        for (what, wanted), got in zip(expected.items(), out.to_numpy(), strict=True):
            for at in np.flatnonzero(got != _bits(wanted))[:1]:
                yield f"{what} gave {got[at]:#010x} where IEEE 754 gives {_bits(wanted)[at]:#010x}"

    def _product_faults(self) -> Iterator[str]:
        """The paths that use a device feature must equal the one that uses none."""
        device, place = self._runtime.capabilities, self._runtime.place
        *featured, plain = tuning.matmul_paths(device)
        if not featured:
            return
        layout = Layout.of(Encoding.of(_FORMAT, {}), (_ROWS, _K))
        activation = Layout.of(layout.encoding.activation, (_TOKENS, _K))
        prepare, out = Task("prepare", layout, place), Extent((_TOKENS, _ROWS), "float32")
        operands = {name: self._empty(each) for name, each in buffers.private(prepare).items()}
        # Without the bit above an f16's exponent bias, every scale is finite.
        for name, (shape, _) in layout.planes.items():
            operands[name] = self._upload(self._random.integers(0, 256, shape, np.uint8) & 0xBF)
        for name, (shape, dtype) in activation.planes.items():
            operands[f"x.{name}"] = self._upload(
                self._random.uniform(-127, 127, shape).astype(dtype)
            )
        self._runtime.launch(repack.plan(prepare, operands, device))

        def product(path: str, tokens: int) -> bytes:
            x, result = Layout.of(activation.encoding, (tokens, _K)), self._empty(out)[:tokens]
            task = Task("matmul", layout, place, out.dtype, x)
            self._runtime.launch(matmul.plan(task, {**operands, "out": result}, device, path))
            return result.to_numpy().tobytes()

        wanted = product(plain, _TOKENS)
        for path in featured:
            # Beside matrices, dp4a serves only single tokens.
            got = product(path, 1 if path == "dp4a" and device.matrices else _TOKENS)
            if got != wanted[: len(got)]:
                yield f"its {path} matmul differs from the one in plain integer arithmetic"

        if tuning.fused_tile(1, layout, device, "dp4a") is None:
            return
        one = Layout.of(activation.encoding, (1, _K))
        floats = {"x": self._upload(self._random.standard_normal(one.shape, np.float32))}
        planes = {name: operands[f"x.{name}"][:1] for name in one.planes}
        task = Task("quantize", one, place, "float32")
        self._runtime.launch(quantize.plan(task, floats | planes, device))
        in_turn = product("dp4a", 1)
        operands |= floats
        if product("dp4a", 1) != in_turn:
            yield "its matmul gives other bits when it quantizes x itself"
