"""What the spec's files hold. The attributes are the YAML keys; docs/spec.md explains them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NewType, TypeAlias, get_args

import numpy as np

F32 = NewType("F32", float)
"""A float that the YAML gives as its f32 bit pattern."""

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
]
FIELD_NAMES: tuple[str, ...] = get_args(FieldName)


@dataclass(frozen=True)
class Rule:
    text: str
    cases: tuple[str, ...]
    differs: str | None = None
    """What the home library, or another that has the format, does otherwise."""


@dataclass(frozen=True)
class Param:
    choices: tuple[bool | int | str, ...]
    default: bool | int | str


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
    per: Literal["element", "block", "column", "outer_block", "tensor"] | None = None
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


@dataclass(frozen=True)
class Decoder:
    table: tuple[F32, ...] = ()
    """With `minifloat`, its levels."""
    minifloat: Minifloat | None = None
    divisor: int | None = None
    offset: int = 0
    scale: Literal["float", "ue8m0"] = "float"
    scale_floor_log2: int | None = None
    minimum: Literal["subtracted", "added"] = "subtracted"

    def __post_init__(self) -> None:
        if self.minifloat is not None:
            half = self.minifloat.magnitudes + (math.nan,) * self.minifloat.has_nan
            object.__setattr__(self, "table", (*half, *(-level for level in half)))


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


TENTH = float(np.float32(0.1))
"""The 0.1 of quantize.search."""


@dataclass(frozen=True)
class SearchEncoder:
    """Each trial moves the numerator of the inverse scale by so many tenths."""

    family: Literal["peak_search", "range_search"]
    first_tenth: int
    last_tenth: int

    @property
    def first_trial(self) -> float:
        """The first_tenth/10 of quantize.range_search, as an f32."""
        return float(np.float32(self.first_tenth / 10))


Encoder: TypeAlias = (
    CodebookEncoder
    | NearestEncoder
    | MinifloatEncoder
    | SymmetricEncoder
    | RangeEncoder
    | PeakEncoder
    | MinMaxEncoder
    | SearchEncoder
)
RecordEncoder: TypeAlias = PeakEncoder | MinMaxEncoder | SearchEncoder
"""Those that take each sub-block in element order, and fill whole records."""


@dataclass(frozen=True)
class Product:
    sum: Literal["blocks", "whole_row"]
    table_scale: int | None = None
    activation: str | None = None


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


@dataclass(frozen=True)
class Masking:
    extent: str
    fill: int | None = None


@dataclass(frozen=True)
class Operation:
    name: str
    title: str
    buffers: Mapping[str, Masking]
    rules: Mapping[str, Rule]


@dataclass(frozen=True)
class PrepareConstants:
    size_limit_percent: int
    size_limit_min_side: int


@dataclass(frozen=True)
class Prepare(Operation):
    constants: PrepareConstants


@dataclass(frozen=True)
class MatmulConstants:
    block_activation: str
    unit_elems: int
    slices: int
    factor_floor_log2: int
    whole_row_max_k: int

    @property
    def factor_floor(self) -> float:
        return 2.0**self.factor_floor_log2


@dataclass(frozen=True)
class Matmul(Operation):
    constants: MatmulConstants


@dataclass(frozen=True)
class Ue8m0Constants:
    bias_difference: int
    largest_exponent: int


@dataclass(frozen=True)
class AdjustUe8m0(Operation):
    constants: Ue8m0Constants


@dataclass(frozen=True)
class Arithmetic:
    block_floor_log2: int
    scale_floor_log2: int
    reciprocal_ceiling_log2: int
    reciprocal_prescale_log2: int
    search_floor_log2: int
    search_product_floor_log2: int
    search_ceiling_log2: int
    nan_bits: Mapping[Literal["float32", "float16", "bfloat16"], int]
    rules: Mapping[str, Rule]

    def nan(self, dtype: str) -> int:
        return next(bits for name, bits in self.nan_bits.items() if name == dtype)

    @property
    def block_floor(self) -> float:
        return 2.0**self.block_floor_log2

    @property
    def scale_floor(self) -> float:
        return 2.0**self.scale_floor_log2

    def scale_floor_of(self, format: Format) -> float:
        return 2.0 ** (format.decoder.scale_floor_log2 or self.scale_floor_log2)

    @property
    def reciprocal_ceiling(self) -> float:
        return 2.0**self.reciprocal_ceiling_log2

    @property
    def reciprocal_prescale(self) -> float:
        return 2.0**self.reciprocal_prescale_log2

    @property
    def search_floor(self) -> float:
        return 2.0**self.search_floor_log2

    @property
    def search_product_floor(self) -> float:
        return 2.0**self.search_product_floor_log2

    @property
    def search_ceiling(self) -> float:
        return 2.0**self.search_ceiling_log2


@dataclass(frozen=True, eq=False)
class Spec:
    arithmetic: Arithmetic
    formats: Mapping[str, Format]
    operations: Mapping[str, Operation]
    digest: str
    """SHA-256 of the YAML files."""

    @property
    def matmul(self) -> MatmulConstants:
        operation = self.operations["matmul"]
        assert isinstance(operation, Matmul)
        return operation.constants

    @property
    def prepare(self) -> PrepareConstants:
        operation = self.operations["prepare"]
        assert isinstance(operation, Prepare)
        return operation.constants

    @property
    def ue8m0(self) -> Ue8m0Constants:
        operation = self.operations["adjust_ue8m0_scale_for_half"]
        assert isinstance(operation, AdjustUe8m0)
        return operation.constants

    @property
    def casts(self) -> tuple[str, ...]:
        return tuple(
            name
            for name in self.operations
            if name not in ("quantize", "dequantize", "prepare", "matmul")
        )

    @property
    def rules(self) -> dict[str, Rule]:
        owners: list[Arithmetic | Format | Operation] = [self.arithmetic]
        owners += [*self.formats.values(), *self.operations.values()]
        return {name: rule for owner in owners for name, rule in owner.rules.items()}

    def fill(self, operation: str, buffer: str) -> int:
        """What a masked load of this buffer gives."""
        fill = self.operations[operation].buffers[buffer].fill
        assert fill is not None, f"{operation} only writes {buffer}"
        return fill

    def common_fill(self, *operations: str) -> int:
        """The same, for a kernel that masks all the inputs of these operations alike."""
        maskings = (m for name in operations for m in self.operations[name].buffers.values())
        (fill,) = {masking.fill for masking in maskings if masking.fill is not None}
        return fill
