"""Attention, and its paged cache.

Lengths and page numbers that are on the host are checked here. Those on a device are never read by
the host, so that a graph can hold the call, and the spec says what bad ones give.
"""

import numbers
from typing import Any

import numpy as np

from samebits import arrays, spec
from samebits.arrays import Array, HostArray
from samebits.backend import Backend, composed
from samebits.errors import ArgumentError, ShapeError
from samebits.formats.layout import check_shape
from samebits.nn import integers
from samebits.ops.apply import apply
from samebits.ops.call import Call

_Backend = str | Backend | None


def attention(
    q: Any,
    k: Any,
    v: Any,
    scale: float | None = None,
    window: int | None = None,
    q_lengths: Any = None,
    k_lengths: Any = None,
    start: Any = 0,
    *,
    backend: _Backend = None,
    out: Any = None,
) -> Array:
    """Causal attention, for q of [queries, heads, head size], with k and v of no more heads.

    The queries are a sequence's last tokens. With lengths, several sequences lie end to end, and
    one of the two lengths stands for both. `start` is the position of each one's first key, as a
    number or an array. `window` counts the query's own key.
    """
    q, k = arrays.adopt(q, "q"), arrays.adopt(k, "k")
    is_number = isinstance(start, numbers.Number)
    given = _integers(q_lengths=q_lengths, k_lengths=k_lengths, starts=None if is_number else start)
    if len(q.shape) == len(k.shape) == 3:
        queries, keys = (given[name] for name in ("q_lengths", "k_lengths"))
        if queries is None and keys is None:
            queries, keys = (np.array(each.shape[:1], np.int32) for each in (q, k))
            if given["starts"] is not None and tuple(given["starts"].shape) != (1,):
                raise ShapeError("start has several entries, and there are no lengths")
        both = keys if queries is None else queries, queries if keys is None else keys
        _check_lengths(*both, given["starts"], q.shape[0], k.shape[0])
    # Only the place within a tile matters, which bounds the plans that a growing start makes.
    tile = spec.load().constants("attention").tile_keys
    start = 0 if not is_number else start % tile if start > 0 else start
    return apply(
        "attention", backend, out, q=q, k=k, v=v, scale=scale, window=window, start=start, **given
    )


def new_cache(
    pages: int,
    page_size: int,
    heads: int,
    head_size: int,
    *,
    backend: _Backend = None,
    device: Any = None,
) -> Array:
    """An uninitialized cache for one layer's keys and values: on the host, unless told otherwise.

    It is a uint8 array of [pages, heads, page_size, 3 * head_size + 8], so pages can be copied like
    any rows. `page_size` is a multiple of 16.
    """
    extent = composed.cache_extent(*check_shape((pages, page_size, heads, head_size)))
    call, none = Call(backend, {}, device), arrays.Extent((0, heads, head_size), "float32")
    if page_size <= 0 or page_size % 16:
        raise ArgumentError(f"page_size is {page_size}; expected a multiple of 16")
    slots = arrays.Extent((0,), "int32")
    call.request("write_cache", {"cache": extent, "k": none, "v": none, "slots": slots})
    return call.alloc(extent)


def write_cache(cache: Any, k: Any, v: Any, slots: Any, *, backend: _Backend = None) -> None:
    """Puts k and v, of [tokens, heads, head size], into the slots `page * page_size + offset`.

    A negative slot is skipped, as for padding. The others must differ from each other.
    """
    slots, shape = integers.as_array(slots, "slots"), arrays.adopt(cache, "cache").shape
    if (known := integers.on_host(slots, "slots")) is not None and len(shape) == 4:
        used, counts = np.unique(known[known >= 0], return_counts=True)
        if (used >= shape[0] * shape[2]).any():
            raise ArgumentError(f"slots holds {used[-1]}; the cache has {shape[0] * shape[2]}")
        if (counts > 1).any():
            raise ArgumentError(f"slots holds {used[counts.argmax()]} more than once")
    apply("write_cache", backend, cache=cache, k=k, v=v, slots=slots)


def paged_attention(
    q: Any,
    cache: Any,
    page_table: Any,
    q_lengths: Any,
    k_lengths: Any,
    starts: Any = None,
    scale: float | None = None,
    window: int | None = None,
    consecutive: bool = False,
    *,
    backend: _Backend = None,
    out: Any = None,
) -> Array:
    """`attention` over a cache that already holds each sequence's keys, its queries' included.

    Row b of `page_table` lists sequence b's pages, from position 0 on. With `consecutive` it has
    only the first, and the others follow it. Rows of q past the last sequence give zeros, and a
    query that would read a page which the cache lacks gives NaN.
    """
    given = _integers(
        page_table=page_table, q_lengths=q_lengths, k_lengths=k_lengths, starts=starts
    )
    if len((q := arrays.adopt(q, "q")).shape) == 3:
        _check_lengths(given["q_lengths"], given["k_lengths"], given["starts"], q.shape[0], None)
    options = {"scale": scale, "window": window, "consecutive": consecutive}
    return apply("paged_attention", backend, out, q=q, cache=cache, **given, **options)


def _integers(**values: Any) -> dict[str, Any]:
    return {name: integers.as_array(value, name) for name, value in values.items()}


def _check_lengths(
    q_lengths: Any, k_lengths: Any, starts: Any, queries: int, keys: int | None
) -> None:
    """`keys` is None for a cache, whose queries may be followed by padding."""
    most = spec.load().constants("attention").max_keys
    given = {"q_lengths": q_lengths, "k_lengths": k_lengths, "start": starts}
    known: dict[str, HostArray] = {
        name: values
        for name, each in given.items()
        if (values := integers.on_host(each, name)) is not None
    }
    for name, values in known.items():
        if (values < 0).any():
            raise ArgumentError(f"{name} holds {values.min()}; expected none below 0")
        if (values > most).any() and (name != "start" or keys is None):
            raise ShapeError(f"{name} holds {values.max()}; a sequence has at most {most} keys")
    for name, operand, rows in (("q_lengths", "q", queries), ("k_lengths", "k", keys)):
        if name not in known or rows is None:
            continue
        total = known[name].sum()
        if total != rows and not (keys is None and total < rows):
            raise ShapeError(f"{name} adds up to {total}, and {operand} has {rows} tokens")
    both = [known[name] for name in ("q_lengths", "k_lengths") if name in known]
    if len(both) == 2 and both[0].shape == both[1].shape and (more := both[0] > both[1]).any():
        raise ShapeError(
            f"a sequence has {both[0][more][0]} queries and {both[1][more][0]} keys; its queries "
            "are its last tokens, so they cannot be more"
        )
