"""The spec as a whole, and its arithmetic. The attributes are the YAML keys."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Literal

from samebits.spec.format import Format
from samebits.spec.operation import Limit, Operation
from samebits.spec.values import F32, Rule


@dataclass(frozen=True)
class Arithmetic:
    block_floor_log2: int
    scale_floor_log2: int
    reciprocal_ceiling_log2: int
    reciprocal_prescale_log2: int
    search_floor_log2: int
    search_product_floor_log2: int
    search_ceiling_log2: int
    elems_limit_log2: int
    workspace_fill: int
    nan_bits: Mapping[Literal["float32", "float16", "bfloat16"], int]
    log2_e: F32
    ln_2: F32
    root_half: F32
    exp2_polynomial: tuple[F32, ...]
    log_polynomial: tuple[F32, ...]
    rules: Mapping[str, Rule]
    meanings: Mapping[str, str] = field(default_factory=dict)
    """Of the constants above, by the names that rules give them, which lack `_log2`."""
    notation: Mapping[str, str] = field(default_factory=dict)
    """What the functions and signs in the rules' formulas mean."""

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


@dataclass(frozen=True)
class WholeModel:
    rules: Mapping[str, Rule]


@dataclass(frozen=True)
class ReadOnly:
    formats: tuple[str, ...]
    targets: tuple[str, ...]
    """What loaders convert them to: the first that has `more_bits`, or else the last that fits."""
    more_bits: float
    """For each weight."""


@dataclass(frozen=True, eq=False)
class Spec:
    arithmetic: Arithmetic
    formats: Mapping[str, Format]
    operations: Mapping[str, Operation]
    model: WholeModel
    read_only: ReadOnly
    digest: str
    """SHA-256 of the YAML files."""

    def constants(self, operation: str) -> SimpleNamespace:
        """As attributes. A power of two also has its exponent, under its name and `_log2`."""
        return self._constants[operation]

    @functools.cached_property
    def _constants(self) -> dict[str, SimpleNamespace]:
        found = {name: SimpleNamespace() for name in self.operations}
        for name, values in found.items():
            for owner in self._lineage(name):
                for key, each in owner.constants.items():
                    setattr(values, key, each.number)
                    if each.log2 is not None:
                        setattr(values, f"{key}_log2", each.log2)
        return found

    def limits(self, operation: str) -> list[Limit]:
        return [limit for owner in self._lineage(operation) for limit in owner.limits]

    def _lineage(self, name: str) -> list[Operation]:
        own = self.operations[name]
        return [own] if own.inherits is None else [self.operations[own.inherits], own]

    @property
    def matmul(self) -> SimpleNamespace:
        return self.constants("matmul")

    @property
    def fold(self) -> SimpleNamespace:
        return self.constants("folded_matmul")

    @property
    def prepare(self) -> SimpleNamespace:
        return self.constants("prepare")

    @property
    def ue8m0(self) -> SimpleNamespace:
        return self.constants("adjust_ue8m0_scale_for_half")

    @property
    def casts(self) -> tuple[str, ...]:
        return tuple(name for name, each in self.operations.items() if each.namespace == "cast")

    @property
    def rules(self) -> dict[str, Rule]:
        owners: list[Arithmetic | Format | Operation | WholeModel] = [self.arithmetic]
        owners += [*self.formats.values(), *self.operations.values(), self.model]
        return {name: rule for owner in owners for name, rule in owner.rules.items()}

    def fill(self, operation: str, buffer: str) -> int | float:
        """What a masked load gives: of an operand, a plane such as `x.codes`, or the workspace."""
        if buffer == "workspace":
            return self.arithmetic.workspace_fill
        # Backends also name the buffers of w by what they hold.
        operand = "w" if buffer in ("weight", "planes", "tiles") else buffer.partition(".")[0]
        return self.operations[operation].operands[operand].fill

    def common_fill(self, *operations: str) -> int | float:
        """The same, for a kernel that masks all the inputs of these operations alike."""
        (fill,) = {each.fill for op in operations for each in self.operations[op].operands.values()}
        return fill
