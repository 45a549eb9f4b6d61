"""Cases of normed_matmul and gated_matmul. Each must give what the separate operations do."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

import samebits as sb
from samebits import spec
from samebits.arrays import HostArray, Shape, dtypes
from samebits.backend import Encoding
from samebits.backend.request import FUSED_PRODUCTS
from samebits_conformance.case import Case, Problem, case
from samebits_conformance.cases import building as b
from samebits_conformance.cases.fold_activations import special_tokens, uneven
from samebits_conformance.source import Source

# What comes before the product does not depend on the weight's format.
FORMAT = "int4_group"
_ON_REFERENCE: dict[str, Any] = {"backend": "reference"}


def cases(format: spec.Format) -> Iterator[Case]:
    for op in FUSED_PRODUCTS if format.name == FORMAT else ():
        build = functools.partial(_problem, op)
        fused = functools.partial(case, op, b.default(format), builder=build)
        for i, shape in enumerate(((1, 19, 300), (35, 70, 640))):
            yield fused("shape", shape=shape, dtype=b.dtype_in_turn(i + 1))
        # Widths on either side of the longest token that one thread block holds in registers.
        for i, k in enumerate((7, 4096, 14336, 33000)):
            yield fused("widths", shape=(1 + i % 2, 3, k), dtype=b.dtype_in_turn(i))
        for dtype in dtypes.FLOATS:
            yield fused("special", shape=(0, 5, 136), dtype=dtype)
        for view in ("padded_rows", "offset", "transposed"):
            yield fused("strides", shape=(3, 5, 48), dtype="bfloat16", view=view)


def _problem(
    op: str, source: Source, encoding: Encoding, shape: Shape, dtype: str, view: str = "dense"
) -> Problem:
    """With no M, the tokens are the special ones."""
    m, n, k = shape
    x = uneven(source, (m, k), dtype) if m else special_tokens(source, k, dtype)
    other = uneven(source, x.shape, dtype)
    if not m:  # Either operand has them alone, and then both do.
        x, other = np.concatenate([x, other, x]), np.concatenate([other, x, x[::-1]])
    w, bias = b.random_tensor(source, encoding, (n, k)), source.floats((n,), dtype) if m else None
    known: dict[str, HostArray] = {}
    if op == "gated_matmul":
        arguments: dict[str, Any] = {"up": other}
        floats = sb.nn.silu_mul(x, other, **_ON_REFERENCE)
    else:
        weight, eps = source.floats((k,), dtype), 1e-5 if m else 0.0
        arguments = {"change": other, "weight": weight, "eps": eps}
        known["sum"] = sb.nn.add(x, other, **_ON_REFERENCE)
        floats = sb.nn.rms_norm(known["sum"], weight, eps, **_ON_REFERENCE)
    folded = sb.prepare(w, fold=True, check_outliers=False, **_ON_REFERENCE)
    known["out"] = sb.matmul(floats, folded, bias)
    how: dict[str, Any] = {"folded": True, "prepared": True, "view": view, "known": known}
    return Problem(op, x=x, w=w, bias=bias, arguments=arguments, **how)
