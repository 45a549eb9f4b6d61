"""The families of encoders, with the constants that a format gives each."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

import numpy as np

from samebits.spec.values import F32

TENTH = float(np.float32(0.1))
"""The 0.1 of quantize.search."""


@dataclass(frozen=True)
class CodebookEncoder:
    family: Literal["codebook"]
    thresholds: tuple[F32, ...]
    order: tuple[int, ...] = ()
    sign_code: int = 0


@dataclass(frozen=True)
class NearestEncoder:
    family: Literal["nearest"]


@dataclass(frozen=True)
class MinifloatEncoder:
    family: Literal["minifloat"]
    rounds_up_above: Mapping[Literal["floor", "even", "rceil", "ceil"], F32] = field(
        default_factory=dict, compare=False
    )
    """For ue8m0 scales: by scale rule, the significand of amax that still rounds down."""
    zero_block_scale: int = 0


@dataclass(frozen=True)
class ScaledMinifloatEncoder:
    family: Literal["scaled_minifloat"]


@dataclass(frozen=True)
class SymmetricEncoder:
    family: Literal["symmetric"]
    limit: int
    multiplier: Literal["limit/amax", "1/step", "(1/amax)*limit"]
    ties: Literal["even", "away"]
    stores: Literal["amax", "step"]
    zero_block_scale: int


@dataclass(frozen=True)
class RangeEncoder:
    family: Literal["range"]
    zero_block_code: int


@dataclass(frozen=True)
class PeakEncoder:
    family: Literal["peak"]


@dataclass(frozen=True)
class MinMaxEncoder:
    family: Literal["min_max"]


@dataclass(frozen=True)
class SearchEncoder:
    """Each trial moves the numerator of the inverse scale by so many tenths."""

    family: Literal["peak_search", "range_search"]
    first_tenth: int
    last_tenth: int
    error: Literal["squared", "absolute"] = "squared"
    """Of a range search."""

    @property
    def first_trial(self) -> float:
        """The first_tenth/10 of quantize.range_search, as an f32."""
        return float(np.float32(self.first_tenth / 10))


@dataclass(frozen=True)
class CodeSearchEncoder:
    family: Literal["code_search"]
    rounds: int
    floor_log2: int
    """In place of the search floor, for elements."""


@dataclass(frozen=True)
class TableSearchEncoder:
    family: Literal["table_search"]
    steps: int
    floor_log2: int
    """In place of the search floor, for elements."""


Searching: TypeAlias = SearchEncoder | CodeSearchEncoder | TableSearchEncoder
Encoder: TypeAlias = (
    CodebookEncoder
    | NearestEncoder
    | MinifloatEncoder
    | SymmetricEncoder
    | RangeEncoder
    | PeakEncoder
    | MinMaxEncoder
    | ScaledMinifloatEncoder
    | Searching
)
RecordEncoder: TypeAlias = PeakEncoder | MinMaxEncoder | Searching
"""Those that take each sub-block in element order, and fill whole records."""
