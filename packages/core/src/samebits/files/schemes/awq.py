"""AWQ's GEMM layout: inputs by outputs, with the outputs of a word interleaved."""

import numpy as np

from samebits.arrays import HostArray, dtypes
from samebits.errors import ArgumentError
from samebits.files import jsons
from samebits.files.checkpoint import Entry
from samebits.files.faults import blame
from samebits.files.schemes import int4
from samebits.files.schemes.base import WEIGHT, Arrays, Config, matrix_shape
from samebits.files.schemes.int4 import WORD, Parts
from samebits.files.stored import Stored

_ORDER = np.array([0, 2, 4, 6, 1, 3, 5, 7])
"""The output that each nibble of a word holds, lowest first."""


class Awq(int4.Int4):
    name = "awq"

    @classmethod
    def unpack(cls, arrays: Arrays, config: Config) -> dict[str, Entry]:
        entries = {}
        for prefix, mark in arrays.prefixes("qzeros", "qweight").items():
            with blame(mark.source.path, prefix + WEIGHT):
                entries[prefix + WEIGHT] = _entry(arrays, prefix, mark, config)
        return entries

    def arrays(self, parts: Parts) -> dict[str, HostArray]:
        self.check_words(parts, 0)
        codes, zeros = (int4.words(_shuffle(a.T, _ORDER)) for a in (parts.codes, parts.zeros))
        return {"qweight": codes, "qzeros": zeros, "scales": parts.scales.T}

    def config(self, old: Config) -> Config:
        return {
            "quant_method": self.name,
            "bits": 4,
            "group_size": self.group_size,
            "zero_point": True,
            "version": "gemm",
            "modules_to_not_convert": self.skip_list(),
        }


def _shuffle(values: HostArray, order: HostArray) -> HostArray:
    by_word = values.reshape(len(values), values.shape[1] // WORD, WORD)
    return np.take(by_word, order, axis=2).reshape(values.shape)


def _entry(arrays: Arrays, prefix: str, mark: Stored, config: Config) -> Entry:
    # AutoAWQ's own quant_config.json has the second names.
    int4.check_bits(config.get("bits", config.get("w_bit", 4)))
    size = int4.check_group_size(config.get("group_size", config.get("q_group_size", 128)))
    if (version := jsons.word(config.get("version") or config.get("format") or "gemm")) != "gemm":
        raise ArgumentError(f"its AWQ version is {version}; samebits reads only gemm")
    codes, zeros, scales = (arrays.claim(prefix + s, mark) for s in ("qweight", "qzeros", "scales"))
    k, words = matrix_shape(codes)
    n, groups = words * WORD, int4.group_count(k, size)
    codes.expect((k, words), "int32")
    zeros.expect((groups, words), "int32")
    scales.expect((groups, n), *dtypes.FLOATS)

    def plain(array: Stored) -> HostArray:
        return _shuffle(int4.nibbles(array.read()), np.argsort(_ORDER)).T

    def parts() -> Parts:
        return Parts(plain(codes), scales.read().T, plain(zeros))

    return int4.entry((n, k), size, parts, scales, [codes, zeros])
