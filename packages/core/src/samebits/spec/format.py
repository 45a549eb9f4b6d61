"""What a file of spec/formats holds. The attributes are the YAML keys, as in docs/spec.md."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, get_args

from samebits.spec.encoders import Encoder
from samebits.spec.values import F32, Rule

FieldName = Literal[
    "code",
    "scale",
    "sub_scale",
    "minimum",
    "sub_minimum",
    "zero_point",
    "sum",
    "group",
    "nested_scale",
    "nested_offset",
    "row_scale",
]
FIELD_NAMES: tuple[str, ...] = get_args(FieldName)


@dataclass(frozen=True)
class Param:
    choices: tuple[bool | int | str, ...]
    default: bool | int | str
    listed: Literal["always", "unless_default"] = "always"
    """Among a tensor's parameters, and so in what is saved."""


@dataclass(frozen=True)
class Blocks:
    span: Literal["flat", "row"]
    size: int | Literal["block_size", "row", "tensor"]
    tail: Literal["short", "padded", "refused"]
    sub_size: int | None = None
    rows: int = 1


@dataclass(frozen=True)
class Nesting:
    """What the scales are quantized to, where the parameter `nested` is true."""

    format: str
    block_size: int


@dataclass(frozen=True)
class Record:
    elements: int
    bytes: int


@dataclass(frozen=True)
class Plane:
    """One stored array: either a value `per` something, or bytes cut into records."""

    dtype: str
    per: Literal["element", "block", "row", "column", "outer_block", "tensor"] | None = None
    record: Record | None = None
    optional: bool = False

    @property
    def is_nested(self) -> bool:
        """Whether the plane exists only with nested scales."""
        return self.per in ("outer_block", "tensor")


@dataclass(frozen=True)
class Piece:
    """Where some bits of consecutive values lie in a record.

    The piece holds `bits` bits, from bit `shift` up, of the `count` values from `first` on. They
    come in runs of `run` values, which lie in consecutive bytes from `byte`. Successive runs take
    turns at the bit positions in `lanes`, and move on to the next bytes once those are used up.
    """

    byte: int
    count: int
    bits: int
    lanes: tuple[int, ...] = (0,)
    run: int = 1
    first: int = 0
    shift: int = 0

    @property
    def width(self) -> int:
        """The bytes that one value touches."""
        return max(self.bits // 8, 1)

    @property
    def nbytes(self) -> int:
        return self.count // len(self.lanes) * self.width

    @property
    def lane_step(self) -> int:
        return self.lanes[1] - self.lanes[0] if len(self.lanes) > 1 else 0

    def locate(self, index: int) -> tuple[int, int]:
        """The byte and the bit at which the piece's value `index` starts."""
        turn, step = divmod(index, self.run)
        cycle, lane = divmod(turn, len(self.lanes))
        return self.byte + (cycle * self.run + step) * self.width, self.lanes[lane]


@dataclass(frozen=True)
class Field:
    """A quantity of a format: a whole plane, or `pieces` of the plane's records."""

    plane: str
    dtype: str | None = None
    per: Literal["element", "sub_block", "block"] | None = None
    pieces: tuple[Piece, ...] = ()


@dataclass(frozen=True)
class Minifloat:
    """A sign, an exponent and a mantissa, with subnormals and without infinities."""

    exponent_bits: int
    mantissa_bits: int
    has_nan: bool = False
    """Whether the magnitude of all ones is NaN."""

    @property
    def sign_code(self) -> int:
        return 1 << self.exponent_bits + self.mantissa_bits

    @property
    def smallest_normal(self) -> float:
        return 2.0 ** (2 - (1 << self.exponent_bits - 1))

    @property
    def magnitudes(self) -> tuple[float, ...]:
        """The finite ones, by code."""
        steps = 1 << self.mantissa_bits
        parts = (divmod(code, steps) for code in range(self.sign_code - self.has_nan))
        return tuple(
            self.smallest_normal * ((1 + m / steps) * 2.0 ** (e - 1) if e else m / steps)
            for e, m in parts
        )

    @property
    def largest(self) -> float:
        return self.magnitudes[-1]

    @property
    def largest_log2(self) -> int:
        return math.frexp(self.largest)[1] - 1


E4M3 = Minifloat(4, 3, has_nan=True)


@dataclass(frozen=True)
class Decoder:
    table: tuple[F32, ...] = ()
    """With `minifloat` or `levels`, those levels."""
    levels: tuple[int, ...] = ()
    """A table of integers."""
    minifloat: Minifloat | None = None
    divisor: int | None = None
    offset: int = 0
    sub_scale_offset: int = 0
    scale: Literal["float", "ue8m0", "e4m3"] = "float"
    scale_floor_log2: int | None = None
    minimum: Literal["subtracted", "added"] = "subtracted"

    def __post_init__(self) -> None:
        if self.levels:
            object.__setattr__(self, "table", tuple(map(float, self.levels)))
        if self.minifloat is not None:
            half = self.minifloat.magnitudes + (math.nan,) * self.minifloat.has_nan
            object.__setattr__(self, "table", (*half, *(-level for level in half)))


@dataclass(frozen=True)
class Product:
    sum: Literal["blocks", "whole_row"]
    table_scale: int | None = None
    activation: str | None = None


@dataclass(frozen=True)
class Folding:
    least_level: float = 0.0
    """The `least_level` of fold.amax, or 0 for none."""
    table_scale: int | None = None
    """As a matmul's, for a format that has none."""


@dataclass(frozen=True, eq=False)
class Format:
    name: str
    title: str
    home: str
    blocks: Blocks
    planes: Mapping[str, Plane]
    fields: Mapping[FieldName, Field]
    rules: Mapping[str, Rule]
    params: Mapping[str, Param] = field(default_factory=dict)
    nesting: Nesting | None = None
    decoder: Decoder = Decoder()
    encoder: Encoder | None = None
    matmul: Product | None = None
    fold: Folding | None = None
    """A format with a matmul folds without this."""

    @property
    def folds(self) -> bool:
        return self.matmul is not None or self.fold is not None

    @property
    def table_scale(self) -> int | None:
        """What makes integers of the table's levels, if the products do."""
        given = self.matmul or self.fold
        return given.table_scale if given else None
