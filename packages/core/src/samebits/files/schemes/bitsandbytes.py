"""bitsandbytes' 4-bit and int8 checkpoints. Their arrays are our planes under other names."""

import json
from typing import Any

import numpy as np

from samebits.arrays import HostArray, dtypes
from samebits.errors import ArgumentError
from samebits.files import jsons
from samebits.files.checkpoint import Entry
from samebits.files.faults import blame
from samebits.files.schemes.base import WEIGHT, Arrays, Config, Packing, matrix_shape, prefix_of
from samebits.files.stored import Stored, is_shape, shape_fault
from samebits.formats.encoding import Encoding
from samebits.formats.layout import Layout
from samebits.ops.tensor import QuantizedTensor

_FOUR_BIT = ("nf4", "fp4")
_INT8 = "int8_rowwise"
_STATE = "quant_state.bitsandbytes__"
_MOST_STATE_BYTES = 4096
_MARKS = ("SCB", "weight_format", "quant_map", *(_STATE + format for format in _FOUR_BIT))
"""Last parts of names that only this layout has."""


class Bitsandbytes(Packing):
    name = "bitsandbytes"
    formats = (*_FOUR_BIT, _INT8)
    most_arrays = 6

    @classmethod
    def shows_in(cls, arrays: Arrays) -> bool:
        return bool(arrays.prefixes(*_MARKS))

    @classmethod
    def unpack(cls, arrays: Arrays, config: Config) -> dict[str, Entry]:
        entries = {}
        for format in _FOUR_BIT:
            for prefix, state in arrays.prefixes(_STATE + format).items():
                with blame(state.source.path, name := prefix.removesuffix(".")):
                    entries[name] = _four_bit(arrays, name, format, arrays.pop(state.name))
        for prefix, mark in arrays.prefixes("SCB", "weight_format").items():
            entries[prefix + WEIGHT] = _int8(arrays, prefix, mark)
        for prefix, array in arrays.prefixes("absmax", "quant_map").items():
            arrays.claim(f"{prefix}{_STATE}{config.get('bnb_4bit_quant_type', 'nf4')}", array)
        for prefix, array in arrays.prefixes(WEIGHT).items():
            if array.extent.dtype in ("int8", "uint8"):
                scales = "SCB" if array.extent.dtype == "int8" else f"{WEIGHT}.absmax"
                arrays.claim(prefix + scales, array)
        return entries

    def pack(self, name: str, w: QuantizedTensor) -> dict[str, HostArray]:
        first, entry = next(iter(self.quantized.items()))
        if (w.format == _INT8) != (entry.format == _INT8):
            raise ArgumentError(
                f"it is {w.format} and {first} is {entry.format}; a bitsandbytes checkpoint is "
                "4-bit or int8, not both"
            )
        codes, absmax = w.planes["codes"], w.planes["absmax"]
        if w.format == _INT8:
            prefix, row_major = prefix_of(name, w.shape), np.zeros((), np.uint8)
            return {name: codes, f"{prefix}SCB": absmax, f"{prefix}weight_format": row_major}
        size = w.params["block_size"]
        state = {"quant_type": w.format, "blocksize": size, "dtype": w.dtype, "shape": w.shape}
        arrays = {"absmax": absmax, "quant_map": _table(w.layout.encoding)}
        if (nested := w.layout.encoding.nested) is not None:
            arrays["nested_absmax"] = w.planes["nested_absmax"]
            arrays["nested_quant_map"] = _table(nested)
            state["nested_blocksize"], state["nested_dtype"] = nested.block_elems, "float32"
            state["nested_offset"] = w.planes["nested_offset"].item()
        arrays[_STATE + w.format] = np.frombuffer(json.dumps(state).encode(), np.uint8)
        return {name: codes.reshape(-1, 1)} | {f"{name}.{key}": a for key, a in arrays.items()}

    def config(self, old: Config) -> Config:
        first = next(iter(self.quantized.values()))
        config: dict[str, Any] = {
            "quant_method": self.name,
            "load_in_4bit": first.format != _INT8,
            "load_in_8bit": first.format == _INT8,
            "llm_int8_skip_modules": self.skip_list(),
        }
        if first.format == _INT8:
            return config | {key: old[key] for key in ["llm_int8_threshold"] if key in old}
        return config | {
            "bnb_4bit_quant_type": first.format,
            "bnb_4bit_compute_dtype": old.get("bnb_4bit_compute_dtype", first.dtype),
            "bnb_4bit_quant_storage": "uint8",
            "bnb_4bit_use_double_quant": bool(first.encoding and first.encoding.nested),
        }


def _table(encoding: Encoding) -> HostArray:
    """Adding 0 turns FP4's -0 into the +0 that bitsandbytes stores."""
    return np.array(encoding.format.decoder.table, np.float32) + np.float32(0)


def _four_bit(arrays: Arrays, name: str, format: str, packed: Stored) -> Entry:
    if packed.extent.nbytes > _MOST_STATE_BYTES:
        raise packed.fault(f"it has {packed.extent.nbytes} bytes; the limit is {_MOST_STATE_BYTES}")
    state = jsons.parse(packed.read().tobytes(), packed.source.path, packed.name)
    if jsons.word(state.get("quant_type")) != format or state.get("blocksize") is None:
        raise packed.fault(f"it needs the quant_type {format} and a blocksize")
    if not is_shape(state.get("shape")):
        raise ArgumentError(shape_fault(state.get("shape")))
    shape, dtype = tuple(state["shape"]), dtypes.float_name(str(state.get("dtype")), "its dtype")
    is_nested = "nested_offset" in state or f"{name}.nested_absmax" in arrays
    encoding = Encoding.of(format, {"block_size": state["blocksize"], "nested": is_nested})
    planes = Layout.of(encoding, shape).planes

    codes = arrays.claim(name, packed)
    scales = {
        plane: arrays.claim(f"{name}.{plane}", packed).expect(*planes[plane])
        for plane in ["absmax"] + ["nested_absmax"] * is_nested
    }
    _check_table(arrays.claim(f"{name}.quant_map", packed), encoding)
    offset = None
    if encoding.nested is not None:
        _check_table(arrays.claim(f"{name}.nested_quant_map", packed), encoding.nested)
        offset = _nested_offset(state, encoding.nested, packed)
    # The codes may be stored under any dtype, so only their size says anything.
    if codes.extent.nbytes != planes["codes"].nbytes:
        raise codes.fault(
            f"it has {codes.extent.nbytes} bytes; shape {shape} needs {planes['codes'].nbytes}"
        )

    def read() -> QuantizedTensor:
        data = {plane: array.read() for plane, array in scales.items()}
        data["codes"] = codes.read().reshape(-1).view(np.uint8)
        if offset is not None:
            data["nested_offset"] = np.array([offset], np.float32)
        return QuantizedTensor.from_planes(format, shape, data, dtype=dtype, **encoding.params)

    return Entry(shape, dtype, read, codes.source.path, encoding)


def _check_table(stored: Stored, encoding: Encoding) -> None:
    table, format = _table(encoding), encoding.format.name
    if (differing := np.flatnonzero(stored.expect(table.shape, "float32").read() != table)).size:
        raise stored.fault(f"this code table differs from {format}'s at code {differing[0]}")


def _nested_offset(state: dict[str, Any], nested: Encoding, packed: Stored) -> float:
    for key, value in (("nested_blocksize", nested.block_elems), ("nested_dtype", "float32")):
        if state.get(key) != value:
            raise packed.fault(f"its {key} is {state.get(key)!r:.60}; expected {value}")
    offset = state.get("nested_offset")
    if not isinstance(offset, int | float) or not abs(offset) <= float(np.finfo(np.float32).max):
        raise packed.fault(f"its nested_offset is {offset!r:.60}; expected a finite f32")
    return offset


def _int8(arrays: Arrays, prefix: str, mark: Stored) -> Entry:
    codes = arrays.claim(prefix + WEIGHT, mark)
    shape = codes.expect(matrix_shape(codes), "int8").shape
    absmax = arrays.claim(f"{prefix}SCB", mark).expect(shape[:1], "float32")
    order = arrays.pop(f"{prefix}weight_format", None)
    if order is not None and (order.extent.nbytes != 1 or order.read().any()):
        raise order.fault("the codes are in a GPU's tile order; only row-major (0) is read")

    def read() -> QuantizedTensor:
        planes = {"codes": codes.read(), "absmax": absmax.read()}
        return QuantizedTensor.from_planes(_INT8, shape, planes)

    return Entry(shape, "float32", read, codes.source.path, Encoding.of(_INT8, {}))
