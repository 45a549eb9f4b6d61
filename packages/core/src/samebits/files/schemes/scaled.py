"""What compressed-tensors and ModelOpt share: FP8, int8 or E2M1 codes beside `NAME_scale`."""

from collections.abc import Callable

import numpy as np

from samebits.arrays import HostArray, dtypes
from samebits.files.checkpoint import Entry
from samebits.files.schemes.base import WEIGHT, Arrays, matrix_shape
from samebits.files.stored import Stored
from samebits.formats.encoding import Encoding
from samebits.formats.layout import Layout
from samebits.ops.tensor import QuantizedTensor

NVFP4, FP8_CHANNEL, FP8_BLOCK, INT8_CHANNEL = "nvfp4", "fp8_channel", "fp8_block", "int8_channel"
E4M3 = "float8_e4m3fn"
CODE_DTYPES = {NVFP4: "uint8", FP8_CHANNEL: E4M3, FP8_BLOCK: E4M3, INT8_CHANNEL: "int8"}
_SCALAR = ((), (1,), (1, 1))


def bare_codes(arrays: Arrays) -> dict[str, Stored]:
    """As `prefixes`: the weights that are codes, and so need scales."""
    weights = arrays.prefixes(WEIGHT).items()
    return {prefix: each for prefix, each in weights if each.extent.dtype in CODE_DTYPES.values()}


def byte_entry(codes: Stored, scales: Stored, *, has_blocks: bool) -> Entry:
    """FP8 or int8. `has_blocks` says whether the checkpoint may have scales by block."""
    shape = matrix_shape(codes)
    if codes.expect(shape, E4M3, "int8").extent.dtype == "int8":
        return by_channel(INT8_CHANNEL, shape, codes.read, scales)
    down, across = grid = Layout.of(Encoding.of(FP8_BLOCK, {}), shape).planes["scales"].shape
    if not has_blocks or scales.shape not in (grid, (down, 1, across, 1)):
        return by_channel(FP8_CHANNEL, shape, codes.read, scales)
    scales.expect(scales.shape, *dtypes.FLOATS)
    planes = {"codes": codes.read, "scales": lambda: scales.read().astype(np.float32).reshape(grid)}
    return _entry(FP8_BLOCK, shape, scales, planes)


def by_channel(
    format: str, shape: tuple[int, int], codes: Callable[[], HostArray], scales: Stored
) -> Entry:
    """One scale for the whole tensor is given to every row."""
    is_known = scales.shape in (*_SCALAR, shape[:1])
    scales.expect(scales.shape if is_known else (shape[0], 1), *dtypes.FLOATS)
    planes = {"codes": codes, "scales": lambda: _for_rows(scales.read(), shape[0])}
    return _entry(format, shape, scales, planes)


def nvfp4_entry(codes: Stored, scales: Stored, outer: Stored, *, divides: bool) -> Entry:
    """`outer` is the tensor's scale or, with `divides`, its reciprocal."""
    rows, pairs = matrix_shape(codes)
    layout = Layout.of(Encoding.of(NVFP4, {}), shape := (rows, 2 * pairs))
    codes.expect((rows, pairs), CODE_DTYPES[NVFP4])
    scales.expect(layout.planes["scales"].shape, E4M3)
    outer.expect(outer.shape if outer.shape in _SCALAR else (1,), *dtypes.FLOATS)

    def row_scales() -> HostArray:
        stored = _for_rows(outer.read(), rows)
        return reciprocal(stored) if divides else stored

    planes = {"codes": codes.read, "scales": scales.read, "row_scales": row_scales}
    return _entry(NVFP4, shape, scales, planes)


def _for_rows(scales: HostArray, rows: int) -> HostArray:
    return np.broadcast_to(scales.reshape(-1), rows).astype(np.float32)


def _entry(
    format: str, shape: tuple[int, int], scales: Stored, planes: dict[str, Callable[[], HostArray]]
) -> Entry:
    def read() -> QuantizedTensor:
        return QuantizedTensor.from_planes(format, shape, {n: each() for n, each in planes.items()})

    return Entry(shape, "float32", read, scales.source.path, Encoding.of(format, {}))


def reciprocal(scales: HostArray) -> HostArray:
    with np.errstate(divide="ignore", over="ignore"):
        return np.float32(1) / scales


def obstacle(w: QuantizedTensor) -> str | None:
    if w.format == NVFP4 and np.unique(w.planes["row_scales"]).size > 1:
        return "its rows differ in their scale, and a file has one for the tensor"
    return None


def codes_and_scales(w: QuantizedTensor) -> tuple[HostArray, HostArray]:
    """In the dtypes that the files have."""
    codes = w.planes["codes"].view(dtypes.numpy_dtype(CODE_DTYPES[w.format]))
    scales = w.planes["scales"]
    return codes, scales.view(dtypes.numpy_dtype(E4M3)) if w.format == NVFP4 else scales


def tensor_scale(w: QuantizedTensor) -> HostArray:
    """The one scale of an nvfp4 matrix without an `obstacle`, as an array of one element."""
    return w.planes["row_scales"][:1] if w.shape[0] else np.ones(1, np.float32)
