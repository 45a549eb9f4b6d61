"""The operations on each token alone."""

from typing import Any

import numpy as np

from samebits import arrays
from samebits.arrays import Array
from samebits.backend import Backend
from samebits.errors import ArgumentError
from samebits.nn import integers
from samebits.ops.apply import apply

_Backend = str | Backend | None


def rms_norm(
    x: Any, weight: Any, eps: float, *, backend: _Backend = None, out: Any = None
) -> Array:
    """`x / sqrt(mean(x**2) + eps) * weight` over the last dimension, in x's dtype."""
    return apply("rms_norm", backend, out, x=x, weight=weight, eps=eps)


def add(a: Any, b: Any, *, backend: _Backend = None, out: Any = None) -> Array:
    """`a + b`, for two arrays of one shape and dtype."""
    return apply("add", backend, out, a=a, b=b)


def silu_mul(gate: Any, up: Any, *, backend: _Backend = None, out: Any = None) -> Array:
    """`silu(gate) * up`. The two may be the halves of one matmul's result."""
    return apply("silu_mul", backend, out, gate=gate, up=up)


def log_softmax(x: Any, *, backend: _Backend = None, out: Any = None) -> Array:
    """Log-probabilities over the last dimension, in f32."""
    return apply("log_softmax", backend, out, x=x)


def linear(x: Any, weight: Any, *, backend: _Backend = None, out: Any = None) -> Array:
    """`x @ weight.T` in x's dtype. It uses no tensor cores, so it is for thin weights."""
    return apply("linear", backend, out, x=x, weight=weight)


def rotary(
    x: Any,
    positions: Any,
    table: Any,
    interleaved: bool = False,
    *,
    backend: _Backend = None,
    out: Any = None,
) -> Array:
    """Rotary positions, for x of [..., heads, head size] and a table of `rotary_table`.

    A pair is the same element of a head's two halves or, if `interleaved`, two neighbours. A
    position outside the table is refused if it is on the host, and otherwise gives NaN.
    """
    positions, table = integers.as_array(positions, "positions"), arrays.adopt(table, "table")
    known = integers.on_host(positions, "positions")
    if (
        known is not None
        and table.shape
        and (outside := (known < 0) | (known >= table.shape[0])).any()
    ):
        raise ArgumentError(f"positions holds {known[outside][0]}; the table has {table.shape[0]}")
    return apply(
        "rotary", backend, out, x=x, positions=positions, table=table, interleaved=interleaved
    )


def sample(
    logits: Any,
    seeds: Any,
    positions: Any,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    *,
    backend: _Backend = None,
    out: Any = None,
) -> Array:
    """A token for each row of logits, as int32, or -1 for a row that has no distribution.

    A draw depends on its row's logits, int64 seed and int32 position alone. One number serves all
    rows. At temperature 0 it takes the largest logit.
    """
    rows = tuple(arrays.adopt(logits, "logits").shape[:-1])
    keys = {"seeds": integers.as_array(seeds, "seeds", "int64")}
    keys["positions"] = integers.as_array(positions, "positions")
    for name, each in keys.items():
        if isinstance(each, np.ndarray) and not each.shape:
            keys[name] = np.full(rows, each)
    filters = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
    return apply("sample", backend, out, logits=logits, **keys, **filters)
