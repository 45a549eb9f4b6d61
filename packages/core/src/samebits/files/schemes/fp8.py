"""Block FP8, as DeepSeek-V3 and transformers store it: `NAME` and `NAME_scale_inv`."""

import warnings

import numpy as np

from samebits.arrays import HostArray, dtypes
from samebits.errors import ArgumentError
from samebits.files.checkpoint import Entry
from samebits.files.faults import blame
from samebits.files.schemes.base import Arrays, Config, Packing
from samebits.files.stored import Stored
from samebits.formats.encoding import Encoding
from samebits.formats.layout import Layout
from samebits.ops.tensor import QuantizedTensor

FORMAT = "fp8_block"
_SCALES = "_scale_inv"
_CODE_DTYPE, _EXPONENT_DTYPE = "float8_e4m3fn", "float8_e8m0fnu"


class Fp8(Packing):
    name = "fp8"
    formats = (FORMAT,)
    most_arrays = 2

    @classmethod
    def shows_in(cls, arrays: Arrays) -> bool:
        return any(name.endswith(_SCALES) for name in arrays)

    @classmethod
    def unpack(cls, arrays: Arrays, config: Config) -> dict[str, Entry]:
        marks = {
            name.removesuffix(_SCALES): array
            for name, array in arrays.items()
            if name.endswith(_SCALES) or array.extent.dtype == _CODE_DTYPE
        }
        entries = {}
        for name, mark in marks.items():
            with blame(mark.source.path, name):
                if config and (block := config.get("weight_block_size")) != _block():
                    raise ArgumentError(
                        f"the config's weight_block_size is {block!r:.60}; samebits reads only "
                        f"{_block()}"
                    )
                entries[name] = _entry(arrays, name, mark)
        return entries

    def pack(self, name: str, w: QuantizedTensor) -> dict[str, HostArray]:
        codes = w.planes["codes"].view(dtypes.numpy_dtype(_CODE_DTYPE))
        return {name: codes, name + _SCALES: w.planes["scales"]}

    def config(self, old: Config) -> Config:
        if ragged := [name for name, entry in self.quantized.items() if _is_ragged(entry)]:
            warnings.warn(
                f"{ragged[0]} ends in a partial block, which transformers misreads or refuses "
                "when it decodes to floats; exclude such tensors if it must",
                stacklevel=2,
            )
        return {
            "quant_method": self.name,
            "fmt": "e4m3",
            "weight_block_size": _block(),
            "activation_scheme": "dynamic",
            "modules_to_not_convert": [*self.float_modules(), *self.float_experts()],
            # These two also say how a loader must quantize activations.
            **{key: old[key] for key in ("activation_scheme", "scale_fmt") if key in old},
        }


def _block() -> list[int]:
    encoding = Encoding.of(FORMAT, {})
    return [encoding.format.blocks.rows, encoding.block_elems or 1]


def _is_ragged(entry: Entry) -> bool:
    pairs = zip(entry.shape[-2:], _block(), strict=True)
    return any(size > block and size % block for size, block in pairs)


def _entry(arrays: Arrays, name: str, mark: Stored) -> Entry:
    codes, scales = arrays.claim(name, mark), arrays.claim(name + _SCALES, mark)
    shape, encoding = codes.expect(codes.shape, _CODE_DTYPE).shape, Encoding.of(FORMAT, {})
    grid = Layout.of(encoding, shape).planes["scales"].shape
    scales.expect(grid, *dtypes.FLOATS, _EXPONENT_DTYPE)

    def read() -> QuantizedTensor:
        planes = {"codes": codes.read(), "scales": scales.read().astype(np.float32)}
        return QuantizedTensor.from_planes(FORMAT, shape, planes)

    size = codes.extent.nbytes + scales.extent.nbytes
    return Entry(shape, "float32", read, codes.source.path, encoding, stored_bytes=size)
