"""A plane's bits as SVG. It goes inline, so that docs/assets/site.css colours it by theme."""

from collections.abc import Iterator
from html import escape

from samebits.formats.encoding import Encoding
from tools.site import bits

_MARGIN, _BIT, _RULER, _LINE, _PADDING, _GAP = 84, 54, 20, 14, 12, 4
_CHARACTER = 7.5
_WIDTH = _MARGIN + 8 * _BIT + 1


def plane(encoding: Encoding, name: str) -> str:
    shapes = [_text(0, _RULER / 2, ["byte \\ bit"], "ruler side")]
    shapes += [_text(_left(bit + 0.5), _RULER / 2, [str(bit)], "ruler") for bit in range(8)]
    top = _RULER
    for row in bits.rows(encoding, name):
        labels = [_label(encoding, row, cell) for cell in row.cells]
        side = list(_side(row))
        height = _LINE * max(map(len, (side, *labels))) + _PADDING
        shapes.append(_text(0, top + height / 2, side, "side"))
        for cell, label in zip(row.cells, labels, strict=True):
            width = min(cell.bits, 8)
            x, size = _left(cell.position + width), f'width="{width * _BIT}" height="{height}"'
            shapes.append(f'<rect class="{cell.field}" x="{x}" y="{top}" {size}/>')
            shapes.append(_text(x + width * _BIT / 2, top + height / 2, label, "label"))
        top += height + _GAP
    described = f'role="img" aria-label="The bits of the plane {escape(name)}"'
    svg = f'<svg viewBox="0 0 {_WIDTH} {top}" {described}>{"".join(shapes)}</svg>'
    return f'<div class="bits" data-search-exclude="true">{svg}</div>'


def _left(bit: float) -> float:
    """The highest bit is drawn first."""
    return _MARGIN + (8 - bit) * _BIT


def _text(x: float, middle: float, lines: list[str], kind: str) -> str:
    first = middle - _LINE * (len(lines) - 1) / 2
    return "".join(
        f'<text class="{kind}" x="{x:g}" y="{first + _LINE * at:g}">{escape(line)}</text>'
        for at, line in enumerate(lines)
    )


def _linear(start: int, step: int) -> str:
    term = "" if step == 0 else "j" if step == 1 else f"{step}j"
    return f"{start}+{term}" if start and term else term or str(start)


def _side(row: bits.Row) -> Iterator[str]:
    if row.repeats > 1:
        yield _linear(row.byte, row.width)
        yield f"j = 0…{row.repeats - 1}"
    else:
        yield f"{row.byte}…{row.byte + row.width - 1}" if row.width > 1 else str(row.byte)


def _label(encoding: Encoding, row: bits.Row, cell: bits.Cell) -> list[str]:
    field, minifloat = encoding.fields[cell.field], encoding.format.decoder.minifloat
    index = "" if cell.index is None else f"[{_linear(cell.index, cell.step)}]"
    fits = len(cell.field + index) * _CHARACTER <= min(cell.bits, 8) * _BIT
    lines = [cell.field + index] if fits else [cell.field, index]
    if cell.bits < field.bits:
        highest = cell.shift + cell.bits - 1
        lines.append(f"bits {highest}…{cell.shift}" if cell.bits > 1 else f"bit {highest}")
    elif cell.field == "code" and minifloat is not None:
        lines.append(f"s {'e' * minifloat.exponent_bits} {'m' * minifloat.mantissa_bits}")
    elif cell.bits >= 8:
        lines.append(f"{field.dtype}, little-endian" if row.width > 1 else field.dtype)
    return lines
