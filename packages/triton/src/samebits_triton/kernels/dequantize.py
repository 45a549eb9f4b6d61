"""dequantize, for every format (dequantize.value).

A program takes ROWS lines by ELEMS elements, in runs of RUN. A run shares its scales, and is as
much as one thread stores at once. Scales that take work to read are read once per SPAN elements.
"""

import math

import triton
import triton.language as tl

from samebits import arrays
from samebits.backend import Request, Workspace
from samebits.backend.collected import plans
from samebits.formats import geometry
from samebits_triton import static, tables, tuning
from samebits_triton.kernels import fields, floats, lookups, scales, tiles
from samebits_triton.launch import Launch


@triton.jit
def _look_up(code: tl.tensor, FORMAT: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    entry = lookups.small_entries(PTX)
    table = entry * 0
    for i in tl.static_range(len(FORMAT.table_bits)):
        table = tl.where(entry == i, FORMAT.table_bits[i], table)
    return floats.from_bits(lookups.small(table, code, PTX))


@triton.jit
def _factor(
    planes: tl.tuple,
    sub_block: tl.tensor,
    mask: tl.tensor,
    FIELD: tl.constexpr,
    SUB_FIELD: tl.constexpr,
    SUB_OFFSET: tl.constexpr,
    FORMAT: tl.constexpr,
) -> tl.tensor:
    """The scale or the minimum of a sub-block: the block's, times the sub-block's if any."""
    if SUB_FIELD is None:
        return scales.read(fields.load(planes[0], sub_block, mask, FIELD), FORMAT)
    else:
        block = sub_block // (FIELD.elems // SUB_FIELD.elems)
        multiple = fields.load(planes[1], sub_block, mask, SUB_FIELD).to(tl.float32)
        if SUB_OFFSET != 0:
            multiple -= SUB_OFFSET
        return scales.read(fields.load(planes[0], block, mask, FIELD), FORMAT) * multiple


@triton.jit(do_not_specialize=["lines", "line_tiles", "line_sub_blocks", "matrix_programs"])
def dequantize(
    planes: static.Fields,
    levels: tl.tensor,
    out: tl.tensor,
    lines: tl.tensor,
    line_elems: tl.tensor,
    line_tiles: tl.tensor,
    line_sub_blocks: tl.tensor,
    line_codes: tl.tensor,
    matrix_programs: tl.tensor,
    FORMAT: tl.constexpr,
    ROWS: tl.constexpr,
    ELEMS: tl.constexpr,
    RUN: tl.constexpr,
    SPAN: tl.constexpr,
    WHOLE: tl.constexpr,
    RAGGED: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    """Where blocks have several rows, `lines` are those of one matrix."""
    program = tl.program_id(0)
    if FORMAT.block_rows > 1:
        matrix, program = (program // matrix_programs).to(tl.int64), program % matrix_programs
    line, first, count = tiles.stream_runs(
        program, lines, line_elems, line_tiles, ROWS, ELEMS, RUN, WHOLE
    )
    scale_row, span_first, span_count = line, first, count
    if SPAN > RUN:
        scale_row, span_first, span_count = tiles.stream_runs(
            program, lines, line_elems, line_tiles, ROWS, ELEMS, SPAN, WHOLE
        )
    if FORMAT.block_rows > 1:
        scale_row = matrix * tl.cdiv(lines, FORMAT.block_rows) + scale_row // FORMAT.block_rows
        line += matrix * lines
    step = tl.arange(0, RUN)[None, :]
    in_out = fields.exists(count, RUN, 1, RAGGED)
    code = fields.load_runs(
        planes.code, line * line_codes + first, count, RUN, RAGGED, FORMAT.code, PTX
    )

    sub_block, in_planes = (scale_row * line_sub_blocks)[:, None], span_count[:, None] > 0
    if FORMAT.group is not None:
        tl.static_assert(SPAN == RUN)
        group = tl.load(planes.group + first[:, None] + step, in_out, fields.FILL)
        # Core checked g_idx, but its memory is the caller's and may have changed since.
        sub_block, in_planes = sub_block + group, in_out & (group >= 0) & (group < line_sub_blocks)
    elif FORMAT.sub_block_elems > 0:
        sub_block += (span_first // FORMAT.sub_block_elems)[:, None]

    if FORMAT.large_table:
        level = tl.load(levels + code)
    elif len(FORMAT.table_bits) > 0:
        level = _look_up(code, FORMAT, PTX)
    elif FORMAT.zero_point is not None:
        zero_point = fields.load(planes.zero_point, sub_block, in_planes, FORMAT.zero_point)
        zero_point = tiles.repeat((zero_point & FORMAT.largest_code).to(tl.int32), SPAN // RUN)
        level = (code - zero_point).to(tl.float32)
    elif FORMAT.offset > 0:
        level = code.to(tl.float32) - FORMAT.offset
    else:
        level = code.to(tl.float32)
    if FORMAT.row_scale is not None:
        stored = fields.load(planes.scale, sub_block, in_planes, FORMAT.scale)
        row_scale = fields.load(planes.row_scale, scale_row[:, None], in_planes, FORMAT.row_scale)
        scale = scales.under_row_scale(stored, row_scale, FORMAT)
    elif FORMAT.nested_scale is None:
        both = (planes.scale, planes.sub_scale)
        OFFSET: tl.constexpr = FORMAT.sub_scale_offset
        scale = _factor(both, sub_block, in_planes, FORMAT.scale, FORMAT.sub_scale, OFFSET, FORMAT)
    else:
        stored = fields.load(planes.scale, sub_block, in_planes, FORMAT.scale)
        scale = scales.nested(stored, sub_block, in_planes, planes, levels, FORMAT)
    scale = tiles.repeat(scale, SPAN // RUN)
    if not FORMAT.has_divisor:
        value = level * scale
    else:
        value = (level * (scale * FORMAT.divisor_before)) * FORMAT.divisor_after
    if FORMAT.minimum is not None:
        minimums = (planes.minimum, planes.sub_minimum)
        minimum = _factor(
            minimums, sub_block, in_planes, FORMAT.minimum, FORMAT.sub_minimum, 0, FORMAT
        )
        minimum = tiles.repeat(minimum, SPAN // RUN)
        value = value + minimum if FORMAT.adds_minimum else value - minimum

    result = floats.downcast(value, out.dtype.element_ty, PTX)
    tl.store(out + (line * line_elems + first)[:, None] + step, result, in_out)


@plans("dequantize")
def plan(request: Request, work: Workspace, launch: Launch) -> None:
    buffers = request.buffers
    encoding = request.layout.encoding
    lines, line_elems, line_sub_blocks, line_codes = geometry.stored_lines(request.layout)
    matrices = lines // request.layout.matrix_rows if encoding.format.blocks.rows > 1 else 1
    lines //= matrices
    tile = tuning.stream_tile(lines, line_elems, tuning.RUN_ELEMS, False, launch.interpreted)
    alignment = math.gcd(arrays.address(buffers[encoding.fields["code"].plane]), 4)
    launch(
        dequantize,
        matrices * tile.programs,
        static.planes_of(encoding, buffers),
        tables.levels(encoding, request.place.device),
        buffers["out"],
        lines,
        line_elems,
        tile.line_tiles,
        line_sub_blocks,
        line_codes,
        tile.programs,
        FORMAT=static.format_of(encoding, alignment),
        ROWS=tile.rows,
        ELEMS=tile.elems,
        RUN=tuning.RUN_ELEMS,
        SPAN=tuning.scale_span(encoding),
        WHOLE=tile.whole,
        RAGGED=line_elems % tuning.RUN_ELEMS > 0,
        num_warps=tuning.STREAM_WARPS,
    )
