"""Writes GGUF files, through the `gguf` package's writer."""

import contextlib
import struct
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from samebits.errors import ArgumentError, FileError
from samebits.files.checkpoint import Checkpoint, Progress, Tensor
from samebits.files.faults import blame, need
from samebits.files.gguf import blocks, reader
from samebits.files.gguf.header import value_types
from samebits.files.output.staging import writing
from samebits.files.stored import is_shape, raw_bytes, shape_fault
from samebits.formats.layout import Layout
from samebits.ops.tensor import QuantizedTensor

_MOST_DIMENSIONS, _MOST_NAME_BYTES = 4, 63


def write(checkpoint: Checkpoint, path: Path, out: Path, progress: Progress | None) -> None:
    """`out` is the name for messages."""
    writer = _writer(path)
    writer.data_alignment = reader.alignment_of(checkpoint.metadata)
    for key, value in checkpoint.metadata.items():
        writer.add_key_value(_encoded(key), *_typed(key, value))
    codes = {kind: code for code, kind in reader.types().items()}
    # The programs that run image and video models have a ggml with wider limits.
    family = str(checkpoint.metadata.get("general.architecture"))
    is_limited = family in need("gguf").MODEL_ARCH_NAMES.values()
    for name, entry in checkpoint._entries.items():
        if (code := entry.foreign.code if entry.foreign else codes.get(entry.format)) is None:
            raise FileError(out, name, f"it is {entry.format}, which GGUF does not hold")
        is_beyond = len(entry.shape) > _MOST_DIMENSIONS or len(_encoded(name)) > _MOST_NAME_BYTES
        if is_limited and is_beyond:
            limits = f"{_MOST_DIMENSIONS} dimensions and {_MOST_NAME_BYTES} bytes of name"
            raise FileError(out, name, f"llama.cpp takes at most {limits}")
        if not is_shape(entry.shape):
            raise FileError(out, name, shape_fault(entry.shape))
        size = entry.nbytes
        if entry.encoding is not None:
            with blame(out, name):
                size = blocks.extent(Layout.of(entry.encoding, entry.shape)).nbytes
        writer.add_tensor_info(_encoded(name), entry.shape, None, size, code)

    writer.open_output_file()
    with writing(writer.fout[0]) as file:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        writer.write_padding(file, file.tell())
        for name in checkpoint._names(progress):
            with blame(out, name):
                _append(writer, file, checkpoint._stored(name))


def _append(writer: Any, file: BinaryIO, tensor: Tensor) -> None:
    """The package's `write_tensor_data` would lose the cause of a failure, such as a full disk."""
    array = blocks.pack(tensor) if isinstance(tensor, QuantizedTensor) else tensor
    writer.write_padding(file, file.write(raw_bytes(array)))
    file.flush()


def _writer(path: Path) -> Any:
    """A GGUFWriter that writes exactly the metadata that it is given."""
    gguf = need("gguf")

    class Writer(gguf.GGUFWriter):  # type: ignore[name-defined,misc]
        def add_architecture(self) -> None:
            pass

        def _pack_val(self, val: Any, vtype: int, add_vtype: bool, sub_type: Any = None) -> Any:
            # llama.cpp writes and reads empty arrays, which the package refuses.
            if vtype == gguf.GGUFValueType.ARRAY and not val:
                return struct.pack("<IIQ", vtype, sub_type, 0)
            return super()._pack_val(val, vtype, add_vtype, sub_type)

    return Writer(path, arch="")


def _encoded(text: str) -> bytes:
    """Broken UTF-8 goes back as it came."""
    try:
        return text.encode(errors="surrogateescape")
    except (UnicodeError, AttributeError) as error:
        raise ArgumentError(f"{text!r:.60} cannot be written as UTF-8") from error


def _typed(key: str, value: Any) -> tuple[Any, int, int | None]:
    """A value as the package takes it, with its type and that of its items."""
    codes = {kind: code for code, kind in value_types().items()}
    if isinstance(value, str):
        return _encoded(value), codes["string"], None
    if isinstance(value, list | tuple) and all(isinstance(item, str) for item in value):
        return [_encoded(item) for item in value], codes["array"], codes["string"]
    with contextlib.suppress(ValueError, KeyError):
        numbers = _as_numbers(value)
        if numbers.ndim == 0:
            return numbers.item(), codes[numbers.dtype.name], None
        if numbers.ndim == 1:
            return numbers.tolist(), codes["array"], codes[numbers.dtype.name]
    raise ArgumentError(
        f"metadata {key} is {value!r:.60}; expected a number, a string or a list of either"
    )


def _as_numbers(value: Any) -> Any:
    """Python's numbers take the types that llama.cpp's keys mostly have."""
    numbers = np.asarray(value)
    if isinstance(value, np.ndarray | np.generic):
        return numbers
    if numbers.dtype.kind == "f":
        return numbers.astype(np.float32)
    if numbers.dtype.kind == "i":
        for dtype in ("int32",) if numbers.ndim else ("uint32", "int32"):
            if (numbers.astype(dtype) == numbers).all():
                return numbers.astype(dtype)
    return numbers
