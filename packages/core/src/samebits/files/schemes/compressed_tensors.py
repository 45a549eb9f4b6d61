"""compressed-tensors' `pack-quantized` layout, at 4 bits.

Its signed codes and zero points are stored plus 8, which makes them ours.
"""

import numpy as np

from samebits.arrays import HostArray, dtypes
from samebits.errors import ArgumentError
from samebits.files import jsons
from samebits.files.checkpoint import PER_ROW, Checkpoint, Entry
from samebits.files.faults import blame
from samebits.files.schemes import int4
from samebits.files.schemes.base import WEIGHT, Arrays, Config, matrix_shape
from samebits.files.schemes.int4 import MIDDLE, WORD, Parts
from samebits.files.stored import Stored, is_shape, shape_fault
from samebits.formats.layout import ceil_div
from samebits.ops.tensor import QuantizedTensor

_PACKED = "pack-quantized"


class CompressedTensors(int4.Int4):
    name = "compressed-tensors"
    scale_dtype = None

    @classmethod
    def unpack(cls, arrays: Arrays, config: Config) -> dict[str, Entry]:
        entries = {}
        for prefix, mark in arrays.prefixes("weight_scale", "weight_packed").items():
            with blame(mark.source.path, name := prefix + WEIGHT):
                entries[name] = _entry(arrays, name, mark, _schemes(config))
        return entries

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self._checkpoint = checkpoint
        self._symmetric: bool | None = None

    def _is_symmetric(self) -> bool:
        """Decides which arrays every tensor has, so it looks ahead, up to the first that is not."""
        if self._symmetric is None:
            tensors = (self._checkpoint[name] for name in self.quantized)
            self._symmetric = all(
                isinstance(w, QuantizedTensor) and (w.planes["zeros"] == MIDDLE).all()
                for w in tensors
            )
        return self._symmetric

    def arrays(self, parts: Parts) -> dict[str, HostArray]:
        arrays = {
            "weight_packed": int4.words(parts.codes),
            "weight_scale": parts.scales,
            "weight_shape": np.array(parts.codes.shape, np.int64),
        }
        if not self._is_symmetric():
            arrays["weight_zero_point"] = int4.words(parts.zeros.T).T
        return arrays

    def config(self, old: Config) -> Config:
        per_row = self.group_size == PER_ROW
        weights = {
            "num_bits": 4,
            "type": "int",
            "symmetric": self._is_symmetric(),
            "strategy": "channel" if per_row else "group",
            "group_size": None if per_row else self.group_size,
        }
        return {
            "quant_method": self.name,
            "format": _PACKED,
            "quantization_status": "compressed",
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
            "ignore": self.float_modules(),
        }


def _schemes(config: Config) -> list[tuple[int, bool]]:
    """The group size of each of the config's groups of layers, and whether it is symmetric."""
    if jsons.word(format := config.get("format", _PACKED)) != jsons.word(_PACKED):
        raise ArgumentError(f"its format is {format}; samebits reads only {_PACKED}")
    groups = config.get("config_groups")
    if not isinstance(groups, dict) or not groups:
        raise ArgumentError("the config has no config_groups")
    schemes = []
    for group in groups.values():
        if not isinstance(group, dict) or not isinstance(weights := group.get("weights"), dict):
            raise ArgumentError("a group of the config does not describe its weights")
        # No other layout could say these, and a model without them computes something else.
        for key in ("input_activations", "transform_config", "kv_cache_scheme"):
            if group.get(key) or config.get(key):
                raise ArgumentError(f"the config has {key}; samebits reads only plain weights")
        int4.check_bits(weights.get("num_bits"))
        size = weights.get("group_size")
        kind = jsons.word(weights.get("type", "int"))
        strategy = jsons.word(weights.get("strategy") or ("group" if size else "tensor"))
        if kind != "int" or strategy not in ("group", "channel"):
            raise ArgumentError(f"it is {kind} by {strategy}; expected int by group or channel")
        size = PER_ROW if strategy == "channel" else int4.check_group_size(size)
        schemes.append((size, bool(weights.get("symmetric", True))))
    return schemes


def _entry(arrays: Arrays, name: str, mark: Stored, schemes: list[tuple[int, bool]]) -> Entry:
    codes, scales, sizes = (arrays.claim(f"{name}_{s}", mark) for s in ("packed", "scale", "shape"))
    if not is_shape(shape := sizes.expect((2,), "int64", "int32").read().tolist()):
        raise sizes.fault(shape_fault(shape))
    n, k = shape
    fitting = [s for s in schemes if int4.group_count(k, s[0]) == matrix_shape(scales)[1]]
    size = (fitting or schemes)[0][0]
    groups = int4.group_count(k, size)
    codes.expect((n, ceil_div(k, WORD)), "int32")
    scales.expect((n, groups), *dtypes.FLOATS)
    zeros = g_idx = None
    if f"{name}_zero_point" in arrays or not any(symmetric for _, symmetric in fitting):
        zeros = arrays.claim(f"{name}_zero_point", mark)
        zeros.expect((ceil_div(n, WORD), groups), "int32")
    if f"{name}_g_idx" in arrays:
        g_idx = arrays.pop(f"{name}_g_idx").expect((k,), "int32")

    def parts() -> Parts:
        points: HostArray = np.full((n, groups), MIDDLE, np.uint8)
        if zeros is not None:
            points = int4.nibbles(zeros.read().T)[:, :n].T
        index = None if g_idx is None else g_idx.read()
        return Parts(int4.nibbles(codes.read())[:, :k], scales.read(), points, index)

    return int4.entry((n, k), size, parts, scales, [codes, zeros, g_idx])
