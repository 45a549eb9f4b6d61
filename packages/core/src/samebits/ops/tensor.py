"""Quantized tensors, as they are stored and as a backend has prepared them."""

import math
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from samebits import arrays
from samebits.arrays import Array, dtypes
from samebits.backend import Backend
from samebits.errors import ArgumentError, DTypeError
from samebits.formats import stacks
from samebits.formats.encoding import Encoding, find_format
from samebits.formats.groups import Groups
from samebits.formats.layout import Layout, check_shape
from samebits.formats.planes import check_plane, check_range
from samebits.ops.call import Call


class _IndexError(ArgumentError, IndexError):
    """An IndexError too, which is what ends a loop over a stack."""


class _Quantized:
    """What a stored and a prepared tensor both say about themselves."""

    def __init__(self, layout: Layout, dtype: str, groups: Groups | None) -> None:
        self.layout = layout
        self.dtype = dtype
        """The dtype of the floats that were quantized, and the default of `dequantize`."""
        self._groups = groups

    @property
    def format(self) -> str:
        return self.layout.encoding.format.name

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape

    @property
    def params(self) -> Mapping[str, Any]:
        return self.layout.encoding.params

    def __repr__(self) -> str:
        described = f"{self.layout.encoding}, shape={self.shape}, dtype={self.dtype}"
        return f"{type(self).__name__}({described})"

    def _entry_index(self, index: Any) -> int:
        stacks.check_entries(self.layout)
        try:
            return range(self.shape[0])[operator.index(index)]
        except TypeError:
            raise DTypeError(f"index is {index!r}; expected an integer") from None
        except IndexError:
            raise _IndexError(f"index is {index}; the stack has {self.shape[0]} entries") from None


class QuantizedTensor(_Quantized):
    """A tensor in a format's own bytes. Made by `quantize`, `from_planes` or `empty`."""

    def __init__(
        self,
        layout: Layout,
        dtype: str,
        planes: Mapping[str, Array],
        groups: Groups | None = None,
    ) -> None:
        super().__init__(layout, dtype, groups)
        self._planes = {name: planes[name] for name in layout.planes}
        self._shared_planes: Sequence[str] = ()
        """The planes that the other entries of a stack use too."""

    @property
    def planes(self) -> Mapping[str, Array]:
        return MappingProxyType(self._planes)

    @property
    def nbytes(self) -> int:
        return self.layout.nbytes

    def __getitem__(self, index: int) -> "QuantizedTensor":
        """One entry of a stack, such as an expert, sharing its memory."""
        layout, planes = stacks.entry(self.layout, self._planes, self._entry_index(index))
        entry = QuantizedTensor(layout, self.dtype, planes, self._groups)
        alone = self.shape[0] == 1
        entry._shared_planes = self._shared_planes if alone else stacks.shared_planes(self.layout)
        return entry

    @classmethod
    def from_planes(
        cls,
        format: str,
        shape: Sequence[int],
        planes: Mapping[str, Any],
        *,
        dtype: Any = "float32",
        **params: Any,
    ) -> "QuantizedTensor":
        """Wraps existing planes, sharing their memory. Only g_idx is copied.

        A plane is an array or a bytes-like object. It may be flat, or have its dimensions merged
        or padded with ones, or its rows cut into blocks; the result has the shapes of the spec. A
        plane of 8-bit floats may have their dtype.
        """
        found = find_format(format)
        if not isinstance(planes, Mapping):
            raise DTypeError(f"planes is a {type(planes).__name__}; expected a mapping by name")
        optional = {name for name, plane in found.planes.items() if plane.optional}
        given = {name: plane for name, plane in planes.items() if plane is not None}
        for name in given.keys() & found.planes.keys():
            dtype_param = found.planes[name].dtype
            if dtype_param in found.params and hasattr(given[name], "dtype"):
                params[dtype_param] = params.get(dtype_param) or given[name].dtype
            if found.planes[name].is_nested and params.get("nested") is None:
                params["nested"] = True
        encoding = Encoding.of(format, params, frozenset(optional & given.keys()))
        if given.keys() != encoding.planes.keys():
            names = [name for name in encoding.planes if name not in optional]
            names += [f"{name} (optional)" for name in sorted(optional)]
            raise ArgumentError(f"planes has {list(given)}; {encoding} has {', '.join(names)}")
        layout = Layout.of(encoding, check_shape(shape))
        checked = {name: check_plane(layout, name, plane) for name, plane in given.items()}

        # Kernels index with these values, so they are read once here and never trusted blindly.
        fields, groups = encoding.fields, None
        if "zero_point" in fields:
            check_range(checked, fields["zero_point"].plane, encoding.largest_code)
        if "group" in fields:
            plane = fields["group"].plane
            index = check_range(checked, plane, layout.line_blocks - 1)
            groups = Groups(index, layout.block_elems)
            if not isinstance(checked[plane], arrays.DeviceArray):
                # The order is worked out once, so the plane must not change under it.
                own = arrays.empty(*layout.planes[plane], arrays.place(checked[plane]))
                arrays.copy(checked[plane], own)
                checked[plane] = own
        return cls(layout, dtypes.float_name(dtype, "dtype"), checked, groups)

    @classmethod
    def empty(
        cls,
        format: str,
        shape: Sequence[int],
        *,
        dtype: Any = "float32",
        backend: str | Backend | None = None,
        device: Any = None,
        **params: Any,
    ) -> "QuantizedTensor":
        """Uninitialized planes for `quantize(..., out=)`: on the host, unless told otherwise."""
        layout = Layout.of(Encoding.of(format, params), check_shape(shape))
        name, call = dtypes.float_name(dtype, "dtype"), Call(backend, {}, device)
        return cls(layout, name, call.alloc_all(layout.planes))


class PreparedWeight(_Quantized):
    """A weight in one backend's private layout, on its device. Made by `prepare`; never saved."""

    folded = False
    """Whether `matmul` has the folded arithmetic with it."""
    _unnamed = False
    """Whether the caller left the choice of its backend open."""

    def __init__(
        self,
        weight: QuantizedTensor,
        backend: Backend,
        parts: Sequence[Mapping[str, Array]],
        repacked: bool,
    ) -> None:
        """`parts` has the buffers of each of `stacks.weights`."""
        super().__init__(weight.layout, weight.dtype, weight._groups)
        self._backend = backend
        self._parts = parts
        self._repacked = repacked
        self._shortcuts: dict[Hashable, Callable[[Any], Array]] = {}
        self._entries: dict[int, PreparedWeight] = {}
        # On the host, results keep the library that the weight came in, whatever the backend's.
        here, source = (arrays.place(next(iter(b.values()))) for b in (parts[0], weight.planes))
        self._home = source if here.device == source.device == arrays.HOST else here

    def __getitem__(self, index: int) -> "PreparedWeight":
        """One entry of a stack, such as an expert, sharing its memory."""
        first = self._entry_index(index)
        if first in self._entries:
            return self._entries[first]
        entry = object.__new__(type(self))
        vars(entry).update(vars(self), layout=Layout.of(self.layout.encoding, self.shape[1:]))
        entry._shortcuts, entry._entries = {}, {}
        entry._take_entry(self, first)
        return self._entries.setdefault(first, entry)  # So that it keeps its shortcuts.

    def _take_entry(self, stack: Any, index: int) -> None:
        """Narrows the buffers, which are still the stack's."""
        count = math.prod(self.shape[:-2])
        # An empty stack has one part of no rows.
        self._parts = stack._parts[index * count : (index + 1) * count] or stack._parts

    @property
    def backend(self) -> str:
        return self._backend.name

    @property
    def device(self) -> str:
        return self._home.device

    @property
    def nbytes(self) -> int:
        distinct = {id(buffer): buffer for part in self._parts for buffer in part.values()}
        return sum(arrays.extent(buffer).nbytes for buffer in distinct.values())

    def __reduce__(self) -> tuple[Any, ...]:
        raise ArgumentError(
            "a PreparedWeight cannot be saved or copied, since its layout is private to one "
            "version of one backend; use samebits.unprepare(weight)"
        )
