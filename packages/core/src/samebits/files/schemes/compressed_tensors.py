"""compressed-tensors' layouts.

Packed in words, its signed codes and zero points are stored plus half their range, which at 4 bits
makes them ours.
"""

import numpy as np

from samebits.arrays import HostArray, dtypes
from samebits.files.checkpoint import Checkpoint, Entry
from samebits.files.faults import blame
from samebits.files.schemes import compressed_config, int4, scaled
from samebits.files.schemes.base import WEIGHT, Arrays, Config, matrix_shape, modules, prefix_of
from samebits.files.schemes.compressed_config import Scheme
from samebits.files.schemes.int4 import MIDDLE, WORD, Parts
from samebits.files.stored import Stored, is_shape, shape_fault
from samebits.formats.layout import ceil_div
from samebits.ops.tensor import QuantizedTensor

_SUFFIXES = ("", "_packed", "_scale", "_global_scale", "_shape", "_zero_point", "_g_idx")
_WORD_BYTES, _INT8_MIDDLE = 4, np.uint8(128)


class CompressedTensors(int4.Int4):
    name = "compressed-tensors"
    formats = compressed_config.FORMATS
    scale_dtype = None

    @classmethod
    def unpack(cls, arrays: Arrays, config: Config) -> dict[str, Entry]:
        marks = scaled.bare_codes(arrays) | arrays.prefixes("weight_scale", "weight_packed")
        entries, schemes, is_plain = {}, list[Scheme](), True
        for prefix, mark in marks.items():
            with blame(mark.source.path, name := prefix + WEIGHT):
                if not schemes:
                    schemes = compressed_config.schemes(config)
                    is_plain = compressed_config.is_plain_int4(config)
                if is_plain and mark.name == name:  # Beside int4 alone, bytes are only bytes.
                    continue
                stored, entry = arrays.of(name, *_SUFFIXES), _entry(arrays, name, mark, schemes)
                entries[name] = entry if is_plain else cls.copyable(entry, stored, config)
        return entries

    @classmethod
    def nudged(cls, w: QuantizedTensor) -> QuantizedTensor:
        """Not every f32 is the reciprocal of one, but a neighbour of it is."""
        if w.format != scaled.NVFP4:
            return w
        scales = scaled.reciprocal(scaled.reciprocal(w.planes["row_scales"]))
        return QuantizedTensor(w.layout, w.dtype, {**w.planes, "row_scales": scales})

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self._checkpoint = checkpoint
        self._symmetric: bool | None = None

    def _is_symmetric(self) -> bool:
        """Every tensor's arrays depend on this, so it reads ahead to the first asymmetric one."""
        if self._symmetric is None:
            names = (name for name, e in self.quantized.items() if e.format == int4.FORMAT)
            self._symmetric = all(
                isinstance(w, QuantizedTensor) and (w.planes["zeros"] == MIDDLE).all()
                for w in map(self._checkpoint.__getitem__, names)
            )
        return self._symmetric

    def obstacle(self, w: QuantizedTensor) -> str | None:
        if w.format != scaled.NVFP4:
            return super().obstacle(w) if w.format == int4.FORMAT else None
        own, kept = scaled.tensor_scale(w), scaled.tensor_scale(self.nudged(w))
        if not np.array_equal(own, kept, equal_nan=True):
            return f"{self.name} stores its scale's reciprocal, which would move the last bit"
        return scaled.obstacle(w)

    def pack(self, name: str, w: QuantizedTensor) -> dict[str, HostArray]:
        if w.format == int4.FORMAT:
            return super().pack(name, w)
        prefix_of(name, w.shape)
        codes, scales = scaled.codes_and_scales(w)
        arrays = {"": codes}
        if w.format == scaled.NVFP4:
            arrays = {"_packed": codes, "_global_scale": scaled.reciprocal(scaled.tensor_scale(w))}
        elif w.format == scaled.INT8_CHANNEL:
            padding = (0, 0), (0, -w.shape[1] % _WORD_BYTES)
            words = np.ascontiguousarray(np.pad(codes.view(np.uint8) ^ _INT8_MIDDLE, padding))
            arrays = {"_packed": words.view(np.int32), "_shape": np.array(w.shape, np.int64)}
        arrays["_scale"] = scales if scales.ndim == 2 else scales[:, None]
        return {name + suffix: array for suffix, array in arrays.items()}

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
        layers: dict[Scheme, list[str]] = {}
        for name, entry in self.quantized.items():
            own = (self.group_size, self._is_symmetric()) if entry.format == int4.FORMAT else ()
            layers.setdefault(Scheme(entry.format, *own), []).extend(modules([name]))
        described = compressed_config.describe(layers, self.skip_list(whole_names=True))
        return {"quant_method": self.name, **described}


def _entry(arrays: Arrays, name: str, mark: Stored, schemes: list[Scheme]) -> Entry:
    """The config's targets name a model's modules, so the arrays choose among its groups."""
    formats = {scheme.format for scheme in schemes}
    codes = arrays.get(f"{name}_packed") or arrays.get(name) or mark
    fitting = {each for each in formats if scaled.CODE_DTYPES.get(each) == codes.extent.dtype}
    if not fitting and formats & {int4.FORMAT, scaled.INT8_CHANNEL}:
        return _in_words(arrays, name, mark, schemes)
    scales = arrays.claim(f"{name}_scale", mark)
    _claim_zeros(arrays, name)
    if scaled.NVFP4 in (fitting or formats):
        codes, outer = (arrays.claim(f"{name}_{s}", mark) for s in ("packed", "global_scale"))
        return scaled.nvfp4_entry(codes, scales, outer, divides=True)
    codes = arrays.claim(name, mark)
    codes.expect(
        codes.shape, *{dtype for each, dtype in scaled.CODE_DTYPES.items() if each in formats}
    )
    return scaled.byte_entry(codes, scales, has_blocks=scaled.FP8_BLOCK in formats)


def _claim_zeros(arrays: Arrays, name: str) -> None:
    """Early versions of the library store zero points for symmetric weights too."""
    zeros = arrays.pop(f"{name}_zero_point", None)
    if zeros is not None and zeros.read().astype(np.float32).any():
        raise zeros.fault(
            "it is not all zeros, though the config says that the weight is symmetric"
        )


def _in_words(arrays: Arrays, name: str, mark: Stored, schemes: list[Scheme]) -> Entry:
    codes, scales, sizes = (arrays.claim(f"{name}_{s}", mark) for s in ("packed", "scale", "shape"))
    if not is_shape(shape := sizes.expect((2,), "int64", "int32").read().tolist()):
        raise sizes.fault(shape_fault(shape))
    n, k = shape
    of_int4 = [s for s in schemes if s.format == int4.FORMAT]
    int8_shape = n, ceil_div(k, _WORD_BYTES)
    if not of_int4 or (Scheme(scaled.INT8_CHANNEL) in schemes and codes.shape == int8_shape):
        codes.expect(int8_shape, "int32")
        _claim_zeros(arrays, name)

        def signed() -> HostArray:
            return (codes.read().view(np.uint8)[:, :k] ^ _INT8_MIDDLE).view(np.int8)

        return scaled.by_channel(scaled.INT8_CHANNEL, (n, k), signed, scales)

    fitting = [s for s in of_int4 if int4.group_count(k, s.group_size) == matrix_shape(scales)[1]]
    size = (fitting or of_int4)[0].group_size
    groups = int4.group_count(k, size)
    codes.expect((n, ceil_div(k, WORD)), "int32")
    scales.expect((n, groups), *dtypes.FLOATS)
    zeros = g_idx = None
    if f"{name}_zero_point" in arrays or not any(scheme.symmetric for scheme in fitting):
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
