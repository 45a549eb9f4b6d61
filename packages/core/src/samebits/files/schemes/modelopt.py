"""NVIDIA ModelOpt's layout: `NAME`, `NAME_scale` and, for NVFP4, `NAME_scale_2`."""

from typing import Any

from samebits.arrays import HostArray
from samebits.files.checkpoint import Entry
from samebits.files.faults import blame
from samebits.files.schemes import scaled
from samebits.files.schemes.base import WEIGHT, Arrays, Config, Packing, modules, prefix_of
from samebits.files.stored import Stored
from samebits.formats.encoding import Encoding
from samebits.ops.tensor import QuantizedTensor

# For each format, the ModelOpt algorithm that needs no stored scales for x.
_ALGORITHMS = {
    scaled.NVFP4: "W4A16_NVFP4",
    scaled.FP8_CHANNEL: "FP8_PER_CHANNEL_PER_TOKEN",
    scaled.FP8_BLOCK: "FP8_PB_WO",
    scaled.INT8_CHANNEL: "W8A16",
}
_SUFFIXES = ("", "_scale", "_scale_2")


class ModelOpt(Packing):
    name = "modelopt"
    formats = tuple(_ALGORITHMS)
    most_arrays = len(_SUFFIXES)

    @classmethod
    def unpack(cls, arrays: Arrays, config: Config) -> dict[str, Entry]:
        for array in arrays.prefixes("pre_quant_scale").values():
            raise array.fault("it scales each column of an activation, which samebits cannot apply")
        for array in (array for name, array in arrays.items() if name.endswith("_weight_scale")):
            raise array.fault("it scales stacked experts; samebits reads only linear layers here")
        marks = scaled.bare_codes(arrays) | arrays.prefixes("weight_scale_2", "weight_scale")
        entries = {}
        for prefix, mark in marks.items():
            with blame(mark.source.path, name := prefix + WEIGHT):
                stored = arrays.of(name, *_SUFFIXES)
                entries[name] = cls.copyable(_entry(arrays, name, mark), stored, config)
        return entries

    def obstacle(self, w: QuantizedTensor) -> str | None:
        return scaled.obstacle(w)

    def pack(self, name: str, w: QuantizedTensor) -> dict[str, HostArray]:
        prefix_of(name, w.shape)
        codes, scales = scaled.codes_and_scales(w)
        if w.format == scaled.FP8_BLOCK:
            scales = scales[:, None, :, None]
        arrays = {name: codes, f"{name}_scale": scales}
        if w.format == scaled.NVFP4:
            arrays[f"{name}_scale_2"] = scaled.tensor_scale(w).reshape(())
        return arrays

    def config(self, old: Config) -> Config:
        config = {"quant_method": self.name, "ignore": self.float_modules()}
        formats = {name: entry.format for name, entry in self.quantized.items()}
        if len(set(formats.values())) == 1:
            return config | _algorithm(*set(formats.values()))
        layers = dict(zip(modules(formats), map(_algorithm, formats.values()), strict=True))
        return config | {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


def _algorithm(format: str) -> dict[str, Any]:
    size = {"group_size": Encoding.of(format, {}).block_elems} if format == scaled.NVFP4 else {}
    return {"quant_algo": _ALGORITHMS[format], **size}


def _entry(arrays: Arrays, name: str, mark: Stored) -> Entry:
    """The arrays show the format, whichever algorithm chose their values."""
    codes, scales = arrays.claim(name, mark), arrays.claim(f"{name}_scale", mark)
    if codes.extent.dtype == "uint8" or f"{name}_scale_2" in arrays:
        scales.expect(scales.shape, scaled.E4M3)  # ModelOpt's int4 has uint8 codes too.
        outer = arrays.claim(f"{name}_scale_2", mark)
        return scaled.nvfp4_entry(codes, scales, outer, divides=False)
    return scaled.byte_entry(codes, scales, has_blocks=True)
