"""A layer's prepared weight, and how it passes through a graph.

An operator takes only tensors and numbers. So a weight goes as its buffers, which are inputs of the
graph, and as the number of its kind, a constant that all like layers share. A weight that is more
than tensors on the layer's device, as Vulkan's is, has a ticket on the host in place of buffers.
"""

import contextlib
import functools
import hashlib
import itertools
import secrets
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

import samebits as sb
from samebits import arrays
from samebits.arrays import dtypes
from samebits.backend import registry
from samebits.folding import narrowing
from samebits.formats.layout import Layout
from samebits.formats.slicing import Cut
from samebits.ops.call import Call
from samebits.ops.fold import FoldedActivations, FoldedWeight
from samebits.ops.folded import integer_sums
from samebits.torch import eager, folding, qlora, unfolding
from samebits.torch.folding import Fold

_Prepare = Callable[[str | None, torch.device], sb.PreparedWeight]
_TICKETED = 0
# A graph may be saved, and in another process its numbers must not name some other weight.
_tickets = itertools.count(secrets.randbits(62))
_templates: dict[int, sb.PreparedWeight] = {}
"""For each kind, a weight whose buffers have only names, for `find` to fill in."""
_in_use: "weakref.WeakValueDictionary[Hashable, Weight]" = weakref.WeakValueDictionary()
"""The weights that some layer or backward pass still holds, by their buffers."""


class Weight:
    """A prepared weight, for operands on `device`. Without `direct` they go through the host."""

    def __init__(
        self,
        prepared: sb.PreparedWeight,
        device: torch.device,
        direct: bool,
        kept: Mapping[str, Tensor] | None = None,
    ) -> None:
        """`kept` has what a gradient needs beside a folded weight's tiles, if those are tensors."""
        self.prepared, self.device, self._direct, self._kept = prepared, device, direct, kept

    def stored(self) -> sb.QuantizedTensor:
        return with_tensors(sb.unprepare(self.prepared), self.device)

    def floats(self, dtype: torch.dtype) -> Tensor:
        w: Any = self.prepared
        if self._kept is None:
            return as_tensor(sb.dequantize(w, dtype, backend=w._backend)).to(self.device)
        stored = unfolding.unfold(w, self._kept or _beside_tiles(w))
        return self._decode(w.layout, stored.planes, dtype, stored._groups)

    def _decode(
        self, layout: Layout, planes: Mapping[str, Tensor], dtype: torch.dtype, groups: Any = None
    ) -> Tensor:
        backend, name = self.prepared._backend, dtypes.name_of(dtype)

        def checked() -> Tensor:
            w = sb.QuantizedTensor(layout, name, planes, groups)
            return sb.dequantize(w, name, backend=backend)

        return eager.run(checked, "dequantize", backend, planes, layout, dtype=name).to(self.device)

    def linear(self, x: Tensor, bias: Tensor | None, exact: bool) -> Tensor:
        self.check_device(x)
        if not exact:
            bias = bias if bias is None else bias.to(x.dtype)
            with without_autocast(x):
                y = torch.nn.functional.linear(x, self.floats(x.dtype), bias)
            return y.detach()  # It may be a view, which autograd would not let change in place.
        if self._direct:
            return sb.matmul(x, self.prepared, bias)
        return sb.matmul(x.cpu(), self.prepared, bias if bias is None else bias.cpu()).to(x.device)

    def slice_sums(self, x: Tensor, cut: Cut) -> Tensor:
        self.check_device(x)
        sums = sb.slice_sums(self._reachable(x), self.prepared, **cut._asdict())
        return sums.to(x.device)

    def grouped(self, x: Tensor, experts: Tensor, bias: Tensor | None) -> Tensor:
        self.check_device(x)
        rows, experts = self._reachable(x), self._reachable(experts)
        bias = bias if bias is None else self._reachable(bias)
        return sb.grouped_matmul(rows, self.prepared, experts, bias).to(x.device)

    def integer_sums(self, x: FoldedActivations) -> Tensor:
        assert isinstance(self.prepared, FoldedWeight)
        planes = {name: self._reachable(plane) for name, plane in x.planes.items()}
        sums = integer_sums(FoldedActivations(x.shape, x.dtype, planes), self.prepared)
        return sums.to(self.device)

    def _reachable(self, operand: Tensor) -> Tensor:
        return operand if self._direct else operand.cpu()

    def check_device(self, x: Tensor) -> None:
        if x.device != self.device:
            raise sb.DeviceError(f"x is on {x.device}, and the layer on {self.device}")

    def input_grad(self, grad: Tensor) -> Tensor:
        if (planes := self._qlora_planes) is None:
            floats = self.floats(grad.dtype)
        else:
            floats, (n, k) = self._decode(planes.layout, planes(), grad.dtype), self.prepared.shape
            floats = floats if floats.shape == (n, k) else floats[:n, :k].contiguous()
        with without_autocast(grad):
            return grad @ floats

    @functools.cached_property
    def _qlora_planes(self) -> qlora.Planes | None:
        w: Any = self.prepared
        return qlora.Planes(w) if self._kept is not None and qlora.takes(w) else None


class Held(Weight):
    """With the `buffers` and `kind` by which `find` gets it back. It never changes."""

    joint: Any = None
    """If its tiles are a view of a `joining.Joint`, that, and in `index` its place there."""
    index = 0

    def __init__(self, prepare: _Prepare, backend: str | None, device: torch.device) -> None:
        if device.type == "meta":
            raise sb.DeviceError("device is meta; a quantized layer always has its values")
        if device.type in ("cuda", "xpu") and device.index is None:
            device = torch.device(device.type, torch.get_device_module(device).current_device())
        direct = runs_on(backend, device)
        prepared = prepare(backend, device if direct else torch.device("cpu"))
        self.buffers, kept = list(prepared._parts[0].values()), None
        if isinstance(prepared, FoldedWeight) and isinstance(self.buffers[0], Tensor):
            kept = {} if qlora.takes(prepared) else _beside_tiles(prepared)
            # Of a stack, `_parts` has single matrices.
            self.buffers = [*prepared._buffers.values(), *kept.values()]
        super().__init__(prepared, device, direct, kept)
        if prepared._groups is None and all(
            isinstance(each, Tensor) and each.device == device for each in self.buffers
        ):
            self.kind = _kind(prepared)
            _in_use[_key(self.buffers, self.kind)] = self
        else:
            ticket = torch.tensor([next(_tickets)], device="cpu")
            self.kind, self.buffers = _TICKETED, [ticket]
            # A backward pass may outlive the layer, and has only the ticket.
            own = vars(ticket)["weight"] = Weight(prepared, device, direct, kept)
            _in_use[_key(self.buffers, self.kind)] = own


def hold(
    w: sb.QuantizedTensor, fold: Fold | None, backend: str | None, device: torch.device
) -> Held:
    if fold is None:
        return Held(functools.partial(_prepare, w), backend, device)
    return Held(functools.partial(folding.fold, w, fold), backend, device)


def hold_tiles(
    like: Weight,
    buffers: Mapping[str, Any],
    backend: str | None,
    device: torch.device,
    n: int | None = None,
) -> Held:
    """As `folding.with_tiles`."""
    assert isinstance(like.prepared, FoldedWeight)
    return Held(functools.partial(folding.with_tiles, like.prepared, buffers, n), backend, device)


def buffers_alike(weights: Sequence[Weight]) -> tuple[list[Tensor], list[Tensor]]:
    """The tiles and the rows of folded matrices in one format, such that a tensor can hold each."""
    tiles, rows = ([as_tensor(w.prepared._parts[0][n]) for w in weights] for n in folding.BUFFERS)
    if len({each.shape[-1] for each in tiles}) > 1:
        alike = narrowing.alike(weights[0].prepared.layout, [*map(arrays.to_numpy, tiles)])
        tiles = [as_tensor(each).to(rows[0].device) for each in alike]
    return tiles, rows


def moved(weight: Weight, backend: str | None, device: torch.device) -> Held:
    if not isinstance(weight.prepared, FoldedWeight):
        return hold(weight.stored(), None, backend, device)
    tiles = {name: arrays.to_numpy(weight.prepared._buffers[name]) for name in folding.BUFFERS}
    return hold_tiles(weight, tiles, backend, device)


def find(buffers: Sequence[Tensor], kind: int) -> Weight:
    """The layer's own if these are its buffers, since that has its calls planned already."""
    if (weight := _in_use.get(_key(buffers, kind))) is not None:
        return weight
    if kind not in _templates:
        raise sb.ArgumentError(
            "the layer of this graph was moved, loaded or deleted, or is in another process"
        )
    template, kept = _templates[kind], None
    count = len(template._parts[0])
    if isinstance(template, FoldedWeight):
        names = () if qlora.takes(template) else template._kept
        kept = dict(zip(names, buffers[count:], strict=True))
    return Weight(_with_buffers(template, buffers[:count]), buffers[0].device, True, kept)


def _prepare(w: sb.QuantizedTensor, backend: str | None, device: torch.device) -> sb.PreparedWeight:
    """A format that has no matmul keeps its planes, to be decoded."""
    w = with_tensors(w, device)
    if w.layout.encoding.format.matmul:
        return sb.prepare(w, backend=backend)
    call = Call(backend, w.planes)
    planes = {name: call.clone(plane) for name, plane in w.planes.items()}
    return sb.PreparedWeight(w, call.backend, [planes], repacked=False)


def _beside_tiles(w: FoldedWeight) -> dict[str, Tensor]:
    """The stored planes that the tiles do not hold, copied to their device."""
    device = w._buffers["tiles"].device
    return {name: as_tensor(each).to(device) for name, each in w._kept.items()}


def _key(buffers: Sequence[Tensor], kind: int) -> Hashable:
    return int(buffers[0]) if kind == _TICKETED else (kind, *map(Tensor.data_ptr, buffers))


def _kind(prepared: sb.PreparedWeight) -> int:
    facts = sb.__version__, prepared.backend, prepared.device, prepared.layout.encoding
    text = " ".join(map(str, (*facts, prepared.shape))) + " folded" * prepared.folded
    kind = int.from_bytes(hashlib.sha256(text.encode()).digest()[:7]) + 1
    _templates.setdefault(kind, _with_buffers(prepared, [None] * len(prepared._parts[0])))
    return kind


def _with_buffers(like: sb.PreparedWeight, buffers: Sequence[Any]) -> sb.PreparedWeight:
    new = object.__new__(type(like))
    part = dict(zip(like._parts[0], buffers, strict=True))
    vars(new).update(vars(like), _parts=[part], _shortcuts={}, _entries={})
    if isinstance(like, FoldedWeight):
        vars(new).update(_buffers=part, _kept=dict.fromkeys(like._kept), _padding=None)
    return new


def without_autocast(operand: Tensor) -> contextlib.AbstractContextManager[Any]:
    """An operator's dtype must be that of its fake."""
    if torch.is_autocast_enabled(kind := operand.device.type):
        return torch.autocast(kind, enabled=False)
    return contextlib.nullcontext()


def runs_on(backend: str | None, device: torch.device) -> bool:
    """Whether the backend takes tensors of this device. Every backend takes the host's."""
    if backend is None or device.type == "cpu":
        return True
    return any(str(device) == found.id for found in registry.devices(registry.get_backend(backend)))


def as_tensor(array: Any) -> Tensor:
    if isinstance(array, Tensor):
        return array
    return arrays.from_numpy(arrays.to_numpy(array), "torch")


def with_tensors(w: sb.QuantizedTensor, device: torch.device) -> sb.QuantizedTensor:
    planes = {name: as_tensor(plane).to(device) for name, plane in w.planes.items()}
    return sb.QuantizedTensor(w.layout, w.dtype, planes, w._groups)
