"""What AWQ, GPTQ and compressed-tensors share: `int4_group` values in words of eight nibbles."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from samebits.arrays import HostArray, dtypes
from samebits.errors import ArgumentError
from samebits.files.checkpoint import PER_ROW, Checkpoint, Entry
from samebits.files.schemes.base import Packing, prefix_of
from samebits.files.stored import Stored
from samebits.formats.encoding import Encoding, find_format
from samebits.formats.layout import ceil_div
from samebits.ops.tensor import QuantizedTensor

FORMAT = "int4_group"
WORD = 8
MIDDLE = 8
"""The zero point of a symmetric weight."""


class Parts(NamedTuple):
    """A weight with one value per element of each array, and a row for each output."""

    codes: HostArray
    scales: HostArray
    zeros: HostArray
    g_idx: HostArray | None = None


def nibbles(packed: HostArray) -> HostArray:
    """Each row's nibbles, lowest first."""
    data = np.ascontiguousarray(packed).view(np.uint8)
    values = np.empty((len(data), 2 * data.shape[1]), np.uint8)
    values[:, 0::2], values[:, 1::2] = data & 15, data >> 4
    return values


def words(values: HostArray) -> HostArray:
    """The reverse, with zero nibbles to fill the last word."""
    values = np.pad(values, ((0, 0), (0, -values.shape[1] % WORD)))
    return np.ascontiguousarray(values[:, 0::2] | values[:, 1::2] << 4).view(np.int32)


def fitting_block(sizes: Iterable[int]) -> int | None:
    """The largest block size that divides all these sizes."""
    common, choices = math.gcd(*sizes), find_format(FORMAT).params["block_size"].choices
    return max((int(size) for size in choices if common % int(size) == 0), default=None)


def group_count(columns: int, group_size: int) -> int:
    return 1 if group_size == PER_ROW else ceil_div(columns, group_size)


def check_group_size(value: Any) -> int:
    if type(value) is not int or not (value == PER_ROW or (value > 0 and fitting_block([value]))):
        raise ArgumentError(f"group_size is {value!r}; expected a multiple of 32, or {PER_ROW}")
    return value


def check_bits(value: Any) -> None:
    if value != 4:
        raise ArgumentError(f"the config gives it {value!r} bits; samebits reads only 4")


def exactly(scales: HostArray, dtype: str) -> HostArray | None:
    """The same numbers in another dtype, if it has them all."""
    floats = scales.astype(np.float32)
    with np.errstate(over="ignore"):
        cast = floats.astype(dtypes.numpy_dtype(dtype))
    return cast if np.array_equal(cast.astype(np.float32), floats, equal_nan=True) else None


def regroup(parts: Parts, old: int, new: int) -> Parts:
    """The same values in groups of another size. Merged groups must have come from one."""
    columns, g_idx = parts.codes.shape[1], parts.g_idx
    old, new = (max(columns, 1) if size == PER_ROW else size for size in (old, new))
    in_order = np.arange(columns) // old
    if g_idx is not None and np.array_equal(g_idx, in_order):
        g_idx = None
    if g_idx is not None and old != new:
        order = np.argsort(g_idx, kind="stable")
        if not np.array_equal(g_idx[order], in_order):
            raise ArgumentError(f"its g_idx does not give each group {old} columns")
        g_idx = (np.argsort(order) // new).astype(np.int32)
    sources = np.arange(0, columns, new) // old
    scales, zeros = (np.take(array, sources, axis=1) for array in (parts.scales, parts.zeros))
    return Parts(parts.codes, scales, zeros, g_idx)


def entry(
    shape: tuple[int, int],
    group_size: int,
    parts: Callable[[], Parts],
    scales: Stored,
    others: Sequence[Stored | None],
) -> Entry:
    """Groups longer than the format's become several blocks with the same scale."""
    dtype, whole = scales.extent.dtype, shape[1] if group_size == PER_ROW else group_size
    choices = [str(name) for name in find_format(FORMAT).params["scale_dtype"].choices]
    if dtype not in choices:
        floats = scales.read()
        if not (fits := [name for name in choices if exactly(floats, name) is not None]):
            raise scales.fault(f"these {dtype} scales do not fit {' or '.join(choices)} exactly")
        dtype = fits[0]
    encoding = Encoding.of(FORMAT, {"block_size": fitting_block([whole]), "scale_dtype": dtype})

    def read() -> QuantizedTensor:
        found = regroup(parts(), group_size, encoding.params["block_size"])
        codes = words(found.codes).view(np.uint8)[:, : ceil_div(shape[1], 2)]
        planes = found._asdict() | {
            "codes": np.ascontiguousarray(codes),
            "scales": found.scales.astype(dtypes.numpy_dtype(dtype)),
        }
        return QuantizedTensor.from_planes(FORMAT, shape, planes, dtype=dtype, **encoding.params)

    size = sum(array.extent.nbytes for array in (scales, *others) if array is not None)
    return Entry(shape, dtype, read, scales.source.path, encoding, group_size, size)


def reorders(w: QuantizedTensor) -> bool:
    in_order = np.arange(w.shape[-1]) // w.params["block_size"]
    return not np.array_equal(w.planes.get("g_idx", in_order), in_order)


class Int4(Packing):
    formats: ClassVar[tuple[str, ...]] = (FORMAT,)
    short_groups: ClassVar[bool] = False
    has_g_idx: ClassVar[bool] = False
    scale_dtype: ClassVar[str | None] = "float16"
    """None where the layout keeps the weight's."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.group_size = self._common_group_size()

    def _common_group_size(self) -> int:
        """A config states one size, so differing or ragged groups are split until one fits."""
        entries = [e for e in self.quantized.values() if e.format == FORMAT]
        blocks = [e.encoding.params["block_size"] for e in entries if e.encoding]
        sizes = {e.group_size or block for e, block in zip(entries, blocks, strict=True)}
        widths = [] if self.short_groups else [e.shape[-1] for e in entries]
        if len(sizes) == 1 and not any(width % min(sizes) for width in widths):
            return min(sizes)
        return fitting_block([*blocks, *widths]) or fitting_block(blocks) or PER_ROW

    def obstacle(self, w: QuantizedTensor) -> str | None:
        if not self.has_g_idx and reorders(w):
            return f"its g_idx reorders the groups, and {self.name} has no g_idx"
        if self.scale_dtype and exactly(w.planes["scales"], self.scale_dtype) is None:
            return f"its scales do not all fit {self.scale_dtype}, which {self.name} stores"
        return None

    def pack(self, name: str, w: QuantizedTensor) -> dict[str, HostArray]:
        prefix, planes = prefix_of(name, w.shape), w.planes
        if not self.short_groups and w.shape[1] % self.group_size:
            raise ArgumentError(
                f"it has shape {w.shape}; {self.name} needs rows of whole groups, and no group "
                "size divides them"
            )
        scales = planes["scales"]
        scales = scales.astype(np.float32).astype(self.scale_dtype) if self.scale_dtype else scales
        codes = nibbles(planes["codes"])[:, : w.shape[1]]
        parts = Parts(codes, scales, planes["zeros"], planes.get("g_idx"))
        arrays = self.arrays(regroup(parts, w.params["block_size"], self.group_size))
        return {prefix + suffix: array for suffix, array in arrays.items()}

    def arrays(self, parts: Parts) -> dict[str, HostArray]:
        """By the last part of their names."""
        raise NotImplementedError

    def check_words(self, parts: Parts, *axes: int) -> None:
        if any(parts.codes.shape[axis] % WORD for axis in axes):
            which = " and ".join(("rows", "columns")[axis] for axis in axes)
            raise ArgumentError(
                f"it has shape {parts.codes.shape}; {self.name} needs {which} in multiples of "
                f"{WORD}"
            )
