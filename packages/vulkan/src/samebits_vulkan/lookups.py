"""The tables that are too long to be specialization constants. A request needs at most one."""

import functools

import numpy as np

from samebits import spec
from samebits.backend import Encoding, Request
from samebits.formats import constants
from samebits_vulkan.specialization import MOST_TABLE_SIZE
from samebits_vulkan.windows import VECTOR_BYTES

_READERS = ("quantize", "dequantize", "matmul", "slice_sums")


def of(request: Request) -> bytes:
    """The content of a shader's buffer `lookup`, in whole vectors. Empty if it has none."""
    return _content(request.op, request.layout.encoding) if request.op in _READERS else b""


@functools.cache
def _content(op: str, encoding: Encoding) -> bytes:
    if op == "quantize" and isinstance(encoding.format.encoder, spec.NearestEncoder):
        name, dtype = "RANKS", "uint32"
    elif op != "quantize" and encoding.nested is not None:
        name, dtype = "NESTED_TABLE", "float32"
    elif op == "dequantize" and len(encoding.format.decoder.table) > MOST_TABLE_SIZE:
        name, dtype = "TABLE", "float32"
    else:
        return b""
    content = np.array(constants.of(encoding)[name], dtype).tobytes()
    return content + bytes(-len(content) % VECTOR_BYTES)
