"""The YAML spec as frozen dataclasses. `load()` gives the one that this package ships."""

from samebits.spec.encoders import (
    TENTH,
    CodebookEncoder,
    CodeSearchEncoder,
    Encoder,
    MinifloatEncoder,
    MinMaxEncoder,
    NearestEncoder,
    PeakEncoder,
    RangeEncoder,
    RecordEncoder,
    ScaledMinifloatEncoder,
    SearchEncoder,
    Searching,
    SymmetricEncoder,
    TableSearchEncoder,
)
from samebits.spec.format import E4M3, FIELD_NAMES, Format, Minifloat, Piece, Plane, Product
from samebits.spec.loader import load, read
from samebits.spec.model import Arithmetic, ReadOnly, Spec, WholeModel
from samebits.spec.operation import Operation
from samebits.spec.values import F32, Rule

__all__ = [
    "E4M3",
    "F32",
    "FIELD_NAMES",
    "TENTH",
    "Arithmetic",
    "CodeSearchEncoder",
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
    "ReadOnly",
    "RecordEncoder",
    "Rule",
    "ScaledMinifloatEncoder",
    "SearchEncoder",
    "Searching",
    "Spec",
    "SymmetricEncoder",
    "TableSearchEncoder",
    "WholeModel",
    "load",
    "read",
]
