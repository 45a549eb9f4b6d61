"""Cases of attention and its cache. `heads` is H x G x D, and a sequence is (queries, keys)."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

import samebits as sb
from samebits import spec
from samebits.arrays import HostArray, Shape, dtypes
from samebits.backend import composed
from samebits.formats.layout import ceil_div
from samebits_conformance import execute, views
from samebits_conformance.case import Case, Problem, Refusal, case_without_format
from samebits_conformance.cases import building as b
from samebits_conformance.source import Source, cast

OPERATIONS = ("attention", "paged_attention", "write_cache")
_HEAD_SIZES = range(32, 257, 16)
_USUAL = (4, 2, 64)
_Sequences = tuple[tuple[int, int], ...]
_BATCHES: dict[str, _Sequences] = {
    "one": ((1, 1),),
    "step": ((1, 130),),
    "steps": ((1, 128), (1, 1), (0, 40), (1, 300), (1, 129)),
    "prompt": ((131, 131),),
    "chunk": ((70, 300),),
    "mixed": ((3, 3), (0, 0), (1, 257), (66, 129), (17, 17)),
}


def cases() -> Iterator[Case]:
    paged, floats, write = (
        functools.partial(case_without_format, f"nn:{op}")
        for op in ("paged_attention", "attention", "write_cache")
    )
    for i, batch in enumerate(_BATCHES):
        yield paged("shape", _paged, batch=batch, dtype=b.dtype_in_turn(i))
        yield floats("shape", _floats, batch=batch, dtype=b.dtype_in_turn(i + 1))
    for i, size in enumerate(_HEAD_SIZES):
        yield paged("heads", _paged, batch=("steps", "mixed")[i % 2], heads=(2, 1, size))
        yield write("tail", _write, tokens=5, heads=(2, size), dtype=b.dtype_in_turn(i))
    for heads in ((1, 1, 32), (9, 3, 64), (7, 1, 128), (40, 2, 32), (2, 2, 256), (2, 1, 80)):
        yield paged("tail", _paged, batch="mixed", heads=heads)
    for size in (16, 48, 128, 256):
        yield paged("pages", _paged, batch="mixed", page=size)
        yield paged("pages", _paged, batch="steps", page=size)
        yield write("pages", _write, tokens=150, page=size, in_order=size != 48)
    for window in (1, 100, 129):
        for batch in ("steps", "mixed"):
            yield paged("window", _paged, batch=batch, window=window, scale=0.3)
        yield floats("window", _floats, batch="chunk", window=window, start=window * 77)
    yield paged("shape", _paged, batch="mixed", window=140, starts=True)
    yield floats("shape", _floats, batch="mixed", starts=True, start=100)
    for given in ("q_lengths", "k_lengths"):
        yield floats("lengths", _one_length, given=given)
    yield floats("lengths", _many_sequences, count=300)
    yield paged("long", _long, queries=1, keys=spec.load().constants("attention").max_keys)
    yield paged("long", _long, queries=40, keys=4200)
    for batch in ("step", "chunk"):
        yield paged("batch", _alone, batch=batch)
    for batch in ("steps", "mixed"):
        yield paged("extremes", _special_values, values=batch)
        yield paged("extremes", _bad_pages, pages=batch)
    for queries in (1, 20):
        yield paged("extremes", _decay, decay=queries)
    yield paged("extremes", _bad_lengths, lengths="paged")
    yield floats("extremes", _bad_lengths, lengths="floats")
    for dtype in dtypes.FLOATS:
        yield write("extremes", _write_specials, dtype=dtype)
    for view in views.STRIDED[:-1]:
        yield floats("strides", _floats, batch="step", view=view)
        yield write("strides", _write, tokens=5, view=view)
    yield paged("strides", _paged, batch="step", view="offset")
    for what in ("queries", "keys", "sequences"):
        yield floats("empty", _empty, what=what)
    yield write("empty", _write, tokens=0)
    for library in ("torch", "cupy"):
        yield paged("stream", _paged, batch="steps", graph=library)
        yield floats("stream", _floats, batch="mixed", graph=library)
    for heads, mentions in (((2, 1, 40), "steps of 16"), ((3, 2, 32), "multiple")):
        yield floats("refused", functools.partial(_refusal, mentions=mentions), heads=heads)


def _ints(values: Any) -> HostArray:
    return np.array(values, np.int32)


def _qkv(source: Source, sequences: _Sequences, heads: Shape, dtype: str) -> dict[str, Any]:
    (h, g, d), (queries, keys) = heads, _ints(sequences).reshape(-1, 2).sum(axis=0).tolist()
    shapes = {"q": (queries, h, d), "k": (keys, g, d), "v": (keys, g, d)}
    return {name: source.floats(shape, dtype) for name, shape in shapes.items()}


def _floats(
    source: Source,
    batch: str | _Sequences,
    heads: Shape = _USUAL,
    dtype: str = "float32",
    starts: bool = False,
    view: str = "dense",
    graph: str | None = None,
    **attributes: Any,
) -> Problem:
    sequences = _BATCHES[batch] if isinstance(batch, str) else batch
    lengths = [None, None] if len(sequences) == 1 else _ints(sequences).reshape(-1, 2).T.copy()
    arguments: dict[str, Any] = {
        **_qkv(source, sequences, heads, dtype),
        **dict(zip(("q_lengths", "k_lengths"), lengths, strict=True)),
        "starts": _ints(source.integers((len(sequences),), 2**31)) if starts else None,
    }
    defaults = {"scale": None, "window": None, "start": 0}
    return Problem.of("attention", arguments | defaults | attributes, view=view, graph=graph)


def _in_pages(
    source: Source,
    sequences: _Sequences,
    floats: dict[str, HostArray],
    page: int = 32,
    starts: bool = False,
    window: int | None = None,
    scale: float | None = None,
) -> dict[str, Any]:
    """The pages are shuffled. Slots and page numbers that no query sees hold arbitrary bits."""
    first = source.integers((len(sequences),), 200) * starts
    q_lengths, k_lengths = _ints(sequences).T.copy()
    width, (_, heads, d) = ceil_div(int((first + k_lengths).max()), page) + 1, floats["k"].shape
    order = source.permutation(len(sequences) * width).reshape(-1, width)
    cache = source.bits(composed.cache_extent(order.size, page, heads, d).shape, "uint8")
    table, slots = source.bits(order.shape, "int32"), []
    for row, (start, (queries, keys)) in enumerate(zip(first, sequences, strict=True)):
        index, offset = np.divmod(start + np.arange(keys), page)
        seen = (np.arange(keys) > keys - queries - (window or keys)) & (queries > 0)
        table[row, index[seen]] = order[row, index[seen]]
        slots.append(np.where(seen, order[row, index] * page + offset, -1))
    sb.nn.write_cache(cache, floats["k"], floats["v"], np.concatenate(slots), backend="reference")
    return {
        "q": floats["q"],
        "cache": cache,
        "page_table": table,
        "q_lengths": q_lengths,
        "k_lengths": k_lengths,
        "starts": _ints(first) if starts else None,
        "scale": scale,
        "window": window,
        "consecutive": False,
    }


def _paged(
    source: Source,
    batch: str,
    heads: Shape = _USUAL,
    dtype: str = "float32",
    view: str = "dense",
    graph: str | None = None,
    **options: Any,
) -> Problem:
    """The result is known from attention on the floats, whose cache has other pages."""
    floats = _qkv(source, _BATCHES[batch], heads, dtype)
    arguments = _in_pages(source, _BATCHES[batch], floats, **options)
    same = {name: arguments[name] for name in ("q_lengths", "k_lengths", "scale", "window")}
    start = 0 if arguments["starts"] is None else arguments["starts"]
    known = {"out": sb.nn.attention(**floats, **same, start=start, backend="reference")}
    return Problem.of("paged_attention", arguments, known=known, view=view, graph=graph)


def _alone(source: Source, batch: str) -> Problem:
    """Each query gives what it gives in the whole prompt."""
    ((queries, keys),) = _BATCHES[batch]
    floats = _qkv(source, ((keys + 9, keys + 9),), _USUAL, "float32")
    known = {"out": sb.nn.attention(**floats, backend="reference")[keys - queries : keys]}
    part = {
        name: each[keys - queries if name == "q" else 0 : keys] for name, each in floats.items()
    }
    return Problem.of("paged_attention", _in_pages(source, _BATCHES[batch], part), known=known)


def _long(source: Source, queries: int, keys: int) -> Problem:
    period = _qkv(source, ((queries, 1021),), (1, 1, 32), "float32")
    floats = period | {name: np.resize(period[name], (keys, 1, 32)) for name in "kv"}
    return Problem.of("paged_attention", _in_pages(source, ((queries, keys),), floats, page=256))


def _one_length(source: Source, given: str) -> Problem:
    problem = _floats(source, ((5, 5), (40, 40)))
    other = "k_lengths" if given == "q_lengths" else "q_lengths"
    known = execute.expected(problem)
    return Problem.of("attention", {**problem.arguments, other: None}, known=known)


def _many_sequences(source: Source, count: int) -> Problem:
    keys = source.integers((count,), 20).tolist()
    return _floats(source, tuple((int(n % 5 == 1), n) for n in keys), heads=(1, 1, 32), starts=True)


def _special_heads(source: Source, shape: Shape, dtype: str, every: int) -> HostArray:
    """One head in `every` is all one special value, or has one among ordinary ones."""
    constants = spec.load().constants("paged_attention")
    edges = b.around(constants.amax_ceiling) + b.around(constants.limit * constants.factor_floor)
    special = np.concatenate([b.special_floats(dtype), cast(edges * 3, dtype)])
    x = source.floats(shape, dtype)
    heads = x.reshape(-1, shape[-1])
    chosen = source.permutation(len(heads))[: len(heads) // every]
    heads[chosen[::2]] = special[source.integers(chosen[::2].shape, len(special)), None]
    heads[chosen[1::2], 3] = special[source.integers(chosen[1::2].shape, len(special))]
    return x


def _special_values(source: Source, values: str) -> Problem:
    """The window is short, so that a key which is not finite leaves other queries to check."""
    floats = _qkv(source, _BATCHES[values], (16, 8, 32), "float32")
    floats = {
        n: _special_heads(source, x.shape, "float32", 4 if n == "q" else 8)
        for n, x in floats.items()
    }
    return Problem.of("paged_attention", _in_pages(source, _BATCHES[values], floats, window=4))


def _decay(source: Source, decay: int) -> Problem:
    """Scores rise or fall by 0 to 80 from tile to tile, over values from 2^-43 to 2^30."""
    rises, keys, d = (0, 20, 41, 45, 80, -20, -41, -80), 640, 32
    floats = _qkv(source, ((decay, keys),), (len(rises), len(rises), d), "float32")
    tile = np.arange(keys) // 128
    floats["q"][..., 0], floats["k"][..., 0] = 8, tile[:, None] * rises / 8
    exponents = source.choice([(30, 0, -43, -43, -43), (-43, -43, 0, 30, -43)])
    floats["v"] = np.ldexp(floats["v"], _ints(exponents)[tile, None, None])
    floats["v"][128:, ::2, ::2] = 0
    return Problem.of("paged_attention", _in_pages(source, ((decay, keys),), floats, scale=1.0))


def _bad_pages(source: Source, pages: str) -> Problem:
    """The longest sequence also runs past the table."""
    arguments = dict(_paged(source, pages).arguments)
    table, count = arguments["page_table"], len(arguments["cache"])
    table[-1, 0], table[-2, 3], table[1, 0] = count, -1, 2**31 - 1
    return Problem.of("paged_attention", arguments | {"page_table": table[:, :8].copy()})


def _bad_lengths(source: Source, lengths: str) -> Problem:
    """Negative and huge ones, more queries than keys, and rows of q in no sequence."""
    sequences = ((3, 9), (2, 2), (4, 4), (5, 7), (6, 6), (3, 3))
    problem = _floats(source, sequences, heads=(2, 1, 32))
    arguments = dict(problem.arguments)
    if lengths == "paged":
        arguments = _in_pages(source, sequences, {name: arguments[name] for name in "qkv"})
    arguments["q_lengths"] = _ints([3, -2, 4, 8, 2**31 - 1, 3])
    arguments["k_lengths"] = _ints([9, 2, -4, 7, 6, 2**31 - 1 if lengths == "paged" else 8])
    return Problem.of("paged_attention" if lengths == "paged" else "attention", arguments)


def _empty(source: Source, what: str) -> Problem:
    sequences = {"queries": ((0, 5),), "keys": ((3, 0),), "sequences": ()}[what]
    problem = _floats(source, sequences)
    q = source.floats((2, *_USUAL[::2])) if what == "sequences" else problem.arguments["q"]
    return dataclasses.replace(problem, arguments={**problem.arguments, "q": q})


def _write(
    source: Source,
    tokens: int,
    heads: Shape = (2, 64),
    page: int = 16,
    dtype: str = "bfloat16",
    in_order: bool = False,
    view: str = "dense",
) -> Problem:
    pages = tokens // page + 2
    slots = np.arange(tokens) + 5 if in_order else source.permutation(pages * page)[:tokens]
    slots[1:3] = (-1, pages * page)[: len(slots[1:3])]
    arguments = {"cache": source.bits(composed.cache_extent(pages, page, *heads).shape, "uint8")}
    arguments |= {name: source.floats((tokens, *heads), dtype) for name in "kv"}
    return Problem.of("write_cache", arguments | {"slots": _ints(slots)}, view=view)


def _write_specials(source: Source, dtype: str) -> Problem:
    arguments = dict(_write(source, 250, (2, 32), dtype=dtype).arguments)
    arguments |= {name: _special_heads(source, (250, 2, 32), dtype, 2) for name in "kv"}
    return Problem.of("write_cache", arguments)


def _refusal(source: Source, heads: Shape, mentions: str) -> Refusal:
    return execute.refusal(_floats(source, "one", heads), sb.ShapeError, mentions)
