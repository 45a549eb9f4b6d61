"""Quantization kernels that give the same bits on every backend."""

from samebits import cast
from samebits.api.matmul import matmul
from samebits.api.prepare import prepare, unprepare
from samebits.api.quantize import dequantize, quantize
from samebits.api.transfer import to_device, to_host
from samebits.errors import (
    ArgumentError,
    BackendUnavailableError,
    DeviceError,
    DeviceLostError,
    DTypeError,
    Error,
    OutOfMemoryError,
    ShapeError,
    SpecError,
    UnsupportedError,
)
from samebits.registry import BackendStatus, backends, batch
from samebits.tensor import PreparedWeight, QuantizedTensor

__version__ = "0.1.0"

__all__ = [
    "ArgumentError",
    "BackendStatus",
    "BackendUnavailableError",
    "DTypeError",
    "DeviceError",
    "DeviceLostError",
    "Error",
    "OutOfMemoryError",
    "PreparedWeight",
    "QuantizedTensor",
    "ShapeError",
    "SpecError",
    "UnsupportedError",
    "backends",
    "batch",
    "cast",
    "dequantize",
    "matmul",
    "prepare",
    "quantize",
    "to_device",
    "to_host",
    "unprepare",
]
