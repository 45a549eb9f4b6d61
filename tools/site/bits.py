"""Where each bit of a plane comes from, as rows of bytes."""

import collections
from collections.abc import Iterator
from dataclasses import dataclass, replace

from samebits.formats.encoding import Encoding, Field


@dataclass(frozen=True)
class Cell:
    """`bits` bits of a field's value, from its bit `shift` up, stored from bit `position` up."""

    field: str
    position: int
    bits: int
    shift: int
    index: int | None
    """Which value of the record it is, or None if the record has only one."""
    step: int = 0
    """What each repeat of the row adds to `index`."""


@dataclass(frozen=True)
class Row:
    """`width` bytes from `byte` on, and after them more of the same kind: `repeats` in all."""

    byte: int
    width: int
    cells: tuple[Cell, ...]
    repeats: int = 1


def rows(encoding: Encoding, plane: str) -> list[Row]:
    """Of one record, or of one element if the plane has no records."""
    starts: dict[int, list[Cell]] = collections.defaultdict(list)
    for name, field in encoding.fields.items():
        if field.plane == plane:
            for byte, cell in _cells(name, field):
                starts[byte].append(cell)
    merged: list[Row] = []
    for byte, cells in sorted(starts.items()):
        cells.sort(key=lambda cell: -cell.position)
        row = Row(byte, max(cells[0].bits // 8, 1), tuple(cells))
        if merged and (longer := _continued(merged[-1], row)):
            merged[-1] = longer
        else:
            merged.append(row)
    return merged


def _cells(name: str, field: Field) -> Iterator[tuple[int, Cell]]:
    if not field.pieces:
        yield 0, Cell(name, 0, field.bits, 0, None)
    for piece in field.pieces:
        for value in range(piece.count):
            byte, position = piece.locate(value)
            index = piece.first + value if field.record_values > 1 else None
            yield byte, Cell(name, position, piece.bits, piece.shift, index)


def _continued(run: Row, row: Row) -> Row | None:
    """The run with one more repeat, if `row` is what that repeat would hold."""
    if len(run.cells) != len(row.cells):
        return None
    cells = []
    for first, cell in zip(run.cells, row.cells, strict=True):
        if first.index is None or cell.index is None:
            return None
        step = first.step if run.repeats > 1 else cell.index - first.index
        if step < 1 or cell != replace(first, index=first.index + step * run.repeats, step=0):
            return None
        cells.append(replace(first, step=step))
    return replace(run, cells=tuple(cells), repeats=run.repeats + 1)
