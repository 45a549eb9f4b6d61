"""A format with its parameters chosen: all that a kernel needs to know at compile time."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import numpy as np

from samebits import spec
from samebits.arrays import dtypes
from samebits.caching import unique
from samebits.errors import ArgumentError, UnsupportedError


@dataclass(frozen=True)
class Field:
    """One quantity of an encoding, such as its codes or its scales, and where it is stored."""

    plane: str
    dtype: str
    bits: int
    elems: int | None
    """Elements per value, or None where a value covers a whole row or tensor."""
    pieces: tuple[spec.Piece, ...] = ()
    """Empty where the plane's elements are the values."""
    record_values: int = 1
    record_bytes: int = 0


@dataclass(frozen=True, eq=False)
class Encoding:
    """Equal encodings are one object, so they compare and hash by identity."""

    format: spec.Format
    params: Mapping[str, Any]
    optional_planes: frozenset[str]

    @staticmethod
    def of(
        format: str, params: Mapping[str, Any], optional_planes: frozenset[str] = frozenset()
    ) -> "Encoding":
        """Validates a caller's format name and parameters, and fills in the defaults."""
        found = find_format(format)
        for name in params:
            if name not in found.params:
                known = ", ".join(found.params) or "none"
                raise ArgumentError(f"{format} has no parameter {name!r}; it has: {known}")
        chosen = tuple(_choose(found, name, params.get(name)) for name in found.params)
        return _intern(found, chosen, optional_planes)

    def __repr__(self) -> str:
        params = ", ".join(f"{name}={value!r}" for name, value in self.stated_params.items())
        return f"{self.format.name}({params})" if params else self.format.name

    def __reduce__(self) -> tuple[Any, ...]:
        return Encoding.of, (self.format.name, dict(self.params), self.optional_planes)

    @property
    def stated_params(self) -> dict[str, Any]:
        """The parameters, without the switches that are off."""
        return {name: value for name, value in self.params.items() if value is not False}

    @functools.cached_property
    def nested(self) -> "Encoding | None":
        """What the scales are quantized to, if they are."""
        nesting = self.format.nesting
        if nesting is None or not self.params["nested"]:
            return None
        return Encoding.of(nesting.format, {"block_size": nesting.block_size})

    @property
    def unnested(self) -> "Encoding":
        """The same encoding, with scales that are floats."""
        return (
            self
            if self.nested is None
            else Encoding.of(self.format.name, {**self.params, "nested": False})
        )

    @functools.cached_property
    def planes(self) -> Mapping[str, spec.Plane]:
        return {
            name: plane
            for name, plane in self.format.planes.items()
            if (not plane.optional or name in self.optional_planes)
            and (not plane.is_nested or self.nested is not None)
        }

    def plane_dtype(self, name: str) -> str:
        if self.nested is not None and name == self.format.fields["scale"].plane:
            return self.nested.fields["code"].dtype
        dtype = self.planes[name].dtype
        return str(self.params.get(dtype, dtype))

    @functools.cached_property
    def block_elems(self) -> int | None:
        """None where a block is a whole row or tensor."""
        size = self.format.blocks.size
        return size if isinstance(size, int) else self.params.get(size)

    @property
    def sub_block_elems(self) -> int | None:
        """The elements that share all their scales."""
        return self.format.blocks.sub_size or self.block_elems

    @functools.cached_property
    def fields(self) -> Mapping[str, Field]:
        elems: dict[str, int | None] = {"element": 1, "column": 1, "tensor": None, "row": None}
        elems["sub_block"] = self.sub_block_elems
        if self.nested is not None:
            elems["outer_block"] = (self.block_elems or 1) * (self.nested.block_elems or 1)
        fields: dict[str, Field] = {}
        for name, field in self.format.fields.items():
            plane = self.planes.get(field.plane)
            if plane is None:
                continue
            per = elems.get(field.per or plane.per or "block", self.block_elems)
            dtype = field.dtype or self.plane_dtype(field.plane)
            if plane.record is None:
                bits = 8 * dtypes.numpy_dtype(dtype).itemsize
                fields[name] = Field(field.plane, dtype, bits, per)
            else:
                assert per is not None
                bits = max(piece.shift + piece.bits for piece in field.pieces)
                values, size = plane.record.elements // per, plane.record.bytes
                fields[name] = Field(field.plane, dtype, bits, per, field.pieces, values, size)
        return fields

    @property
    def repacked_fields(self) -> dict[str, Field]:
        """The fields that a backend's prepare lays out anew. Core looks after the others."""
        kept = ("group", "nested_scale", "nested_offset")
        return {name: field for name, field in self.fields.items() if name not in kept}

    @property
    def scale_floor(self) -> float:
        return spec.load().arithmetic.scale_floor_of(self.format)

    @property
    def scale_carry(self) -> int:
        """Added to the bits of amax, it carries into the exponent if the scale rule rounds up."""
        encoder = self.format.encoder
        if not isinstance(encoder, spec.MinifloatEncoder) or not encoder.rounds_up_above:
            return 0
        bound = encoder.rounds_up_above[self.params["scale_rule"]]
        return round((2 - bound) * 2**23) - 1

    @property
    def largest_code(self) -> int:
        return (1 << self.fields["code"].bits) - 1

    @property
    def zero_code(self) -> int:
        """The code that pads a byte or a block: that of the level 0, or of the nearest to it."""
        table = self.format.decoder.table
        return int(np.nanargmin(np.abs(table))) if table else self.format.decoder.offset

    @property
    def encodes_records(self) -> bool:
        """Whether the encoder takes each sub-block in order, and fills whole records."""
        return isinstance(self.format.encoder, spec.RecordEncoder)

    @property
    def adds_minimum(self) -> bool:
        return self.format.decoder.minimum == "added"

    @property
    def sub_scale_range(self) -> tuple[int, int]:
        field = self.fields.get("sub_scale")
        if field is None:
            return 1, 1
        lowest = -(1 << field.bits - 1) if field.dtype == "int8" else 0
        lowest -= self.format.decoder.sub_scale_offset
        return lowest, lowest + (1 << field.bits) - 1

    @property
    def element_floor(self) -> float:
        """The magnitude below which a search reads an element as 0 (quantize.search_floors)."""
        own = getattr(self.format.encoder, "floor_log2", None)
        return spec.load().arithmetic.search_floor if own is None else 2.0**own

    @property
    def divisor_factors(self) -> tuple[float, float] | None:
        """For a decoder with a divisor: the factors before and after the product with the code."""
        divisor = self.format.decoder.divisor
        if divisor is None:
            return None
        headroom = 1 << divisor.bit_length()
        return 1 / headroom, headroom * _reciprocal(divisor)

    @property
    def product(self) -> spec.Product:
        if self.format.matmul is None:
            unless = ", unless it is prepared with fold=True" * self.format.folds
            raise UnsupportedError(
                f"a {self.format.name} tensor cannot be the weight of a matmul{unless}"
            )
        return self.format.matmul

    @property
    def integer_table(self) -> tuple[int, ...]:
        """The table's int8 image (matmul.table); empty without a table and its scale."""
        if (scale := self.format.table_scale) is None:
            return ()
        table = np.array(self.format.decoder.table, np.float32)
        return tuple(int(q) for q in np.rint(table * np.float32(scale)))

    @property
    def product_factor(self) -> float:
        """The f32(1/T) of matmul.table, the c of matmul.whole_row_output, or 1."""
        if self.product.sum == "whole_row":
            divisors = (e.format.decoder.divisor or 1 for e in (self, self.activation))
            return _reciprocal(next(divisors) * next(divisors))
        return _reciprocal(self.product.table_scale or 1)

    @property
    def terms_per_block(self) -> int:
        """How many sub-blocks of a weight one block of x spans, where they line up."""
        return max((self.activation.block_elems or 1) // (self.sub_block_elems or 1), 1)

    @functools.cached_property
    def activation(self) -> "Encoding":
        """What x is quantized to, for a weight of this encoding (matmul.activations)."""
        format = find_format(self.product.activation or spec.load().matmul.block_activation)
        if self.sub_block_elems is None:
            return Encoding.of(format.name, {})
        sizes = [int(size) for size in format.params["block_size"].choices]
        size = min(max(self.sub_block_elems, min(sizes)), max(sizes))
        return Encoding.of(format.name, {"block_size": size})


def find_format(name: str) -> spec.Format:
    formats = spec.load().formats
    if not isinstance(name, str) or name not in formats:
        raise ArgumentError(f"format is {name!r}; expected one of {', '.join(formats)}")
    return formats[name]


def _reciprocal(value: int) -> float:
    return float(np.float32(1) / np.float32(value))


def _choose(format: spec.Format, name: str, value: Any) -> int | str:
    param = format.params[name]
    if value is None:
        return param.default
    if name.endswith("dtype"):
        value = dtypes.float_name(value, name)
    if isinstance(value, np.generic):
        value = value.item()
    if type(value) is not type(param.default) or value not in param.choices:
        choices = ", ".join(map(str, param.choices))
        raise ArgumentError(f"{name} is {value!r}; {format.name} takes one of {choices}")
    return param.choices[param.choices.index(value)]


@unique
def _intern(
    format: spec.Format, chosen: tuple[int | str, ...], optional_planes: frozenset[str]
) -> Encoding:
    params = {
        name: value
        for (name, param), value in zip(format.params.items(), chosen, strict=True)
        if param.listed == "always" or value != param.default
    }
    return Encoding(format, MappingProxyType(params), optional_planes)
