"""From a weight's stored planes to its tiles and back, on the host, a chunk of rows at a time."""

import math
import os
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from samebits import spec
from samebits.arrays import HostArray, dtypes
from samebits.folding import narrowing, rows, tiles
from samebits.folding.tiling import COLUMNS, ROWS, RUN, Tiling, k_tiles, level_factor
from samebits.formats.encoding import Encoding
from samebits.formats.layout import Layout, ceil_div
from samebits.reference import decode, fields, floats

# A chunk's arrays stay in a core's cache, and NumPy's calls on them outlast the wait for the GIL.
_CHUNK_ELEMS = 1 << 19
_MOST_THREADS = 16
_E4M3_AS_F16 = floats.from_e4m3(np.arange(256, dtype=np.uint8)).astype(np.float16)


class Folded(NamedTuple):
    buffers: dict[str, HostArray]
    kept: dict[str, HostArray]
    """The stored planes that the tiles do not hold."""
    padding: HostArray
    """The stored codes past the end of each line."""


def fold(
    layout: Layout,
    planes: Mapping[str, HostArray],
    columns: HostArray | None,
    *,
    check: bool,
    amax: HostArray | None = None,
) -> Folded:
    """`amax` stands in for each row's own A, where the rows are parts of longer ones."""
    stored = _Stored(layout, planes, columns)
    tiling, (n, k), count = stored.tiling, layout.shape[-2:], math.prod(layout.shape[:-2])
    made = {name: np.zeros(*extent) for name, extent in tiling.extents((count, n, k)).items()}

    def fold_chunk(matrix: int, chunk: slice, codes: HostArray, largest: HostArray) -> None:
        span = range(matrix * n + chunk.start, matrix * n + chunk.stop)
        given = largest if amax is None else amax.ravel()[span.start : span.stop]
        made["rows"][matrix, chunk] = factors = stored.factors(span, given)
        held = {"code": codes, **stored.tile_fields(span, factors[:, :1])}
        if missing := -len(span) % ROWS:
            held = {name: np.pad(each, ((0, missing), (0, 0))) for name, each in held.items()}
        into = made["tiles"][matrix, :, chunk.start // ROWS : ceil_div(chunk.stop, ROWS)]
        tiles.pack(tiling, held, into)

    _measure(layout, stored, check, fold_chunk)
    extents = tiling.extents(layout.shape)
    buffers = {name: made[name].reshape(extent.shape) for name, extent in extents.items()}
    kept = {name: planes[name].copy() for name in _kept_planes(layout)}
    return Folded(narrowing.narrowed(layout, buffers), kept, stored.padding())


def row_amax(
    layout: Layout, planes: Mapping[str, HostArray], columns: HostArray | None, *, check: bool
) -> HostArray:
    """Each row's A."""
    return _measure(layout, _Stored(layout, planes, columns), check, lambda *_: None)


def _measure(
    layout: Layout, stored: "_Stored", check: bool, visit: Callable[..., None]
) -> HostArray:
    """Gives each row's A. `visit` gets each chunk with its codes, while they are in the cache."""
    (n, k), count = layout.shape[-2:], math.prod(layout.shape[:-2])
    amax = np.zeros((count, n), np.float32)
    run_amax = np.zeros((count, n, ceil_div(k, spec.load().fold.outlier_run)), np.float32)

    def measure_chunk(matrix: int, chunk: slice) -> None:
        span = range(matrix * n + chunk.start, matrix * n + chunk.stop)
        codes = stored.codes(span)
        found, largest = rows.amaxes(layout.encoding, stored.tiling, codes, stored.terms(span))
        run_amax[matrix, chunk], amax[matrix, chunk] = found[:, : run_amax.shape[2]], largest
        visit(matrix, chunk, codes, largest)

    _each_chunk(layout, measure_chunk)
    for matrix in range(count if check else 0):
        rows.check_outliers(run_amax[matrix], f"matrix {matrix} of w" if count > 1 else "w")
    return amax.reshape(layout.shape[:-1])


def unfold(layout: Layout, folded: Folded, columns: HostArray | None) -> dict[str, HostArray]:
    tiling, stored = Tiling.of(layout, folded.buffers["tiles"]), layout.encoding.fields
    (n, k), count = layout.shape[-2:], math.prod(layout.shape[:-2])
    stack = folded.buffers["tiles"].reshape(tiling.extents((count, n, k))["tiles"].shape)
    found = {
        name: np.empty((count, n, ceil_div(k, field.elems or 1)), dtypes.numpy_dtype(field.dtype))
        for name, field in stored.items()
        if field.plane not in folded.kept
    }

    def unfold_chunk(matrix: int, chunk: slice) -> None:
        held = tiles.unpack(
            tiling, stack[matrix, :, chunk.start // ROWS : ceil_div(chunk.stop, ROWS)]
        )
        if stored["code"].dtype == "int8":
            held["code"] ^= 0x80
        for name, into in found.items():
            repeats = ceil_div(stored[name].elems or 1, COLUMNS)
            values = held[name][: chunk.stop - chunk.start, ::repeats][:, : into.shape[2]]
            values = _as_stored(layout.encoding, name, values)
            order = columns if name == "code" and columns is not None else slice(None)
            into[matrix, chunk][:, order] = values.view(into.dtype)

    _each_chunk(layout, unfold_chunk)
    found["code"] = found["code"].reshape(layout.lines, layout.line_elems)
    if folded.padding.size:
        found["code"] = np.concatenate([found["code"], folded.padding], axis=1)
    planes = fields.pack(layout, found) | {name: each.copy() for name, each in folded.kept.items()}
    return {name: planes[name].reshape(extent.shape) for name, extent in layout.planes.items()}


def _as_held(encoding: Encoding, name: str, stored: HostArray) -> HostArray:
    """A field as the tiles hold it."""
    decoder = encoding.format.decoder
    if name == "scale" and decoder.scale == "e4m3":
        return _E4M3_AS_F16.take(stored)
    offset = decoder.sub_scale_offset if name == "sub_scale" else 0
    return stored - np.uint8(offset) if offset else stored


def _as_stored(encoding: Encoding, name: str, held: HostArray) -> HostArray:
    decoder = encoding.format.decoder
    if name == "scale" and decoder.scale == "e4m3":
        return held.astype(dtypes.numpy_dtype("float8_e4m3fn"))
    offset = decoder.sub_scale_offset if name == "sub_scale" else 0
    return held + np.int8(offset) if offset else held


def _kept_planes(layout: Layout) -> list[str]:
    held = {"code", *Tiling.of(layout).fields}
    return [field.plane for name, field in layout.encoding.fields.items() if name not in held]


def _each_chunk(layout: Layout, work: Callable[[int, slice], None]) -> None:
    n, k = layout.shape[-2:]
    height = ROWS * ceil_div(_CHUNK_ELEMS, ROWS * k_tiles(k) * COLUMNS)
    chunks = [
        (matrix, slice(start, min(start + height, n)))
        for matrix in range(math.prod(layout.shape[:-2]) * (k > 0))
        for start in range(0, n, height)
    ]

    def quietly(chunk: tuple[int, slice]) -> None:
        with np.errstate(all="ignore"):  # Overflow and NaN are part of the spec.
            work(*chunk)

    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
        list((pool.map if len(chunks) > 1 else map)(quietly, chunks))


class _Stored:
    """Reads rows of a stored weight, counted through all its matrices, as whole tiles."""

    def __init__(
        self, layout: Layout, planes: Mapping[str, HostArray], columns: HostArray | None
    ) -> None:
        self.tiling, self._layout, self._columns = Tiling.of(layout), layout, columns
        self._k, self._padded_k = layout.shape[-1], k_tiles(layout.shape[-1]) * COLUMNS
        self._code = layout.encoding.fields["code"]
        self._code_plane = planes[self._code.plane].ravel()
        names = layout.encoding.fields.keys() - {"code", "group"}
        self._fields = {name: fields.unpack_one(layout, planes, name) for name in names}
        with np.errstate(all="ignore"):
            scale = decode.sub_block_factor(layout, self._fields, "scale")
            self._terms = {"dw": scale * np.float32(level_factor(layout.encoding))}
            if "minimum" in names:
                self._terms["mw"] = decode.sub_block_factor(layout, self._fields, "minimum")
        if "zero_point" in names:
            self._terms["zero_point"] = self._fields["zero_point"]

    def _code_span(self, start: int, stop: int) -> HostArray:
        per_record, size = self._code.record_values, self._code.record_bytes or 1
        records = self._code_plane[start // per_record * size : ceil_div(stop, per_record) * size]
        return fields.values_of(self._code, records).ravel()[start % per_record :][: stop - start]

    def padding(self) -> HostArray:
        layout, (lines, pitch) = self._layout, self._layout.field_shape("code")
        if pitch == layout.line_elems:
            return np.empty((lines, 0), np.uint8)
        first = layout.line_elems // self._code.record_values * self._code.record_bytes
        last = self._code_plane.reshape(lines, -1 if lines else 0)[:, first:]
        values = fields.values_of(self._code, np.ascontiguousarray(last))
        return values[:, layout.line_elems - pitch :]

    def codes(self, span: range) -> HostArray:
        """Unsigned. A row's last code fills its last tile, since another could overflow there."""
        pitch = self._layout.row_codes
        codes = self._code_span(span.start * pitch, span.stop * pitch).reshape(len(span), pitch)
        codes = codes[:, : self._k] if self._columns is None else codes.take(self._columns, axis=1)
        codes = codes.view(np.uint8) ^ 0x80 if codes.dtype == np.int8 else codes
        if missing := self._padded_k - self._k:
            return np.pad(codes, ((0, 0), (0, missing)), "edge")
        return np.ascontiguousarray(codes)

    def _at(
        self, values: HostArray, elems: int | None, span: range, columns: HostArray
    ) -> HostArray:
        """A field's values at some columns of these rows. Past K, they are the last column's."""
        layout, row = self._layout, np.arange(span.start, span.stop)[:, None]
        columns = np.minimum(columns, self._k - 1)
        if layout.encoding.format.blocks.span == "flat":
            return values.take((row * self._k + columns) // layout.block_elems)
        matrix, row = np.divmod(row, layout.matrix_rows)
        line = matrix * layout.matrix_scale_rows + row // layout.encoding.format.blocks.rows
        return values[line.ravel() % len(values)].take(columns // (elems or self._k), axis=1)

    def terms(self, span: range) -> dict[str, HostArray]:
        """For `rows.amaxes`, by the longest pieces that lie in one run and one sub-block."""
        piece = 1 if self._layout.blocks_cross_rows else min(self.tiling.sub_block_elems, RUN)
        columns, elems = np.arange(0, self._padded_k, piece), self._layout.encoding.sub_block_elems
        return {name: self._at(each, elems, span, columns) for name, each in self._terms.items()}

    def factors(self, span: range, amax: HostArray) -> HostArray:
        """Each row's F and Dw, with fold.row_scale."""
        factors = rows.factors(self.tiling, amax)
        if (scales := self._fields.get("row_scale")) is not None:
            usable = factors[:, 0] != 0
            factors[usable, 0] *= scales[span.start : span.stop, 0][usable]
        return factors

    def tile_fields(self, span: range, factor: HostArray) -> dict[str, HostArray]:
        encoding, size = self._layout.encoding, self.tiling.sub_block_elems
        if "factor" not in self.tiling.fields:
            elems = {name: encoding.fields[name].elems or 1 for name in self.tiling.fields}
            starts = {
                name: np.arange(0, self._padded_k, min(e, COLUMNS)) for name, e in elems.items()
            }
            return {
                name: _as_held(encoding, name, self._at(self._fields[name], e, span, starts[name]))
                for name, e in elems.items()
            }
        held, columns = {}, np.arange(0, self._padded_k, size)
        if "phase" in self.tiling.fields:
            # A tile's first sub-block lacks `phase` columns, and one more sub-block follows.
            edges = np.arange(0, self._padded_k, COLUMNS)
            first = np.arange(span.start, span.stop)[:, None] * self._k + edges
            left = self._layout.block_elems - first % self._layout.block_elems
            held["phase"] = np.maximum(size - left, 0).astype(np.uint8)
            columns = (edges[:, None] + np.arange(0, COLUMNS + 1, size)).ravel()
        dw = self._at(self._terms["dw"], encoding.sub_block_elems, span, columns)
        if self.tiling.float_levels:
            return {"factor": rows.float_factor(dw, factor)}
        return held | {"factor": rows.fixed_point(dw, factor).astype(np.int16)}
