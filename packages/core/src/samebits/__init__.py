"""Quantization kernels that give the same bits on every backend."""

from samebits import cast, moved, nn
from samebits.backend.registry import BackendStatus, backends, batch
from samebits.errors import (
    ArgumentError,
    BackendUnavailableError,
    DeviceError,
    DeviceLostError,
    DTypeError,
    Error,
    FileError,
    OutlierError,
    OutOfMemoryError,
    ShapeError,
    SpecError,
    UnsupportedError,
)
from samebits.files.checkpoint import Checkpoint
from samebits.files.convert import convert_checkpoint
from samebits.files.inspect.compare import inspect_checkpoint
from samebits.files.load import load
from samebits.files.quantize import quantize_checkpoint
from samebits.files.save import save
from samebits.model.generation import Generation
from samebits.model.model import Model, TokenSequence
from samebits.ops.fold import FoldedActivations, fold_activations
from samebits.ops.folded import grouped_matmul
from samebits.ops.matmul import matmul
from samebits.ops.prepare import prepare, unprepare
from samebits.ops.quantize import dequantize, quantize
from samebits.ops.slice_sums import slice_sums
from samebits.ops.tensor import PreparedWeight, QuantizedTensor
from samebits.ops.transfer import to_device, to_host

__version__ = "0.1.0"

moved.keep_old_names()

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
    "FoldedActivations",
    "Generation",
    "Model",
    "OutOfMemoryError",
    "OutlierError",
    "PreparedWeight",
    "QuantizedTensor",
    "ShapeError",
    "SpecError",
    "TokenSequence",
    "UnsupportedError",
    "backends",
    "batch",
    "cast",
    "convert_checkpoint",
    "dequantize",
    "fold_activations",
    "grouped_matmul",
    "inspect_checkpoint",
    "load",
    "matmul",
    "nn",
    "prepare",
    "quantize",
    "quantize_checkpoint",
    "save",
    "slice_sums",
    "to_device",
    "to_host",
    "unprepare",
]
