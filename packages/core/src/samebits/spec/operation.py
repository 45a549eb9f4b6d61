"""What a file of spec/operations holds. The attributes are the YAML keys, as in docs/spec.md."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from samebits.spec.values import F32, Rule

LEADING = "..."
"""In a shape, any number of leading dimensions. They are the same wherever they stand."""


@dataclass(frozen=True)
class Result:
    shape: tuple[str | int, ...]
    """Each size is a name such as K or, in a result, an expression."""
    dtype: str | tuple[str, ...] = ()
    """One or several dtypes, `floats`, or the name of the operand or attribute that gives it."""
    forms: tuple[Literal["array", "planes", "prepared"], ...] = ("array",)


@dataclass(frozen=True, kw_only=True)
class Operand(Result):
    fill: int | float
    """What a masked load gives."""
    optional: bool = False
    scalar: bool = False
    """Whether an array of no dimensions stands for one of one element."""
    strided: bool = False
    """Whether a backend is offered the caller's strides. Otherwise it gets a dense array."""
    aligned: bool = False
    """Whether a backend may rely on its address being a multiple of 16."""


@dataclass(frozen=True)
class Attribute:
    """A scalar argument. A plan is made for its value."""

    type: Literal["int", "float", "bool", "dtype", "format", "range"]
    least: int | float | None = None
    most: int | float | None = None
    choices: tuple[int | str, ...] = ()
    optional: bool = False
    """Whether it may be None."""


@dataclass(frozen=True)
class Requirement:
    test: str
    otherwise: str
    """The error's message, with expressions in braces."""


@dataclass(frozen=True)
class Limit:
    size: str
    most: int | str
    reason: str
    backends: tuple[str, ...] = ()
    """Those that it binds, if not all."""
    sum: Literal["blocks", "whole_row"] | None = None
    """If given, it binds only weights that are summed so."""


@dataclass(frozen=True)
class Constant:
    text: str
    value: int | str | None = None
    log2: int | None = None
    """In place of `value`, for a float that is a power of two."""
    f32: F32 | None = None
    """In place of `value`, for another float, as its bits."""

    @property
    def number(self) -> int | float | str:
        return 2.0**self.log2 if self.log2 is not None else self.f32 or self.value or 0


@dataclass(frozen=True)
class Example:
    """A call that was worked out by hand. Arrays are flat, and take their shapes from `sizes`."""

    arguments: Mapping[str, tuple[int | float, ...] | bool | int | float | str]
    results: Mapping[str, tuple[int | float, ...]]
    sizes: Mapping[str, int]


@dataclass(frozen=True)
class Trials:
    """What conformance tries beyond the edges that it tries for every operation."""

    sizes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    attributes: Mapping[str, tuple[bool | int | float | str, ...]] = field(default_factory=dict)
    indices: Mapping[str, str] = field(default_factory=dict)
    """For an operand of integers, the size that they index. A few are drawn outside it."""
    mixes: tuple[Mapping[str, bool | int | float], ...] = ()
    """Sizes and attributes to change together."""
    examples: tuple[Example, ...] = ()


@dataclass(frozen=True, eq=False)
class Operation:
    name: str
    title: str
    operands: Mapping[str, Operand]
    rules: Mapping[str, Rule]
    function: str | None = None
    """Its public function, under `samebits`. Without one, only core asks for it."""
    inherits: str | None = None
    """The operation whose constants and limits hold here too."""
    attributes: Mapping[str, Attribute] = field(default_factory=dict)
    requires: tuple[Requirement, ...] = ()
    results: Mapping[str, Result] = field(default_factory=dict)
    mutates: tuple[str, ...] = ()
    constants: Mapping[str, Constant] = field(default_factory=dict)
    limits: tuple[Limit, ...] = ()
    trials: Trials = Trials()

    @property
    def namespace(self) -> str:
        """Such as `cast` or `nn`, for a public operation on plain arrays."""
        return (self.function or "").rpartition(".")[0]
