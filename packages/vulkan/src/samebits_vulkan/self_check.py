"""Tries, on first use, the arithmetic that the shaders rely on. Most drivers are never tested."""

from collections.abc import Callable, Iterator

import numpy as np

import samebits as sb
from samebits import spec
from samebits.arrays import HostArray
from samebits.backend import Backend, Extent, self_check
from samebits.formats.layout import ceil_div
from samebits_vulkan import attention_tuning, folded_tuning, tuning, windows
from samebits_vulkan.kernel import Kernel, Launch
from samebits_vulkan.runtime import DriverError, Runtime

_COUNT = 4096
_SPECIAL = np.array([0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan, 3e38, 2.0**-20], np.float32)
# A minimum makes the longest chain of float steps.
_FORMAT, _TOKENS = "q4_k", 35
_ROWS, _K = 70, 1280
# Two tiles of keys, and several blocks of rows whose last is not full.
_QUERIES, _KEYS, _HEADS, _HEAD_SIZE = 19, 128 + 32, 2, 80
_NEGATIVE_ZERO = 0x80000000


def check(backend: Backend, runtime: Runtime) -> str | None:
    """Drops each faster path that is wrong. The device is refused only if the plain one is."""

    def product_fault(path: str, tokens: int) -> str | None:
        forced, device = backend.forcing(path, "matmul"), runtime.place.device
        return next(self_check.product_faults(forced, device, _FORMAT, tokens), None)

    if fault := next(_float_faults(backend, runtime), None):
        return fault
    if fault := product_fault("plain", _TOKENS):
        return f"on the plain path, {fault}"
    *faster, _ = tuning.matmul_paths(runtime.capabilities)
    for path in (*faster, tuning.FUSED):
        # With one token, the last of the paths that are left quantizes x itself.
        by_dots = [
            each for each in tuning.matmul_paths(runtime.capabilities) if each in tuning.DOTS
        ]
        how = (by_dots[0], 1) if path == tuning.FUSED else (path, _TOKENS)
        if fault := _fault_or_error(product_fault, *how):
            runtime.drop(path, fault)
    return None


def check_folded(backend: Backend, runtime: Runtime) -> str | None:
    """The same for the folded matmul. Its plain path comes first, since all paths fold x alike."""
    random, device = np.random.default_rng(0), runtime.place.device
    x, floats = (random.standard_normal((rows, _K), np.float32) for rows in (_TOKENS, _ROWS))
    stored = sb.quantize(floats, _FORMAT, backend="reference")
    expected = sb.matmul(x, sb.prepare(stored, backend="reference", fold=True))
    w = sb.prepare(stored, backend=backend, device=device, fold=True)
    given = sb.to_device(x, backend=backend, device=device)

    def product_fault(path: str) -> str | None:
        y = sb.to_host(sb.matmul(given, w, backend=backend.forcing(path, "folded_matmul")))
        return _difference(y, expected)

    *faster, plain = folded_tuning.paths(runtime.capabilities)
    if fault := product_fault(plain):
        return f"on the plain path, {fault}"
    for path in faster:
        if fault := _fault_or_error(product_fault, path):
            runtime.drop(f"folded {path}", fault)
    return None


def check_attention(backend: Backend, runtime: Runtime) -> str | None:
    """The same for attention, with the write into its cache."""
    random, device = np.random.default_rng(0), runtime.place.device
    shapes = (_QUERIES, _HEADS), (_KEYS, 1), (_KEYS, 1)
    floats = [random.standard_normal((*shape, _HEAD_SIZE), np.float32) for shape in shapes]
    expected = sb.nn.attention(floats[0], floats[1], floats[2], backend="reference")
    q, k, v = (sb.to_device(each, backend=backend, device=device) for each in floats)

    def path_fault(path: str) -> str | None:
        y = sb.nn.attention(q, k, v, backend=backend.forcing(path, "paged_attention"))
        return _difference(sb.to_host(y), expected)

    for path in reversed(attention_tuning.paths(runtime.capabilities)):
        if path.startswith("plain"):
            if fault := path_fault(path):
                return f"on the {path} path, {fault}"
        elif fault := _fault_or_error(path_fault, path):
            runtime.drop(f"attention {path}", fault, "path")
    return None


def _fault_or_error(fault_of: Callable[..., str | None], *arguments: object) -> str | None:
    """A faster path that the driver cannot run is dropped like one that is wrong."""
    try:
        return fault_of(*arguments)
    except DriverError as error:
        return str(error)


def _difference(y: HostArray, expected: HostArray) -> str | None:
    count = int((_bits(y) != _bits(expected)).sum())
    return f"it differs from the reference in {count} of {y.size} values" if count else None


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


def _float_faults(backend: Backend, runtime: Runtime) -> Iterator[str]:
    operands, expected = float_cases()
    given = sb.to_device(operands, backend=backend, device=runtime.place.device)
    out = backend.alloc(Extent((len(expected), _COUNT), "uint32"), runtime.place)
    bound = {"operands": windows.whole(given), "results": windows.whole(out)}
    groups = ceil_div(_COUNT, tuning.THREADS)
    runtime.launch([Launch(Kernel.of("self_check", None), groups, bound, {"count": _COUNT})])
    for (what, values), got in zip(expected.items(), sb.to_host(out), strict=True):
        wanted = _bits(values)
        for at in np.flatnonzero(got != wanted)[:1]:
            fault = f"{what} gave {got[at]:#010x} where IEEE 754 gives {wanted[at]:#010x}"
            loses_sign = (got[at], wanted[at]) == (0, _NEGATIVE_ZERO)
            yield fault + "; it loses the sign of a zero, as MoltenVK does" * loses_sign
