"""What a format must satisfy beyond the shape of its YAML."""

import itertools
from collections.abc import Iterator, Mapping

from samebits.errors import SpecError
from samebits.spec.encoders import (
    CodebookEncoder,
    CodeSearchEncoder,
    MinifloatEncoder,
    NearestEncoder,
    RecordEncoder,
    ScaledMinifloatEncoder,
    SearchEncoder,
    TableSearchEncoder,
)
from samebits.spec.format import FieldName, Format, Record
from samebits.spec.model import Arithmetic

_SMALLEST_NORMAL = 2.0**-126
# The families that write a minimum, and how a decoder must take it.
_MINIMUMS = {"min_max": "added", "range_search": "subtracted"}


def check_format(format: Format, arithmetic: Arithmetic, formats: Mapping[str, Format]) -> None:
    for problem in itertools.chain(
        _problems(format, arithmetic),
        _encoder_problems(format),
        _minimum_problems(format),
        _nesting_problems(format, formats),
        _scale_problems(format),
        _fold_problems(format),
    ):
        raise SpecError(f"formats/{format.name}.yaml: {problem}")


def _problems(format: Format, arithmetic: Arithmetic) -> Iterator[str]:
    if "code" not in format.fields or "scale" not in format.fields:
        yield "the fields code and scale are required"
    for name, param in format.params.items():
        if param.default not in param.choices:
            yield f"the default of {name} is not among its choices"
    for name, field in format.fields.items():
        if field.plane not in format.planes:
            yield f"field {name} lies in {field.plane}, which is not a plane"
        elif bool(field.pieces) != (format.planes[field.plane].record is not None):
            yield f"field {name} must have pieces exactly if its plane has records"
    for name, plane in format.planes.items():
        if (plane.per is None) == (plane.record is None):
            yield f"plane {name} needs either per or record"
        if plane.record is not None:
            yield from _record_problems(format, name, plane.record)
    for name in format.rules:
        if not name.startswith(f"{format.name}."):
            yield f"rule {name} must start with {format.name}."

    levels = [abs(level) for level in format.decoder.table if abs(level) > 0]
    if levels and min(levels) * arithmetic.scale_floor_of(format) < _SMALLEST_NORMAL:
        yield "the table's smallest level times the scale floor is subnormal"
    if format.blocks.rows > 1 and (format.blocks.span != "row" or format.matmul is not None):
        yield "blocks of several rows must have the span row, and have no matmul"


def _fold_problems(format: Format) -> Iterator[str]:
    minifloat = format.decoder.minifloat
    is_e4m3 = minifloat is not None and (minifloat.exponent_bits, minifloat.mantissa_bits) == (4, 3)
    table, scale = format.decoder.table, format.table_scale
    if format.folds and table and not (scale or (is_e4m3 and not format.matmul)):
        yield "a table folds only if it is E4M3, or has a table scale"
    if scale and (len(table) != 16 or max(map(abs, table)) * scale > 127):
        yield "a table scale needs 16 levels, which it keeps within 127"
    unfolded = {"row_scale" in format.fields, format.decoder.sub_scale_offset != 0}
    if format.matmul and (True in unfolded or _bits(format, "code") < 4):
        yield "row scales, offset sub-scales and codes of under 4 bits have only the folded matmul"


def _bits(format: Format, name: FieldName) -> int:
    return max((piece.shift + piece.bits for piece in format.fields[name].pieces), default=8)


def _scale_problems(format: Format) -> Iterator[str]:
    decoder, encoder = format.decoder, format.encoder
    row_scale = format.fields.get("row_scale")
    plane = row_scale and format.planes[row_scale.plane]
    if (plane and (plane.per, plane.dtype)) != (
        ("row", "float32") if decoder.scale == "e4m3" else None
    ):
        yield "E4M3 scales, and no others, need a float32 row_scale for each row"
    if encoder is not None and isinstance(encoder, ScaledMinifloatEncoder) != (
        decoder.scale == "e4m3" and decoder.minifloat is not None and format.blocks.size == 16
    ):
        yield "the family scaled_minifloat goes with blocks of 16 minifloats under E4M3 scales"
    if decoder.table and len(decoder.table) != 1 << _bits(format, "code"):
        yield "the table must have a level for each code"
    if isinstance(encoder, TableSearchEncoder) and (
        len(decoder.levels) != 16
        or list(decoder.levels) != sorted(set(decoder.levels))
        or decoder.levels[0] >= -encoder.steps
    ):
        yield "the family table_search needs 16 ascending levels, from below -steps"
    if isinstance(encoder, SearchEncoder | CodeSearchEncoder) and (
        decoder.table or "sub_scale" not in format.fields
    ):
        yield f"the family {encoder.family} needs sub-scales, and no table"


def _minimum_problems(format: Format) -> Iterator[str]:
    minimum, family = format.fields.get("minimum"), getattr(format.encoder, "family", None)
    # The matmul has no floor for a minimum, and an f16 needs none.
    if minimum is not None and (minimum.dtype or format.planes[minimum.plane].dtype) != "float16":
        yield "a minimum must be a float16"
    written = _MINIMUMS.get(family or "")
    if family is not None and written != (minimum and format.decoder.minimum):
        needed = f"a minimum that is {written}" if written else "a format without a minimum"
        yield f"the family {family} needs {needed}"


def _nesting_problems(format: Format, formats: Mapping[str, Format]) -> Iterator[str]:
    fields = {"nested_scale", "nested_offset"} <= format.fields.keys()
    if len({format.nesting is not None, "nested" in format.params, fields}) > 1:
        yield "nesting, the parameter nested and the two nested fields go together"
    if format.nesting is not None:
        nested = formats.get(format.nesting.format)
        if nested is None or not isinstance(nested.encoder, NearestEncoder):
            yield "the nesting must name a format of the family nearest"
        if format.blocks.span != "flat":
            yield "nesting needs the span flat"


def _encoder_problems(format: Format) -> Iterator[str]:
    table: list[float] = list(format.decoder.table)
    if isinstance(format.encoder, NearestEncoder) and (0 not in table or table != sorted(table)):
        yield "the family nearest needs an ascending table that holds 0"
    if isinstance(format.encoder, MinifloatEncoder):
        rules = format.params["scale_rule"].choices if "scale_rule" in format.params else ()
        if format.decoder.minifloat is None:
            yield "the family minifloat needs a decoder with a minifloat"
        if set(rules) != set(format.encoder.rounds_up_above) or bool(rules) != (
            format.decoder.scale == "ue8m0"
        ):
            yield "ue8m0 scales, and no others, need a bound for each choice of scale_rule"
    elif format.encoder is not None and (format.blocks.rows > 1 or format.decoder.scale == "ue8m0"):
        yield "only the family minifloat has blocks of several rows, or ue8m0 scales"
    if isinstance(format.encoder, RecordEncoder):
        records = [plane.record and plane.record.elements for plane in format.planes.values()]
        if records != [format.blocks.size] or format.blocks.tail != "refused":
            yield f"the family {format.encoder.family} needs whole blocks that are one record each"
    if isinstance(format.encoder, CodebookEncoder):
        thresholds = format.encoder.thresholds
        if list(thresholds) != sorted(set(thresholds)):
            yield "the thresholds must ascend"
        if (len(thresholds) + 1) * (2 if format.encoder.sign_code else 1) != len(
            format.decoder.table
        ):
            yield "the thresholds must separate the levels of the table"


def _record_problems(format: Format, plane: str, record: Record) -> Iterator[str]:
    """Pieces must tile a record exactly, or repacking it would lose or invent bits."""
    used: list[int] = []
    for name, field in format.fields.items():
        for piece in field.pieces if field.plane == plane else ():
            if piece.count % (piece.run * len(piece.lanes)):
                yield f"a piece of {name} must fill all its lanes"
            if any(b - a != piece.lane_step for a, b in itertools.pairwise(piece.lanes)):
                yield f"the lanes of a piece of {name} must be evenly spaced"
            if max(piece.lanes) + piece.bits > 8 * piece.width:
                yield f"a piece of {name} straddles a byte"
            for byte, bit in map(piece.locate, range(piece.count)):
                used += range(8 * byte + bit, 8 * byte + bit + piece.bits)
    if sorted(used) != list(range(8 * record.bytes)):
        yield f"the pieces must cover each bit of a record of {plane} exactly once"
