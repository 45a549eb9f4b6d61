"""Reads and edits SPIR-V modules, as lists of instructions. The numbers are the standard's."""

import array
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

_HEADER_WORDS = 5

NAME, MEMBER_NAME, EXTENSION, EXT_INST, ENTRY_POINT, EXECUTION_MODE = 5, 6, 10, 12, 15, 16
CAPABILITY, TYPE_POINTER, FUNCTION, VARIABLE, DECORATE, MEMBER_DECORATE = 17, 32, 54, 59, 71, 72
F_CONVERT, F_NEGATE, F_ADD, F_SUB, F_MUL, F_DIV = 115, 127, 129, 131, 133, 136
VECTOR_TIMES_SCALAR, MATRIX_TIMES_SCALAR, DOT = 142, 143, 148
FLOAT_STEPS = (F_NEGATE, F_ADD, F_SUB, F_MUL, F_DIV, VECTOR_TIMES_SCALAR, MATRIX_TIMES_SCALAR)

SPEC_ID, NON_WRITABLE, BINDING, NO_CONTRACTION = 1, 24, 33, 42

# Each with the capability that it needs.
FLOAT_MODES = {"RoundingModeRTE": (4462, 4467), "SignedZeroInfNanPreserve": (4461, 4466)}


class Instruction(NamedTuple):
    opcode: int
    operands: tuple[int, ...]


class Module:
    def __init__(self, binary: bytes) -> None:
        words = array.array("I", binary)
        self._header, self.instructions, at = words[:_HEADER_WORDS], [], _HEADER_WORDS
        while at < len(words):
            length, opcode = divmod(words[at], 1 << 16)
            self.instructions.append(Instruction(opcode, tuple(words[at + 1 : at + length])))
            at += length

    def binary(self) -> bytes:
        words = self._header[:]
        for opcode, operands in self.instructions:
            words.extend(((len(operands) + 1) << 16 | opcode, *operands))
        return words.tobytes()

    def operands_of(self, opcode: int) -> Iterator[tuple[int, ...]]:
        return (each.operands for each in self.instructions if each.opcode == opcode)

    def decorated(self, decoration: int) -> dict[int, tuple[int, ...]]:
        """By id, the values of a decoration."""
        return {o[0]: o[2:] for o in self.operands_of(DECORATE) if o[1] == decoration}

    def insert(self, after: int, new: Iterable[Instruction]) -> None:
        """After the last instruction with that opcode, since a module's sections have an order."""
        last = max(i for i, each in enumerate(self.instructions) if each.opcode == after)
        self.instructions[last + 1 : last + 1] = new


def text_of(words: Sequence[int]) -> str:
    return array.array("I", words).tobytes().partition(b"\0")[0].decode()


def with_float_modes(binary: bytes, modes: Sequence[str]) -> bytes:
    """Asks for IEEE behaviour of f32. Not every device takes each mode, so loading adds them."""
    if not modes:
        return binary
    module, name = Module(binary), b"SPV_KHR_float_controls\0\0"
    (entry_point,) = (operands[1] for operands in module.operands_of(ENTRY_POINT))
    numbers = [FLOAT_MODES[mode] for mode in modes]
    needs = [Instruction(CAPABILITY, (capability,)) for _, capability in numbers]
    module.insert(CAPABILITY, [*needs, Instruction(EXTENSION, tuple(array.array("I", name)))])
    module.insert(
        ENTRY_POINT, (Instruction(EXECUTION_MODE, (entry_point, m, 32)) for m, _ in numbers)
    )
    return module.binary()
