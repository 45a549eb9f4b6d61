"""Cases of prepare, each of which is undone by unprepare and compared with its input."""

from collections.abc import Iterator

from samebits import spec
from samebits.arrays import Shape
from samebits.backend import Encoding
from samebits_conformance.case import Case, Problem, case
from samebits_conformance.cases import building as b
from samebits_conformance.source import Source


def cases(format: spec.Format) -> Iterator[Case]:
    if format.matmul is None:
        return
    usual, op = b.default(format), "prepare"
    for encoding in b.decodings(format):
        size = b.block_of(encoding)
        for columns in b.widths(encoding, (size + 1, 2 * size)):
            yield case(op, encoding, "tail", _any_bits, shape=(3, columns))
        for order in ("ascending", "shuffled") if "group" in format.fields else ():
            yield case(op, encoding, "groups", _groups, shape=(5, 2 * size + 7), order=order)
    for shape in ((1, b.width(usual, 1)), (65, b.width(usual, 96))):
        yield case(op, usual, "tail", _any_bits, shape=shape)
    for view in ("offset", "every_second_row"):
        yield case(op, usual, "strides", _any_bits, shape=(3, b.width(usual, 46)), view=view)
    for stack in ((2, 3, b.width(usual, 46)), (2, 2, 3, b.width(usual, 64))):
        yield case(op, usual, "stacks", _any_bits, shape=stack)
    for shape in ((0, b.block_of(usual)), (3, 0)):
        yield case(op, usual, "empty", _any_bits, shape=shape)
    if usual.fields["code"].bits not in (4, 8):
        return
    yield case(op, usual, "size", within_size, shape=(576, b.width(usual, 576)))
    # One past the limit is where padding to whole tiles costs the most.
    side = spec.load().prepare.size_limit_min_side + 1
    for encoding in (b.decodings(format)[0], b.decodings(format)[-1]):
        yield case(op, encoding, "size", within_size, shape=(side, b.width(usual, side)))


def _any_bits(source: Source, encoding: Encoding, shape: Shape, view: str = "dense") -> Problem:
    return Problem("prepare", w=b.with_nan_scales(source, encoding, shape), view=view)


def _groups(source: Source, encoding: Encoding, shape: Shape, order: str) -> Problem:
    return Problem("prepare", w=b.grouped(source, encoding, shape, order))


def within_size(source: Source, encoding: Encoding, shape: Shape) -> Problem:
    return Problem("prepare", w=b.random_tensor(source, encoding, shape), size_limited=True)
