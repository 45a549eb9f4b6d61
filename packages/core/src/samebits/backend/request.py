"""One call of an operation, as a backend is asked to plan it."""

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from samebits import spec
from samebits.arrays import Place, striding
from samebits.backend import signatures
from samebits.backend.signatures import Described
from samebits.backend.slots import Slot, Workspace
from samebits.folding.tiling import Tiling
from samebits.formats.layout import Layout
from samebits.formats.slicing import Cut

PRODUCTS = ("matmul", "slice_sums")
FOLDED_PRODUCTS = ("folded_matmul", "folded_sums", "grouped_matmul")
FUSED_PRODUCTS = ("normed_matmul", "gated_matmul")
_BEFORE_FOLDING = ("x", "change", "weight", "sum", "up")
_REQUESTS_KEPT = 4096


@dataclass(frozen=True, eq=False)
class Request:
    """A call that has passed the checks of its signature. docs/backends.md names the buffers."""

    op: str
    place: Place
    operands: Mapping[str, Any]
    """The operands that were given, and the results: an `Extent`, or a `Layout` if quantized."""
    attributes: Mapping[str, Any]
    sizes: Mapping[str, Any]
    """The sizes that the signature names, such as K."""
    buffers: Mapping[str, Slot] = dataclasses.field(default_factory=dict)
    path: str | None = None
    """One of the backend's `paths` that it must take, whatever the shape."""

    @staticmethod
    def of(
        op: str, place: Place, operands: Mapping[str, Described], **attributes: Any
    ) -> "Request":
        """Checks a call. Equal calls give the same object, which is the key of the plan cache."""
        checked = signatures.check_attributes(spec.load().operations[op], attributes)
        return _bound(op, place, tuple(operands.items()), tuple(checked.items()))

    @property
    def layout(self) -> Layout:
        """The layout of the weight or, if there is none, of the first operand once quantized."""
        if "w" in self.operands:
            return self.operands["w"]
        return Layout.of(self.attributes["format"], next(iter(self.operands.values())).shape)

    @property
    def activation(self) -> Layout:
        """The layout of a matmul's x, once it is quantized."""
        return Layout.of(self.layout.encoding.activation, self.operands["x"].shape)

    @property
    def cut(self) -> Cut | None:
        """For slice_sums, the slices of K that the operands hold."""
        return Cut(**self.attributes) if "slices" in self.attributes else None

    @property
    def quantizes_x(self) -> bool:
        """Whether this is a matmul whose x is floats, which are dense. Otherwise x is planes."""
        return self.op in PRODUCTS and "x" in self.buffers

    @property
    def tokens(self) -> int:
        """The number of rows of x."""
        return striding.as_matrix(self.operands["x"].shape)[0]

    @property
    def tiling(self) -> Tiling:
        """What the tiles of the folded weight hold."""
        return Tiling.of(self.layout, self.buffers.get("tiles"))

    @property
    def folds_x(self) -> bool:
        """Whether this is a folded product whose x is floats. Otherwise x is folded already."""
        return self.op in (*FOLDED_PRODUCTS, *FUSED_PRODUCTS) and "x" in self.buffers

    def folding_x(self, work: Workspace) -> tuple["Request", "Request"]:
        """A folded product on floats as two requests: fold x into `work`, and multiply that.

        For a fused product, the first also has the attributes and the buffers that x is made from.
        """
        fold = Request.of("fold_activations", self.place, {"x": self.operands["x"]})
        fold, buffers = dataclasses.replace(fold, attributes=self.attributes), dict(self.buffers)
        names = spec.load().operations[fold.op].results
        planes = work.take({f"x.{name}": fold.operands[name] for name in names})
        own = {name: buffers.pop(name) for name in _BEFORE_FOLDING if name in buffers}
        own |= {name: planes[f"x.{name}"] for name in names}
        return fold.with_buffers(own), dataclasses.replace(self, buffers=buffers | planes)

    def with_buffers(self, more: Mapping[str, Slot]) -> "Request":
        return dataclasses.replace(self, buffers={**self.buffers, **more})

    def quantizing_x(self, work: Workspace) -> tuple["Request", "Request"]:
        """A matmul on floats as two requests: quantize x into `work`, and multiply those planes."""
        activation, buffers = self.activation, dict(self.buffers)
        planes = work.take({f"x.{name}": extent for name, extent in activation.planes.items()})
        quantize = Request.of(
            "quantize", self.place, {"x": self.operands["x"]}, format=activation.encoding
        )
        own = {name: planes[f"x.{name}"] for name in activation.planes}
        own["x"] = striding.reshape(buffers.pop("x"), activation.matrix)
        return quantize.with_buffers(own), dataclasses.replace(self, buffers=buffers | planes)


@functools.lru_cache(_REQUESTS_KEPT)
def _bound(op: str, place: Place, *pairs: tuple[tuple[str, Any], ...]) -> Request:
    operands, attributes = map(dict, pairs)
    sizes, results = signatures.bind(spec.load().operations[op], operands, attributes)
    return Request(op, place, operands | results, attributes, sizes)
