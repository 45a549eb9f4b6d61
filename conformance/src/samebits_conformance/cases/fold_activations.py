"""Cases of fold_activations."""

import functools
from collections.abc import Iterator

import numpy as np

from samebits import spec
from samebits.arrays import HostArray, Shape, dtypes
from samebits_conformance import views
from samebits_conformance.case import Case, Problem, case_without_format
from samebits_conformance.cases import building as b
from samebits_conformance.source import Source, cast

_OP = "fold_activations"


def cases() -> Iterator[Case]:
    block, longest = spec.load().fold.block_elems, spec.load().fold.max_k
    case = functools.partial(case_without_format, f"{_OP}:x")

    widths = (1, 7, block - 1, block, block + 8, 576, 4096, 4104, 14336, 28672, 53248 + 3)
    for i, k in enumerate(widths):
        yield case("tail", _random, shape=(3, k), dtype=b.dtype_in_turn(i))
    for shape in ((200,), (2, 3, 200), (131, 264)):
        yield case("tail", _random, shape=shape, dtype="bfloat16")
    for shape in ((0, block), (3, 0)):
        yield case("empty", _random, shape=shape, dtype="float32")
    for view in views.STRIDED:
        yield case("strides", _random, shape=(3, 136), dtype="float16", view=view)
    for k in (1024, 14336):
        yield case("outliers", _outliers, k=k)
    for k in (block, 40 * block, 360 * block, longest):
        yield case("flat", _flat, k=k)
    for dtype in dtypes.FLOATS:
        yield case("extremes", _extremes, dtype=dtype)
    yield case("extremes", _ceiling, k=longest)
    yield case("known", _known)
    for library in ("torch", "cupy"):
        yield case("stream", _stream, library=library)


def uneven(source: Source, shape: Shape, dtype: str = "float32") -> HostArray:
    """Floats whose blocks differ in size, so that their multipliers do."""
    block = spec.load().fold.block_elems
    exponents = source.integers((*shape[:-1], shape[-1] // block + 1), 4).astype(np.int32)
    return cast(
        np.ldexp(source.floats(shape), exponents.repeat(block, -1)[..., : shape[-1]]), dtype
    )


def special_tokens(source: Source, k: int, dtype: str) -> HostArray:
    """Each special float as a token's amax, and then as one element among ordinary ones."""
    near_floor = cast(b.around(spec.load().fold.amax_floor), dtype)
    special = np.concatenate([b.special_floats(dtype), near_floor])
    scaled = np.where(source.integers((len(special), k), 3) == 0, cast(0, dtype), special[:, None])
    among = source.floats((len(special), k), dtype)
    among[np.arange(len(special)), source.integers((len(special),), k)] = special
    return np.concatenate([scaled, among])


def _random(source: Source, shape: Shape, dtype: str, view: str = "dense") -> Problem:
    return Problem(_OP, x=b.for_view(uneven(source, shape, dtype), view), view=view)


def _outliers(source: Source, k: int) -> Problem:
    """One element towers over its token, by up to 2^20, and one block is zeros."""
    x = source.floats((6, k))
    x[np.arange(6), source.integers((6,), k)] = 16.0 ** np.arange(6)
    x[:, 256:384] = 0
    return Problem(_OP, x=x)


def _flat(source: Source, k: int) -> Problem:
    """Blocks of even magnitudes, whose large h leaves the multipliers the least room."""
    x = cast(source.integers((2, k), 2) * 2 - 1, "float32")
    x[1] *= cast(source.integers((k,), 64) + 64, "float32")
    return Problem(_OP, x=x)


def _extremes(source: Source, dtype: str) -> Problem:
    return Problem(_OP, x=special_tokens(source, 136, dtype))


def _ceiling(source: Source, k: int) -> Problem:
    """Only so flat and long a token has a step near its amax."""
    return Problem(_OP, x=cast(np.ldexp(np.ones((3, k)), [[123], [125], [127]]), "bfloat16"))


def _known(source: Source) -> Problem:
    """h is 8 and 8, and t is 8193 and 2049. So T = 81936, B = 132072, and m is 13207 and 3303."""
    x, codes = np.zeros(130, np.float32), np.zeros(256, np.int8)
    x[[0, 1, 129]], codes[[0, 1, 129]] = (4, -1, 1), (127, -32, 127)
    known: dict[str, HostArray] = {"codes": codes, "multipliers": np.array([13207, 3303], np.int32)}
    return Problem(_OP, x=x, known=known)


def _stream(source: Source, library: str) -> Problem:
    return Problem(_OP, x=uneven(source, (5, 512), "float16"), graph=library)
