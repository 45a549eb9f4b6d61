"""A case, and the kinds of problem that it can build."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

import samebits as sb
from samebits import spec
from samebits.arrays import HostArray
from samebits.backend import Backend, Cut, Encoding
from samebits_conformance.source import Source

_ON_EVERY_VARIANT = (
    *("shape", "tail", "extremes", "empty", "huge", "cancelling"),
    *("slices", "slice_sums", "groups", "large_sums", "mixes", "pages", "window"),
)


@dataclass(frozen=True)
class Problem:
    """One call, with its operands on the host."""

    op: str
    """The name of an operation of the spec."""
    x: HostArray | sb.QuantizedTensor | sb.FoldedActivations | None = None
    w: sb.QuantizedTensor | None = None
    bias: HostArray | None = None
    encoding: Encoding | None = None
    """What quantize encodes to."""
    dtype: str | None = None
    """The dtype of a float result."""
    arguments: Mapping[str, Any] = field(default_factory=dict)
    """Those of an operation on plain arrays, by name. A grouped matmul has `experts` here."""
    view: str = "dense"
    """How the operands lie in memory: one of `views.VIEWS`."""
    prepared: bool = False
    cut: Cut | None = None
    """If it is given, a matmul is run as the slice_sums of these slices."""
    known: Mapping[str, HostArray] = field(default_factory=dict)
    """Results worked out without the reference, which must give them too."""
    repeat: tuple[Literal["x", "w"], int] | None = None
    """An operand whose rows are repeated on the device, and how often. The result repeats too."""
    graph: str | None = None
    """The library whose stream and graph capture the call runs under."""
    size_limited: bool = False
    """Whether prepare.size or fold.size applies."""
    folded: bool = False
    """Whether w is folded. The test for outliers is skipped, since it has cases of its own."""

    @staticmethod
    def of(op: str, arguments: Mapping[str, Any], **how: Any) -> "Problem":
        return Problem(op, arguments=arguments, **how)

    @property
    def operation(self) -> spec.Operation:
        return spec.load().operations[self.op]

    def with_arrays(self, move: Callable[[str, HostArray], Any]) -> "Problem":
        moved = {n: move(n, a) for n, a in self.arguments.items() if isinstance(a, np.ndarray)}
        return replace(self, arguments={**self.arguments, **moved})


@dataclass(frozen=True)
class Refusal:
    """A call that must raise `error`, mentioning `mentions`, before it launches anything."""

    error: type[sb.Error]
    mentions: str
    attempt: Callable[[Backend], object]


@dataclass(frozen=True)
class Program:
    """Many calls, such as a model's. Their buffers are used again and again, and have no guards."""

    inputs: Mapping[str, HostArray | sb.QuantizedTensor]
    run: Callable[[Backend], dict[str, HostArray]]
    """It raises `Violation` if two ways to one result differ."""


class Violation(Exception):
    """The backend broke a rule that no comparison of results would show."""


@dataclass(frozen=True)
class Case:
    name: str
    """operation:format:family:parameters. It seeds the inputs, so it never changes."""
    builder: Callable[[Source], Problem | Refusal | Program]

    def build(self) -> Problem | Refusal | Program:
        return self.builder(Source(self.name))

    @property
    def subject(self) -> str:
        """Such as `matmul:nf4` or `nn:rms_norm`."""
        return ":".join(self.name.split(":")[:2])

    @property
    def op(self) -> str:
        first, second = self.subject.split(":")
        return first if first in (*spec.load().operations, "model") else second

    @property
    def family(self) -> str:
        return self.name.split(":")[2]

    @property
    def needs_gpu(self) -> bool:
        return self.family in ("huge", "stream")

    @property
    def on_every_variant(self) -> bool:
        """Whether the case also runs on each path that the backend can force."""
        return self.family in _ON_EVERY_VARIANT or ":bias_once" in self.name


def case(
    op: str, encoding: Encoding, family: str, builder: Callable[..., Problem], **arguments: Any
) -> Case:
    """A case that calls `builder(source, encoding, **arguments)`, and is named after them."""
    parameters = parameters_text({**encoding.stated_params, **arguments})
    name = f"{op}:{encoding.format.name}:{family}:{parameters}"
    return Case(name, lambda source: builder(source, encoding, **arguments))


def case_without_format(
    subject: str, family: str, builder: Callable[..., Problem | Refusal], **arguments: Any
) -> Case:
    """A case that calls `builder(source, **arguments)`, and is named after them."""
    name = f"{subject}:{family}:{parameters_text(arguments)}"
    return Case(name, lambda source: builder(source, **arguments))


def parameters_text(parameters: Mapping[str, Any]) -> str:
    return ";".join(f"{name}={_text(value)}" for name, value in parameters.items())


def _text(value: Any) -> str:
    return "x".join(map(str, value)) or "scalar" if isinstance(value, tuple) else str(value)
