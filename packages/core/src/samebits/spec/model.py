"""The spec as a whole, with its operations and its arithmetic. The attributes are the YAML keys."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from samebits.spec.format import Format
from samebits.spec.values import Rule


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
