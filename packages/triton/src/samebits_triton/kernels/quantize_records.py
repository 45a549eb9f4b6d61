"""quantize, for the families that search for the scales of sub-blocks, and fill whole records.

A program takes BLOCKS blocks, as a matrix with a row per sub-block.
"""

import triton
import triton.language as tl

from samebits.backend import Request
from samebits.formats import geometry
from samebits.formats.layout import ceil_div, power_of_two
from samebits_triton import static, tuning
from samebits_triton.kernels import fields, floats, searches
from samebits_triton.kernels.quantize_blocks import load_blocks
from samebits_triton.launch import Launch


@triton.jit
def _per_sub_block(per_block: tl.tensor, multiples: tl.tensor) -> tl.tensor:
    return tl.reshape(per_block[:, None] * multiples, (multiples.numel,))


@triton.jit
def _by_peak(values: tl.tensor, FORMAT: tl.constexpr) -> tl.tuple:
    """Each block's factor before it is rounded to its field, and its sub-blocks' multiples."""
    LOWEST: tl.constexpr = FORMAT.lowest_sub_scale
    peak = searches.peak_of(values)
    multiplier = tl.where(peak == 0.0, 0.0, floats.divide(LOWEST, peak))
    multiples = searches.rounded(multiplier[:, None] * values, LOWEST, FORMAT.highest_sub_scale)
    return tl.where(peak == 0.0, 0.0, floats.divide(1.0, multiplier)), multiples


@triton.jit
def _by_maximum(values: tl.tensor, FORMAT: tl.constexpr) -> tl.tuple:
    HIGHEST: tl.constexpr = FORMAT.highest_sub_scale
    most = tl.max(values, 1)
    multiplier = tl.where(most > 0.0, floats.divide(HIGHEST, most), 0.0)
    multiples = searches.rounded(multiplier[:, None] * values, 0, HIGHEST)
    return tl.where(most > 0.0, floats.divide(most, HIGHEST), 0.0), multiples


@triton.jit
def _codes(
    x: tl.tensor,
    peak: tl.tensor,
    best: tl.tensor,
    scale: tl.tensor,
    sub_scales: tl.tensor,
    FORMAT: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    """The codes under the stored scales. Where those give 0, the search's `best` levels stay."""
    TOP: tl.constexpr = FORMAT.largest_code - FORMAT.offset
    step = _per_sub_block(floats.round_to(scale, FORMAT.scale.dtype, PTX), sub_scales)[:, None]
    level = tl.where(
        step == 0.0, best, searches.rounded(floats.divide(x, step), -FORMAT.offset, TOP)
    )
    return tl.where(peak[:, None] == 0.0, 0.0, level + FORMAT.offset)


@triton.jit
def _reciprocal(value: tl.tensor) -> tl.tensor:
    return tl.where(value == 0.0, 0.0, floats.divide(1.0, value))


@triton.jit
def _by_table(x: tl.tensor, found: tl.tensor, FORMAT: tl.constexpr) -> tl.tuple:
    """The scale before it is rounded, the sub-scales and the codes of quantize.table_search."""
    LOWEST: tl.constexpr = FORMAT.lowest_sub_scale
    if FORMAT.sub_scale is None:
        scale, multiples = tl.reshape(found, (found.numel,)), tl.full(found.shape, 1.0, tl.float32)
    else:
        scale = floats.divide(searches.peak_of(found), LOWEST)
        multiples = _reciprocal(scale)[:, None] * found
        multiples = searches.rounded(multiples, LOWEST, FORMAT.highest_sub_scale)
    inverse = _reciprocal(_per_sub_block(scale, multiples))
    code, _ = searches.nearest_entry(inverse[:, None] * x, FORMAT)
    return scale, multiples + FORMAT.sub_scale_offset, code


@triton.jit
def _pack_factor(
    record: tl.tensor, factor: tl.tensor, finite: tl.tensor, FIELD: tl.constexpr, PTX: tl.constexpr
) -> tl.tensor:
    stored = floats.downcast_with_nan(factor, ~finite, FIELD.dtype, PTX)
    return fields.pack(record, fields.as_bits(stored)[:, None], FIELD)


@triton.jit
def _pack_integers(
    record: tl.tensor, values: tl.tensor, finite: tl.tensor, FIELD: tl.constexpr
) -> tl.tensor:
    return fields.pack(record, tl.where(finite[:, None], values, 0.0).to(tl.int32), FIELD)


@triton.jit(do_not_specialize=["blocks", "line_blocks"])
def quantize_records(
    x_ptr: tl.tensor,
    records: tl.tensor,
    blocks: tl.tensor,
    line_blocks: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    FORMAT: tl.constexpr,
    BLOCKS: tl.constexpr,
    RECORD_SLOTS: tl.constexpr,
    SCANS_IN_ORDER: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    """RECORD_SLOTS is the bytes of a record, rounded up to a power of two."""
    BLOCK: tl.constexpr = FORMAT.block_elems
    SUB_BLOCKS: tl.constexpr = BLOCK // FORMAT.sub_block_elems
    FAMILY: tl.constexpr = FORMAT.family
    block = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)
    exists, part = (block < blocks)[:, None], tl.arange(0, BLOCKS * SUB_BLOCKS)
    owner = tl.program_id(0).to(tl.int64) * BLOCKS + part // SUB_BLOCKS
    line = owner // line_blocks
    first = owner % line_blocks * BLOCK + part % SUB_BLOCKS * FORMAT.sub_block_elems
    count, strides = (owner < blocks).to(tl.int32), (row_stride, column_stride)
    x = load_blocks(x_ptr, line, first, count, strides, None, FORMAT.sub_block_elems, False)
    x = tl.reshape(floats.upcast(x), (BLOCKS, BLOCK))
    amax = floats.largest_magnitude(x, 1)
    finite = floats.is_finite(amax) & (amax <= searches.CEILING)

    x = tl.where(finite[:, None], searches.floored(x, FORMAT.element_floor), 0.0)
    x = tl.reshape(x, (BLOCKS * SUB_BLOCKS, FORMAT.sub_block_elems))
    peak = searches.peak_of(x)
    if FAMILY == "table_search":
        found, _ = searches.best_trial(x, peak, FORMAT, SCANS_IN_ORDER)
        scale, sub_scales, code = _by_table(x, tl.reshape(found, (BLOCKS, SUB_BLOCKS)), FORMAT)
    elif FAMILY == "range_search":
        found, low, best = searches.range_search(x, FORMAT, SCANS_IN_ORDER)
        scale, sub_scales = _by_maximum(tl.reshape(found, (BLOCKS, SUB_BLOCKS)), FORMAT)
        minimum, sub_minimums = _by_maximum(tl.reshape(-low, (BLOCKS, SUB_BLOCKS)), FORMAT)
        stored_minimum = floats.round_to(minimum, FORMAT.minimum.dtype, PTX)
        finite &= floats.is_finite(stored_minimum)
        shifted = x + _per_sub_block(stored_minimum, sub_minimums)[:, None]
        code = _codes(shifted, peak, best, scale, sub_scales, FORMAT, PTX)
    else:
        if FAMILY == "code_search":
            found, best = searches.code_search(x, peak, FORMAT, SCANS_IN_ORDER)
        else:
            found, inverse = searches.best_trial(x, peak, FORMAT, SCANS_IN_ORDER)
            best = searches.levels(x, inverse, tl.zeros_like(found), FORMAT)
        scale, sub_scales = _by_peak(tl.reshape(found, (BLOCKS, SUB_BLOCKS)), FORMAT)
        code = _codes(x, peak, best, scale, sub_scales, FORMAT, PTX)
        if FORMAT.sub_scale_offset != 0:
            sub_scales = tl.where(scale[:, None] == 0.0, 0.0, sub_scales + FORMAT.sub_scale_offset)
    code = tl.reshape(code, (BLOCKS, BLOCK))
    finite &= floats.is_finite(floats.round_to(scale, FORMAT.scale.dtype, PTX))

    record = _pack_integers(tl.zeros((BLOCKS, RECORD_SLOTS), tl.int32), code, finite, FORMAT.code)
    record = _pack_factor(record, scale, finite, FORMAT.scale, PTX)
    if FORMAT.sub_scale is not None:
        record = _pack_integers(record, sub_scales, finite, FORMAT.sub_scale)
    if FORMAT.minimum is not None:
        record = _pack_factor(record, minimum, finite, FORMAT.minimum, PTX)
        record = _pack_integers(record, sub_minimums, finite, FORMAT.sub_minimum)
    byte = tl.arange(0, RECORD_SLOTS)[None, :]
    start = records + block[:, None] * FORMAT.code.record_bytes
    tl.store(start + byte, record.to(tl.uint8), exists & (byte < FORMAT.code.record_bytes))


def plan(request: Request, launch: Launch) -> None:
    buffers = request.buffers
    layout, encoding, x = request.layout, request.layout.encoding, buffers["x"]
    lines, code, block = geometry.lines_of(layout, x), encoding.fields["code"], layout.block_elems
    blocks = layout.lines * layout.line_blocks
    tile_elems = tuning.RECORD_SUB_BLOCKS * (encoding.sub_block_elems or 1)
    if launch.interpreted:  # A search is thousands of steps, and each program pays for all.
        tile_elems = max(tile_elems, 8 * tuning.interpreted_tile_elems(blocks * block))
    launch(
        quantize_records,
        ceil_div(blocks * block, tile_elems),
        *(x, buffers[code.plane], blocks, lines.elems // block),
        *(lines.row_stride, lines.column_stride),
        FORMAT=static.format_of(encoding),
        BLOCKS=tile_elems // block,
        RECORD_SLOTS=power_of_two(code.record_bytes),
        SCANS_IN_ORDER=launch.interpreted,
        num_warps=tuning.STREAM_WARPS,
    )
