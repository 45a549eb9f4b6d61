"""The encoders of ggml's formats against its reference quantizers, byte for byte.

The digests are of what libggml-base wrote, in builds of llama.cpp without FMA.
To run the library itself too, set SAMEBITS_LIBGGML to its path.
"""

import ctypes
import hashlib
import os

import numpy as np
import pytest

import samebits as sb
from samebits.arrays import dtypes
from samebits.backend import Encoding
from samebits_conformance.cases.quantize import patterns
from samebits_conformance.source import Source

DIGESTS = {
    "q4_0": "924548860d7e45fcf300530d54dca9b3",
    "q4_1": "f0d7887e3604c9b254da9c4174195c8a",
    "q5_0": "7df0cae413d6a87e6fde2b627dd207b2",
    "q5_1": "4ff4aef5419fb8697b2d60cb8a3f3264",
    "q8_0": "6578bef10df59648f76c6eb15b1a5706",
    "q4_k": "5f0325a59a9c2401c23d9703a0ab2cf9",
    "q5_k": "1a71dbfe0e931038921a180b05cefc5a",
    "q6_k": "7b45765fbe995be722a6afe0d2adaccb",
    "q2_k": "fefc4869689ac83659bededae1c13bb1",
    "q3_k": "b593432f5edaf930772adff48142d6f2",
    "iq4_nl": "8af7c598ad1de748e24e60b1d5f0ce41",
    "iq4_xs": "750e8a5c1829091f2899d949a1e19bea",
}


def inputs(format):
    """Ordinary values of each dtype, values of a model's size, and the encoders' rare branches."""
    source, encoding = Source("ggml"), Encoding.of(format, {})
    parts = [source.floats((256, 256), dtype) for dtype in dtypes.FLOATS]
    # Below these, the spec's floors take the place of subnormals.
    exponents = (-6, -12) if format == "q3_k" else (-6, -12, -17)
    parts += [np.ldexp(source.floats((64, 256)), exponent) for exponent in exponents]
    parts += [patterns(source, encoding, dtype).x for dtype in dtypes.FLOATS]
    return np.concatenate([part.astype(np.float32).ravel() for part in parts])


def digest(blocks):
    return hashlib.sha256(blocks.tobytes()).hexdigest()[:32]


def by_libggml(x, format):
    blocks = sb.QuantizedTensor.empty(format, x.shape).planes["blocks"]
    library = ctypes.CDLL(os.environ["SAMEBITS_LIBGGML"])
    # What llama-quantize calls, for one row and with no importance matrix.
    function = getattr(library, f"quantize_{format.replace('k', 'K')}")
    pointers = (each.ctypes.data_as(ctypes.c_void_p) for each in (x, blocks))
    function(*pointers, ctypes.c_int64(1), ctypes.c_int64(x.size), None)
    return blocks


@pytest.mark.parametrize("format", DIGESTS)
def test_the_bytes_are_ggmls(format):
    x = inputs(format)
    assert digest(sb.quantize(x, format).planes["blocks"]) == DIGESTS[format]
    if "SAMEBITS_LIBGGML" in os.environ:
        assert digest(by_libggml(x, format)) == DIGESTS[format]
