"""GPTQ's layouts: inputs by outputs, with a word for eight inputs. They differ in zero points."""

import re
import warnings
from typing import Any, ClassVar

import numpy as np

from samebits.arrays import HostArray, dtypes
from samebits.files.checkpoint import PER_ROW, Checkpoint, Entry
from samebits.files.faults import blame
from samebits.files.schemes import int4
from samebits.files.schemes.base import WEIGHT, Arrays, Config, matrix_shape, modules
from samebits.files.schemes.int4 import WORD, Parts
from samebits.files.stored import Stored
from samebits.formats.layout import ceil_div
from samebits.ops.tensor import QuantizedTensor

_VLLM_GROUPS = (PER_ROW, 32, 64, 128)
_IN_BLOCK = re.compile(r".*?\.\d+\.(.+)")


class GptqV2(int4.Int4):
    name = "gptq_v2"
    short_groups = has_g_idx = True
    zero_offset: ClassVar[int] = 0
    """How much less than the real zero point the file stores."""

    @classmethod
    def unpack(cls, arrays: Arrays, config: Config) -> dict[str, Entry]:
        entries = {}
        for prefix, mark in arrays.prefixes("g_idx", "qzeros", "qweight").items():
            with blame(mark.source.path, prefix + WEIGHT):
                entries[prefix + WEIGHT] = cls._entry(arrays, prefix, mark, config)
        return entries

    @classmethod
    def _entry(cls, arrays: Arrays, prefix: str, mark: Stored, config: Config) -> Entry:
        int4.check_bits(config.get("bits", 4))
        size = int4.check_group_size(config.get("group_size", 128))
        names = ("qweight", "qzeros", "scales")
        codes, zeros, scales = (arrays.claim(prefix + name, mark) for name in names)
        words, n = matrix_shape(codes)
        k = words * WORD
        groups = int4.group_count(k, size)
        codes.expect((words, n), "int32")
        zeros.expect((groups, ceil_div(n, WORD)), "int32")
        scales.expect((groups, n), *dtypes.FLOATS)
        g_idx = None
        if f"{prefix}g_idx" in arrays or (config.get("desc_act") and size != PER_ROW):
            g_idx = arrays.claim(f"{prefix}g_idx", mark).expect((k,), "int32")

        def parts() -> Parts:
            points = int4.nibbles(zeros.read())[:, :n].T + np.uint8(cls.zero_offset)
            if (points > 15).any():
                raise zeros.fault(
                    "it stores a zero point of 15, which some readers of GPTQ's first version "
                    "take for 0 and others for 16"
                )
            index = None if g_idx is None else g_idx.read()
            return Parts(int4.nibbles(codes.read().T), scales.read().T, points, index)

        return int4.entry((n, k), size, parts, scales, [codes, zeros, g_idx])

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self._symmetric, self._reordered = True, False

    def obstacle(self, w: QuantizedTensor) -> str | None:
        if (w.planes["zeros"] < self.zero_offset).any():
            return "it has a zero point of 0, which gptq cannot store, though gptq_v2 can"
        return super().obstacle(w)

    def arrays(self, parts: Parts) -> dict[str, HostArray]:
        self.check_words(parts, 0, 1)
        self._symmetric &= bool((parts.zeros == int4.MIDDLE).all())
        self._reordered |= parts.g_idx is not None
        k = parts.codes.shape[1]
        in_order = np.arange(k) // (k if self.group_size == PER_ROW else self.group_size)
        return {
            "qweight": int4.words(parts.codes).T,
            "qzeros": int4.words(parts.zeros.T - np.uint8(self.zero_offset)),
            "scales": parts.scales.T,
            "g_idx": in_order.astype(np.int32) if parts.g_idx is None else parts.g_idx,
        }

    def config(self, old: Config) -> Config:
        config: dict[str, Any] = {
            "quant_method": "gptq",
            "checkpoint_format": self.name,
            "bits": 4,
            "group_size": self.group_size,
            "desc_act": self._reordered,
            "sym": self._symmetric,
        }
        if fault := self._fault_for_vllm():
            warnings.warn(f"vLLM will refuse this GPTQ checkpoint: {fault}", stacklevel=2)
        # Loaders take every layer of a repeated block for quantized, unless told which are.
        if floats := _in_blocks(self.float_modules()):
            packed = _in_blocks(modules(self.quantized))
            config["modules_in_block_to_quantize"] = [sorted(packed)]
            if mixed := sorted(floats & packed):
                warnings.warn(
                    f"{mixed[0]} is quantized in only some blocks, which a GPTQ config cannot "
                    "say; other loaders may refuse this checkpoint",
                    stacklevel=2,
                )
        return config | ({"lm_head": True} if f"lm_head.{WEIGHT}" in self.quantized else {})

    def _fault_for_vllm(self) -> str | None:
        if not self._symmetric:
            return (
                f"it takes only zero points of {int4.MIDDLE}, as --symmetric (symmetric=True) "
                "gives; the layouts awq and compressed-tensors may have others"
            )
        if self.group_size not in _VLLM_GROUPS:
            return f"it takes no groups of {self.group_size}"
        ragged = (name for name, e in self.quantized.items() if e.shape[-1] % self.group_size)
        return next((f"the rows of {name} end in a short group" for name in ragged), None)


def _in_blocks(names: list[str]) -> set[str]:
    return {match[1] for match in map(_IN_BLOCK.fullmatch, names) if match}


class Gptq(GptqV2):
    name = "gptq"
    zero_offset = 1


def lift_zero_points(w: QuantizedTensor) -> QuantizedTensor:
    """Moves groups with zero point 0 up by one code, for GPTQ's first version. 15 stays 15."""
    zeros, codes, width = w.planes["zeros"], w.planes["codes"], w.params["block_size"] // 2
    for row, group in np.argwhere(zeros == 0):
        pairs = codes[row, group * width : (group + 1) * width]
        pairs[:] = np.minimum((pairs & 15) + 1, 15) | np.minimum((pairs >> 4) + 1, 15) << 4
        zeros[row, group] = 1
    return w
