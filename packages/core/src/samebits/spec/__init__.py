"""The YAML spec as frozen dataclasses. `load()` gives the one that this package ships."""

from samebits.spec.encoders import (
    TENTH,
    CodebookEncoder,
    Encoder,
    MinifloatEncoder,
    MinMaxEncoder,
    NearestEncoder,
    PeakEncoder,
    RangeEncoder,
    RecordEncoder,
    SearchEncoder,
    SymmetricEncoder,
)
from samebits.spec.format import FIELD_NAMES, Format, Minifloat, Piece, Plane, Product
from samebits.spec.loader import load, read
from samebits.spec.model import Arithmetic, Spec, WholeModel
from samebits.spec.operation import Operation
from samebits.spec.values import F32, Rule

__all__ = [
    "F32",
    "FIELD_NAMES",
    "TENTH",
    "Arithmetic",
    "CodebookEncoder",
    "Encoder",
    "Format",
    "MinMaxEncoder",
    "Minifloat",
    "MinifloatEncoder",
    "NearestEncoder",
    "Operation",
    "PeakEncoder",
    "Piece",
    "Plane",
    "Product",
    "RangeEncoder",
    "RecordEncoder",
    "Rule",
    "SearchEncoder",
    "Spec",
    "SymmetricEncoder",
    "WholeModel",
    "load",
    "read",
]
