"""The operations of a model beside its matmuls. Each takes `backend=`, and `out=` for a result."""

from samebits.nn.attending import attention, new_cache, paged_attention, write_cache
from samebits.nn.layers import add, linear, log_softmax, rms_norm, rotary, sample, silu_mul
from samebits.nn.tables import rotary_table

__all__ = [
    "add",
    "attention",
    "linear",
    "log_softmax",
    "new_cache",
    "paged_attention",
    "rms_norm",
    "rotary",
    "rotary_table",
    "sample",
    "silu_mul",
    "write_cache",
]
