"""Quantization kernels that give the same bits on every backend."""

from samebits import cast
from samebits.api.matmul import matmul
from samebits.api.prepare import prepare, unprepare
from samebits.api.quantize import dequantize, quantize
from samebits.api.slice_sums import slice_sums
from samebits.api.transfer import to_device, to_host
from samebits.errors import (
    ArgumentError,
    BackendUnavailableError,
    DeviceError,
    DeviceLostError,
    DTypeError,
    Error,
    FileError,
    OutOfMemoryError,
    ShapeError,
    SpecError,
    UnsupportedError,
)
from samebits.files.checkpoint import Checkpoint
from samebits.files.convert import convert_checkpoint
from samebits.files.inspect import inspect_checkpoint
from samebits.files.load import load
from samebits.files.quantize import quantize_checkpoint
from samebits.files.save import save
from samebits.registry import BackendStatus, backends, batch
from samebits.tensor import PreparedWeight, QuantizedTensor

__version__ = "0.1.0"

__all__ = [
    "ArgumentError",
    "BackendStatus",
    "BackendUnavailableError",
    "Checkpoint",
    "DTypeError",
    "DeviceError",
    "DeviceLostError",
    "Error",
    "FileError",
    "OutOfMemoryError",
    "PreparedWeight",
    "QuantizedTensor",
    "ShapeError",
    "SpecError",
    "UnsupportedError",
    "backends",
    "batch",
    "cast",
    "convert_checkpoint",
    "dequantize",
    "inspect_checkpoint",
    "load",
    "matmul",
    "prepare",
    "quantize",
    "quantize_checkpoint",
    "save",
    "slice_sums",
    "to_device",
    "to_host",
    "unprepare",
]
