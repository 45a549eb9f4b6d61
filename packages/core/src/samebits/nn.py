"""The operations of a model beside its matmuls. Each takes `backend=` and `out=`."""

from typing import Any

from samebits.arrays import Array
from samebits.backend import Backend
from samebits.ops.apply import apply

__all__ = ["rms_norm"]


def rms_norm(
    x: Any, weight: Any, eps: float, *, backend: str | Backend | None = None, out: Any = None
) -> Array:
    """`x / sqrt(mean(x**2) + eps) * weight` over the last dimension, in x's dtype."""
    return apply("rms_norm", backend, out, x=x, weight=weight, eps=eps)
