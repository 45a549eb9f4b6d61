"""The values that every kind of spec file may hold."""

from dataclasses import dataclass
from typing import NewType

F32 = NewType("F32", float)
"""A float that the YAML gives as its f32 bit pattern."""


@dataclass(frozen=True)
class Rule:
    text: str
    """Plain text, with a paragraph on each line. Formulas and names stand in backticks."""
    cases: tuple[str, ...]
    differs: str | None = None
    """What the home library, or another that has the format, does otherwise."""
    steps: tuple[str, ...] = ()
    """They follow the text, and are numbered from 1."""
