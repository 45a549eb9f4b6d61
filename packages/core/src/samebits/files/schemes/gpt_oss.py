"""gpt-oss's MXFP4 experts: our planes as `NAME_blocks` and `NAME_scales`."""

import warnings

from samebits.arrays import HostArray
from samebits.errors import ArgumentError
from samebits.files.checkpoint import Entry
from samebits.files.schemes.base import Arrays, Config, Packing
from samebits.files.stored import Stored
from samebits.formats.encoding import Encoding
from samebits.ops.tensor import QuantizedTensor

FORMAT = "mxfp4"
_CODES, _SCALES = "_blocks", "_scales"


class GptOss(Packing):
    name = "gpt-oss"
    formats = (FORMAT,)
    most_arrays = 2

    @classmethod
    def shows_in(cls, arrays: Arrays) -> bool:
        return any(
            array.shape[-1:] == (_block() // 2,) for array in _marks(arrays, _CODES).values()
        )

    @classmethod
    def unpack(cls, arrays: Arrays, config: Config) -> dict[str, Entry]:
        marks = _marks(arrays, _SCALES) | _marks(arrays, _CODES)
        return {name: _entry(arrays, name, mark) for name, mark in marks.items()}

    def pack(self, name: str, w: QuantizedTensor) -> dict[str, HostArray]:
        if w.shape[-1] % _block():
            raise ArgumentError(
                f"it has shape {w.shape}; {self.name} needs rows in multiples of {_block()}"
            )
        scales = w.planes["scales"]
        codes = w.planes["codes"].reshape(*scales.shape, _block() // 2)
        return {name + _CODES: codes, name + _SCALES: scales}

    def config(self, old: Config) -> Config:
        kept = self.float_experts()
        if mixed := [name for name in self.quantized if name.rpartition(".")[0] in kept]:
            warnings.warn(
                f"{mixed[0]} is quantized beside a float stack of the same experts, which "
                "transformers cannot load",
                stacklevel=2,
            )
        return {"quant_method": FORMAT, "modules_to_not_convert": [*self.float_modules(), *kept]}


def _block() -> int:
    return Encoding.of(FORMAT, {}).block_elems or 1


def _marks(arrays: Arrays, suffix: str) -> dict[str, Stored]:
    return {
        name.removesuffix(suffix): array
        for name, array in arrays.items()
        if name.endswith(suffix) and array.extent.dtype == "uint8"
    }


def _entry(arrays: Arrays, name: str, mark: Stored) -> Entry:
    codes, scales = arrays.claim(name + _CODES, mark), arrays.claim(name + _SCALES, mark)
    *leading, blocks = codes.shape[:-1] or (1,)
    codes.expect((*leading, blocks, _block() // 2), "uint8")
    scales.expect((*leading, blocks), "uint8", "float8_e8m0fnu")
    shape = (*leading, blocks * _block())

    def read() -> QuantizedTensor:
        planes = {"codes": codes.read(), "scales": scales.read()}
        return QuantizedTensor.from_planes(FORMAT, shape, planes)

    return Entry(shape, "float32", read, codes.source.path, Encoding.of(FORMAT, {}))
