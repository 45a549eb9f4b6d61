"""The YAML spec as frozen dataclasses. `load()` gives the one that this package ships."""

from samebits.spec.loader import load, read
from samebits.spec.model import (
    FIELD_NAMES,
    TENTH,
    CodebookEncoder,
    Encoder,
    Format,
    MinifloatEncoder,
    MinMaxEncoder,
    NearestEncoder,
    Operation,
    PeakEncoder,
    Piece,
    Plane,
    RangeEncoder,
    Rule,
    SearchEncoder,
    Spec,
    SymmetricEncoder,
)

__all__ = [
    "FIELD_NAMES",
    "TENTH",
    "CodebookEncoder",
    "Encoder",
    "Format",
    "MinMaxEncoder",
    "MinifloatEncoder",
    "NearestEncoder",
    "Operation",
    "PeakEncoder",
    "Piece",
    "Plane",
    "RangeEncoder",
    "Rule",
    "SearchEncoder",
    "Spec",
    "SymmetricEncoder",
    "load",
    "read",
]
