"""Cases of the products of a folded weight. A shape is M x N x K."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

import samebits as sb
from samebits import spec
from samebits.arrays import HostArray, Shape
from samebits.backend import Backend, Encoding
from samebits.formats.layout import ceil_div
from samebits_conformance import views
from samebits_conformance.case import Case, Problem, Refusal, case
from samebits_conformance.cases import building as b
from samebits_conformance.cases.fold_activations import special_tokens, uneven
from samebits_conformance.cases.matmul import AWKWARD_WIDTHS
from samebits_conformance.source import Source, cast

# What does not depend on the format is tried on these: one for each kind of level.
_THOROUGH = ("int4_group", "nf4")
_OP, _GROUPED = "folded_matmul", "grouped_matmul"


def cases(format: spec.Format) -> Iterator[Case]:
    usual = b.default(format)
    if not format.folds:
        yield _refusal(usual, "format", sb.UnsupportedError, "cannot be folded", _format)
        return

    def shape(m: int, n: int, k: int) -> Shape:
        return m, n, b.width(usual, k)

    nested = [Encoding.of(format.name, {"nested": True})] if format.nesting else []
    for encoding in (*b.decodings(format), *nested):
        size = b.block_of(encoding)
        if size > 256 and encoding is not b.decodings(format)[-1]:
            continue
        # Whole blocks and ragged ones, in f32, which hides no rounding.
        family = "shape" if encoding in (usual, *nested) else "widths"
        for k in b.widths(encoding, (max(2 * size, 384), min(size, 256) + 173)):
            yield case(_OP, encoding, family, _random, shape=(3, 19, k), dtype="float32")
            yield case(_OP, encoding, "round_trip", _round_trip, shape=(2, 19, k))
        k = max(size, 512 if "row_scale" in format.fields else 256)
        yield case(_OP, encoding, "round_trip", _round_trip, shape=(32, k), sized=True)
    for order in ("ascending", "shuffled") if "group" in format.fields else ():
        yield case(_OP, usual, "groups", _groups, shape=(3, 5, 263), order=order)
    yield case(_OP, usual, "edges", _random, shape=shape(35, 70, 640), dtype="bfloat16", bias=True)
    yield case(_OP, usual, "extremes", _special_rows)
    for encoding in nested:
        for offset in ("0", "-1", "3e38", "inf"):
            yield case(_OP, encoding, "extremes", _special_nested_scales, offset=offset)
        if format.name in _THOROUGH:
            yield from _with_narrow_tiles(encoding)
    yield case(_OP, usual, "absent_levels", _absent_levels)
    for m in (3, 40) if "minimum" in format.fields else ():
        yield case(_OP, usual, "cancelling", _cancelling, shape=(m, 24, 512))
    yield case("folded_sums", usual, "sums", _sums, shape=shape(3, 19, 300))
    yield case(_GROUPED, usual, "routed", _grouped, routes=(5, 2), w=(3, 19, b.width(usual, 174)))
    yield _refusal(usual, "outlier", sb.OutlierError, "row 3", _outlier)
    for sizes in (shape(0, 3, 64), shape(2, 0, 64), (2, 3, 0)):
        yield case(_OP, usual, "round_trip", _round_trip, shape=sizes[1:])
    if format.decoder.divisor or (format.fold and format.fold.least_level):
        yield case(_OP, usual, "exact", _exact)
    if format.name in _THOROUGH:
        yield from _whatever_the_format(usual)


def _with_narrow_tiles(nested: Encoding) -> Iterator[Case]:
    """Random nested scales are often negative, and so leave the other cases' tiles wide."""
    for sizes in ((1, 40, 384), (35, 70, 640), (259, 264, 384)):
        yield case(_OP, nested, "shape", _random, shape=sizes, dtype="float32", narrow=True)
    for size in (32, 256):
        other = Encoding.of(nested.format.name, {"nested": True, "block_size": size})
        yield case(_OP, other, "shape", _random, shape=(3, 19, 512), dtype="float32", narrow=True)
    for routes in ((9, 3), (150, 2)):
        yield case(_GROUPED, nested, "shape", _grouped, routes=routes, w=(6, 40, 384), narrow=True)


def _whatever_the_format(usual: Encoding) -> Iterator[Case]:
    # Past the edges of tiles of 8 to 256 tokens and features.
    for i, sizes in enumerate(((1, 1, 1), (17, 65, 96), (65, 130, 1152), (259, 264, 384))):
        yield case(_OP, usual, "shape", _random, shape=sizes, dtype=b.dtype_in_turn(i), bias=i != 2)
    yield case(_OP, usual, "shape", _one_axis, w=(19, 300))
    for k in AWKWARD_WIDTHS:
        yield case(_OP, usual, "widths", _random, shape=(1, 3, k), dtype="float32")
    for m in (2, 17, 257):
        yield case(_OP, usual, "batch", _batch, shape=(m, 9, 320))
    yield case(_OP, usual, "large_sums", _large_sums, shape=(64, 64, 8192))
    yield case(_OP, usual, "large_sums", _largest_sums, k=1024)
    yield case(_OP, usual, "longest", _largest_sums, k=spec.load().fold.max_k)
    yield case(_OP, usual, "extremes", _special_tokens, dtype="bfloat16")
    for m in (3, 40):
        yield case(_OP, usual, "tail", _folded_x, shape=(m, 19, 300))
    yield case(_OP, usual, "folded_x", _folded_x, shape=(2, 5, 64))
    for view in views.STRIDED:
        yield case(
            _OP, usual, "strides", _random, shape=(3, 5, 46), dtype="float16", bias=True, view=view
        )
    yield case(_OP, usual, "stacks", _stack, x=(2, 3), w=(2, 5), k=64, bias=(2, 5))
    yield case(_OP, usual, "stacks", _stack, x=(3,), w=(2, 5), k=47, bias=(5,))
    for sizes in ((0, 3, 64), (2, 0, 64), (2, 3, 0)):
        yield case(_OP, usual, "empty", _random, shape=sizes, dtype="float32", bias=True)
    yield case("folded_sums", usual, "shape", _sums, shape=(35, 70, 640))
    yield _refusal(usual, "long_row", sb.ShapeError, "at most 131072", _long_row)

    for routes, each in (((1, 4), False), ((9, 3), True), ((150, 2), False)):
        yield case(_GROUPED, usual, "shape", _grouped, routes=routes, w=(6, 40, 384), each=each)
    yield case(_GROUPED, usual, "many", _grouped, routes=(40, 8), w=(300, 16, 128), bias=False)
    yield case(_GROUPED, usual, "folded_x", _grouped, routes=(9, 3), w=(4, 19, 192), fold_x=True)
    for routes in ((3, 4), (70, 2)):
        yield case(_GROUPED, usual, "extremes", _grouped, routes=routes, w=(3, 19, 128), stray=True)
    for routes, w in (((0, 2), (2, 3, 64)), ((2, 2), (0, 3, 64)), ((2, 2), (2, 3, 0))):
        yield case(_GROUPED, usual, "empty", _grouped, routes=routes, w=w)

    for library in ("torch", "cupy"):
        for m in (1, 300):
            yield case(_OP, usual, "stream", _stream, m=m, library=library)
            yield case(
                _GROUPED, usual, "stream", _grouped, routes=(m, 2), w=(4, 48, 512), graph=library
            )
    yield case(_OP, usual, "huge", _huge_batch, features=4104)


def _problem(op: str, x: Any, w: sb.QuantizedTensor, **how: Any) -> Problem:
    return Problem(op, x=x, w=w, folded=True, prepared=True, **how)


def _finite(
    source: Source, encoding: Encoding, shape: Shape, narrow: bool = False, **overrides: Any
) -> sb.QuantizedTensor:
    """A random weight without the NaN levels that would leave no row to check.

    With `narrow`, its nested scales are positive and each block has the largest level, as they
    come from a quantizer.
    """
    table = np.array(encoding.format.decoder.table, np.float32)
    if narrow:
        codes = source.integers(shape, len(table))
        codes[..., :: b.block_of(encoding)] = table.argmax()
        overrides |= {"code": codes, "scale": 128 + source.integers(shape[-2:], 128)}
        overrides |= {"nested_scale": 1, "nested_offset": 0}
    if np.isnan(table).any():
        (codes,) = np.nonzero(~np.isnan(table))
        overrides.setdefault("code", codes[source.integers(shape, len(codes))])
    return b.random_tensor(source, encoding, shape, **overrides)


def _on_reference(x: Any, w: sb.QuantizedTensor, bias: HostArray | None = None) -> HostArray:
    return sb.matmul(x, sb.prepare(w, backend="reference", fold=True, check_outliers=False), bias)


def _random(
    source: Source,
    encoding: Encoding,
    shape: Shape,
    dtype: str,
    bias: bool = False,
    view: str = "dense",
    narrow: bool = False,
) -> Problem:
    m, n, k = shape
    x = b.for_view(uneven(source, (m, k), dtype), view)
    w = _finite(source, encoding, (n, k), narrow)
    return _problem(_OP, x, w, bias=source.floats((n,), dtype) if bias else None, view=view)


def _one_axis(source: Source, encoding: Encoding, w: Shape) -> Problem:
    """x is [K], and the result is [N]."""
    x, weight, bias = uneven(source, w[1:]), _finite(source, encoding, w), source.floats(w[:1])
    return _problem(
        _OP, x, weight, bias=bias, known={"out": _on_reference(x[None], weight, bias)[0]}
    )


def _round_trip(source: Source, encoding: Encoding, shape: Shape, sized: bool = False) -> Problem:
    w = b.with_nan_scales(source, encoding, shape)
    return Problem("prepare", w=w, folded=True, size_limited=sized)


def _groups(source: Source, encoding: Encoding, shape: Shape, order: str) -> Problem:
    m, n, k = shape
    return _problem(_OP, uneven(source, (m, k)), b.grouped(source, encoding, (n, k), order))


def _special_rows(source: Source, encoding: Encoding) -> Problem:
    """Each special scale has a row, and then shares one with an ordinary scale."""
    k, floor = 2 * max(b.block_of(encoding), 64), spec.load().fold.amax_floor
    special = b.special_scales(encoding)
    if special["scale"].dtype != np.uint8:
        near_floor = cast([floor * 2.0**i for i in range(-10, 2)], special["scale"].dtype.name)
        special["scale"] = np.concatenate([special["scale"], near_floor])
    n, blocks = len(special["scale"]), k // b.block_of(encoding) if encoding.block_elems else 1
    fields: dict[str, Any] = {}
    for name, values in special.items():
        alone = np.repeat(np.resize(values[:: 1 if name == "scale" else -1], n)[:, None], blocks, 1)
        shared = alone.copy()
        shared[:, 1:] = 127 if values.dtype == np.uint8 else 1
        fields[name] = np.concatenate([alone, shared])
    if encoding.format.blocks.size == "tensor":
        fields["scale"] = cast(2 * floor, "float32")
    if encoding.format.blocks.rows > 1:
        # One scale serves many rows, so each special one gets a matrix of a stack instead.
        w = _finite(
            source, encoding, (9, 2, k), scale=fields["scale"][source.permutation(2 * n)[:9]]
        )
        w.planes["codes"][0, 1, 5] = encoding.largest_code
        return _problem(_OP, uneven(source, (2, k)), w)
    bias = np.resize(b.special_floats("float32"), 2 * n)[source.permutation(2 * n)]
    bias[source.integers(bias.shape, 4) > 0] = 0
    return _problem(
        _OP, uneven(source, (2, k)), _finite(source, encoding, (2 * n, k), **fields), bias=bias
    )


def _special_nested_scales(source: Source, encoding: Encoding, offset: str) -> Problem:
    """Each special scale has an outer block, and some rows lie in two of them."""
    nested = encoding.nested
    assert nested is not None
    floors = (*b.around(nested.scale_floor), *b.around(spec.load().fold.amax_floor))
    special = cast([*floors, 1, 0, -1, 1e-38, -3e38, np.inf, 1, np.nan], "float32")
    k = 6 * b.block_of(encoding)
    n = len(special) * b.block_of(nested) * b.block_of(encoding) // k
    fields = {"nested_scale": special, "nested_offset": cast(float(offset), "float32")}
    codes = source.permutation(nested.largest_code + 1)
    w = b.random_tensor(source, encoding, (n, k), scale=codes, **fields)
    return _problem(_OP, uneven(source, (2, k)), w)


def _cancelling(source: Source, encoding: Encoding, shape: Shape) -> Problem:
    """Each qw * dw nearly equals its mw. In most rows, minimum_share then decides A."""
    m, n, k = shape
    blocks = (n, k // b.block_of(encoding))
    codes, scale = (
        source.integers(blocks, encoding.largest_code) + 1,
        source.scales(blocks, "float16"),
    )
    # A row's weights reach from twice that share of their minimums down to a sixteenth of it.
    reach = spec.load().fold.minimum_share * 2.0 ** (1 - np.arange(n)[:, None] % 6)
    minimum = codes * scale.astype(np.float64) * (1 + reach * (source.integers(blocks, 17) / 8 - 1))
    multiples = source.integers((61,), 16)
    fields = {
        "code": codes.repeat(b.block_of(encoding), axis=1),
        "scale": scale,
        "minimum": -minimum if encoding.adds_minimum else minimum,
        "sub_scale": multiples,
        "sub_minimum": multiples,
    }
    return _problem(_OP, uneven(source, (m, k)), b.tensor_of(encoding, (n, k), fields))


def _absent_levels(source: Source, encoding: Encoding) -> Problem:
    """Rows of few levels, under scales so unequal that the others would overflow, and r too."""
    n, k = 32, b.width(encoding, 380)
    decoder, bits = encoding.format.decoder, encoding.fields["code"].bits
    zero = 5 if "zero_point" in encoding.fields else encoding.zero_code
    by_size = np.argsort(np.abs(decoder.table or np.arange(1 << bits) - zero), kind="stable")
    # Each row has the smallest few levels, and its first 128 columns have no level but 0.
    codes = by_size[
        source.integers((n, k), 1 << 16) % (np.arange(n)[:, None] % 8 + 1) % (1 << bits)
    ]
    codes[:, :128] = zero
    if encoding.format.blocks.span == "flat":
        k, codes = 384, np.pad(codes, ((0, 0), (0, 4)), "edge")
    scale = source.scales((n, ceil_div(k, b.block_of(encoding))), "float32")
    scale[:, : 128 // b.block_of(encoding)] *= 2.0**14
    codes = np.pad(codes, ((0, 0), (0, k % 2)))
    w = _finite(source, encoding, (n, k), code=codes, scale=scale, zero_point=zero)
    return _problem(_OP, uneven(source, (3, k)), w)


def _exact(source: Source, encoding: Encoding) -> Problem:
    """These rows fold without loss, so S is a multiple of the plain integer product."""
    n, k, levels = 19, 256, np.array(encoding.integer_table or np.arange(-127, 128))
    chosen = source.integers((n, k), len(levels))
    if encoding.integer_table:
        exponents = source.integers((n, k // b.block_of(encoding)), 4)
        exponents[:, 0] = 3
        w = b.tensor_of(encoding, (n, k), {"code": chosen, "scale": 2.0**exponents})
        w8 = levels[chosen] << exponents.repeat(b.block_of(encoding), axis=1)
    else:
        w8 = levels[chosen] >> np.arange(n)[:, None] % 4
        w = b.random_tensor(source, encoding, (n, k), code=w8)
    x = sb.fold_activations(uneven(source, (3, k)), backend="reference")
    sums = x.planes["codes"] * x.planes["multipliers"].repeat(k // 2, axis=1) @ w8.T
    return _problem("folded_sums", x, w, known={"out": sums.astype(np.int32)})


def _sums(source: Source, encoding: Encoding, shape: Shape) -> Problem:
    m, n, k = shape
    scale = source.scales((61,), "float32")
    if encoding.format.blocks.size != "tensor" and encoding.format.blocks.rows == 1:
        scale[2] = np.inf
    w = _finite(source, encoding, (n, k), scale=scale)
    return _problem("folded_sums", uneven(source, (m, k)), w)


def _batch(source: Source, encoding: Encoding, shape: Shape) -> Problem:
    m, n, k = shape
    row, w = uneven(source, (k,)), _finite(source, encoding, (n, k))
    x, known = b.among_nan(row, _on_reference(row, w), m)
    return _problem(_OP, x, w, known={"out": known})


def _largest_codes(
    source: Source, encoding: Encoding, shape: Shape, choices: int
) -> sb.QuantizedTensor:
    codes = encoding.largest_code - source.integers(shape, choices)
    return b.tensor_of(encoding, shape, {"code": codes, "scale": 1})


def _large_sums(source: Source, encoding: Encoding, shape: Shape) -> Problem:
    """Each block adds over a million. A kernel that keeps one accumulator, and multiplies it by the
    ratio of two multipliers, takes it anywhere in 32 bits, and right up to their edge."""
    m, n, k = shape
    sizes = (source.integers((m, k // 128), 48) + 16).repeat(128, axis=1)
    x = cast((source.integers((m, k), 16) + 112) * sizes, "float32")
    return _problem(_OP, x, _largest_codes(source, encoding, (n, k), 2))


def _largest_sums(source: Source, encoding: Encoding, k: int) -> Problem:
    """Every code is at its limit, so S comes as near to 2^31 as the multipliers let it."""
    x = cast(np.repeat([[3], [-3]], k, axis=1), "float32")
    return _problem(_OP, x, _largest_codes(source, encoding, (3, k), 1))


def _special_tokens(source: Source, encoding: Encoding, dtype: str) -> Problem:
    x = special_tokens(source, 192, dtype)[::5]
    scale = cast([1, 1, 1, 1e-7, 1e-7, 1e-7, 6e4, 6e4, 6e4], "float32")
    return _problem(_OP, x, _finite(source, encoding, (9, 192), scale=scale))


def _folded_x(source: Source, encoding: Encoding, shape: Shape) -> Problem:
    m, n, k = shape
    x, w = uneven(source, (m, k), "bfloat16"), _finite(source, encoding, (n, k))
    known = {"out": _on_reference(x, w)}
    return _problem(_OP, sb.fold_activations(x, backend="reference"), w, known=known)


def _stack(source: Source, encoding: Encoding, x: Shape, w: Shape, k: int, bias: Shape) -> Problem:
    """`x` and `w` are the shapes before K."""
    floats, weight = uneven(source, (*x, k), "bfloat16"), _finite(source, encoding, (*w, k))
    return _problem(_OP, floats, weight, bias=source.floats(bias, "bfloat16"))


def _grouped(
    source: Source,
    encoding: Encoding,
    routes: Shape,
    w: Shape,
    each: bool = False,
    bias: bool = True,
    fold_x: bool = False,
    stray: bool = False,
    graph: str | None = None,
    narrow: bool = False,
) -> Problem:
    """Expert 1 gets no token, and the last gets many. Each result is that expert's own matmul's."""
    (count, n, k), rows = w, routes if each else routes[:1]
    experts = np.minimum(source.integers(routes, count * 3 // 2 + 1), count - 1).astype(np.int32)
    experts[experts == 1] = 0
    if stray:
        experts.ravel()[source.permutation(experts.size)[:4]] = -1, count, -(2**31), 2**31 - 1
    x, stack = uneven(source, (*rows, k), "bfloat16"), _finite(source, encoding, w, narrow)
    biases = source.floats((count, n), "bfloat16") if bias else None
    known = b.as_result(np.full((*routes, n), np.nan), "bfloat16")
    by_expert = _on_reference(x.reshape(int(np.prod(rows)), k), stack, biases)
    for m, t in zip(*np.nonzero((experts >= 0) & (experts < count)), strict=True):
        known[m, t] = by_expert[experts[m, t], m * routes[1] + t if each else m]
    given = sb.fold_activations(x, backend="reference") if fold_x else x
    how = {"bias": biases, "arguments": {"experts": experts}, "graph": graph}
    return _problem(_GROUPED, given, stack, known={"out": known}, **how)


def _stream(source: Source, encoding: Encoding, m: int, library: str) -> Problem:
    return _problem(
        _OP, uneven(source, (m, 512)), _finite(source, encoding, (48, 512)), graph=library
    )


def _huge_batch(source: Source, encoding: Encoding, features: int) -> Problem:
    """The output is past 2^31 elements."""
    x, w = uneven(source, (7, 64), "bfloat16"), _finite(source, encoding, (features, 64))
    return _problem(_OP, x, w, repeat=("x", 2**31 // (7 * features) + 2))


def _refusal(
    encoding: Encoding, what: str, error: type[sb.Error], mentions: str, build: Any
) -> Case:
    def attempt(source: Source, backend: Backend) -> object:
        return sb.prepare(build(source, encoding), backend=backend, fold=True)

    name = f"{_OP}:{encoding.format.name}:refused:{what}"
    return Case(name, lambda source: Refusal(error, mentions, functools.partial(attempt, source)))


def _format(source: Source, encoding: Encoding) -> sb.QuantizedTensor:
    return b.random_tensor(source, encoding, (2, 64))


def _long_row(source: Source, encoding: Encoding) -> sb.QuantizedTensor:
    return b.tensor_of(encoding, (1, spec.load().fold.max_k + 1), {})


def _outlier(source: Source, encoding: Encoding) -> sb.QuantizedTensor:
    if encoding.format.encoder is None:
        w = b.ones(encoding, (8, 1024))
        w.planes["codes"][3, 700] = 126
        return w
    x = np.ones((8, 1024), np.float32)
    x[3, 700] = 200
    return sb.quantize(x, encoding.format.name, backend="reference")
