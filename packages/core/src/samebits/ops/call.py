"""Where one public call runs, and how its operands get there and its results back."""

import functools
import importlib
from collections.abc import Iterable, Mapping
from typing import Any

from samebits import arrays, spec
from samebits.arrays import HOST, Array, Extent, Place, striding
from samebits.backend import Backend, Buffers, Plan, Request, adapters, registry, signatures
from samebits.backend.plans import COPY, Composed
from samebits.backend.signatures import Described
from samebits.errors import DeviceError, UnsupportedError
from samebits.ops import recording

_REQUESTS_KEPT = 1024


class Call:
    """A backend and a place, chosen from the operands. Making one launches nothing."""

    def __init__(
        self, backend: str | Backend | None, operands: Mapping[str, Array], device: Any = None
    ) -> None:
        places = {name: arrays.place(operand) for name, operand in operands.items()}
        on_device = {name: place for name, place in places.items() if place.device != HOST}
        first = next(iter(on_device.values()), None)
        if any(place.device != first.device for place in on_device.values() if first):
            listed = ", ".join(f"{name} on {place.device}" for name, place in on_device.items())
            raise DeviceError(f"operands are on different devices: {listed}")

        wanted = (first and first.device) if device is None else _device_id(device)
        if backend is not None:
            self.backend = registry.get_backend(backend)
        elif first:
            operand = operands[next(iter(on_device))]
            own = operand.backend if isinstance(operand, arrays.DeviceArray) else None
            self.backend = own or registry.backend_for(first.device, first.framework)
        elif isinstance(wanted, int):
            self.backend = registry.best_backend()
        else:
            self.backend = registry.backend_for(wanted or HOST)
        chosen = self._find_device(wanted)
        if first and first.device != chosen:
            raise DeviceError(f"device is {device!r}, but the data is on {first.device}")
        for name, place in on_device.items():
            if place.framework not in self.backend.frameworks:
                raise DeviceError(
                    f"{name} is a {place.framework} array, which backend {self.backend.name} does "
                    "not take; move it with samebits.to_host"
                )
        self.place = first or Place(self.backend.frameworks[0], chosen)
        self.table = adapters.table_of(self.backend)

    def _find_device(self, device: int | str | None) -> str:
        ids = [found.id for found in registry.devices(self.backend)]
        if device is None:
            selected = arrays.current_gpu() if len(ids) > 1 else None
            return selected if selected in ids else ids[0]
        if isinstance(device, int) and 0 <= device < len(ids):
            return ids[device]
        if device in ids:
            return str(device)
        raise DeviceError(
            f"backend {self.backend.name} runs on {', '.join(ids)}, not on {device}; "
            "samebits.to_host and samebits.to_device move data"
        )

    def request(self, op: str, operands: Mapping[str, Described], **attributes: Any) -> Request:
        """Raises unless the operands and attributes fit the operation's signature and limits."""
        request = Request.of(op, self.place, operands, **attributes)
        _check_limits(request, self.table.kind)
        return request

    def require(self, *requests: Request) -> None:
        for request in requests:
            if not self.table.takes(request):
                raise self._unsupported(request)

    def _unsupported(self, request: Request) -> UnsupportedError:
        what = request.op
        if not spec.load().operations[what].namespace:
            what += f" for {request.layout.encoding} of shape {request.layout.shape}"
        return UnsupportedError(f"backend {self.backend.name} does not support {what}")

    def alloc(self, extent: Extent) -> Array:
        return (recording.current() or self.backend).alloc(extent, self.place)

    def alloc_all(self, extents: Mapping[str, Extent]) -> dict[str, Array]:
        return {name: self.alloc(extent) for name, extent in extents.items()}

    def plan(self, request: Request, inputs: Buffers, outputs: Buffers) -> Plan:
        if (plan := self.table.plan(request, inputs, outputs)) is None:
            raise self._unsupported(request)
        return plan

    def run(self, request: Request, inputs: Buffers, outputs: Buffers) -> None:
        """Runs a request with its workspace, unless it has nothing to write."""
        if all(0 in output.shape for output in outputs.values()):
            return
        if (plan := self.table.plan(request, inputs, outputs)) is None:
            inputs = self.dense_all(inputs)  # A backend may decline strides.
            plan = self.plan(request, inputs, outputs)
        _start(plan, {**inputs, **outputs, **self.alloc_all(plan.workspace)})

    def copy(self, source: Array, into: Array, columns: Array | None = None) -> None:
        """As `arrays.copy`, between arrays of the device."""
        chosen = {} if columns is None else {"columns": columns}
        _start(COPY, {"source": source, "out": into, **chosen})

    def _in_place(self, array: Array) -> Array | None:
        """The array as the backend can use it without a copy, if it can."""
        framework, device = arrays.place(array)
        if device != self.place.device:
            return None
        if framework in self.backend.frameworks:
            return array
        return arrays.to_numpy(array) if self.place == arrays.NUMPY else None

    def clone(self, array: Array) -> Array:
        """A dense copy on the device."""
        copy = self.alloc(arrays.extent(array))
        resident = self._in_place(array)
        if resident is None:
            self.backend.upload(arrays.to_numpy(array), copy)
        else:
            self.copy(resident, copy)
        return copy

    def resident(self, array: Array) -> Array:
        """The array on the device, copied only if it is not there."""
        resident = self._in_place(array)
        return self.clone(array) if resident is None else resident

    def dense(self, array: Array) -> Array:
        """The array on the device and dense, copied only if it must be."""
        resident = self.resident(array)
        return resident if striding.is_dense(resident) else self.clone(resident)

    def dense_all(self, buffers: Buffers) -> dict[str, Array]:
        return {name: self.dense(buffer) for name, buffer in buffers.items()}

    def matrix(self, array: Array) -> Array:
        """The array on the device as rows by columns, with its strides where that is possible."""
        resident = self.resident(array)
        matrix = striding.matrix_view(resident)
        return striding.matrix_view(self.clone(resident)) if matrix is None else matrix

    def target(self, extent: Extent, out: Array | None, inputs: Iterable[Array]) -> Array:
        """Where a kernel writes a result: `out` itself, if it can do so safely."""
        resident = None if out is None else self._in_place(out)
        if (
            resident is None
            or not striding.is_dense(resident)
            or any(striding.may_overlap(resident, source) for source in inputs)
        ):
            return self.alloc(extent)
        return resident

    def deliver(self, result: Array, out: Array | None, home: Place) -> Array:
        """Hands a result over, in `out` or else as an array that lives at `home`."""
        if out is None:
            if home.device != HOST or home == self.place:
                return result
            return arrays.from_numpy(self.backend.download(result), home.framework)
        resident = self._in_place(out)
        if resident is None:
            arrays.copy(self.backend.download(result), out)
        elif arrays.address(resident) != arrays.address(result):
            self.copy(result, resident)
        arrays.mark_written(out)
        return out


def _start(plan: Plan, buffers: Buffers) -> None:
    plan.run(buffers)
    if (active := recording.current()) is not None:
        # A backend records only plans that it has made itself.
        run = plan.run
        active.calls += run.calls(buffers) if isinstance(run, Composed) else [(plan, buffers)]


@functools.lru_cache(_REQUESTS_KEPT)
def _check_limits(request: Request, backend: type) -> None:
    signatures.check_limits(request.op, request.operands, request.sizes, backend)


def _device_id(device: Any) -> int | str:
    """Takes an index, an id, a torch device or a CuPy device. "cuda" is the selected GPU."""
    if isinstance(device, int):
        return device
    if isinstance(getattr(device, "id", None), int):
        return f"cuda:{device.id}"
    if str(device) == "xpu":
        return f"xpu:{importlib.import_module('torch').xpu.current_device()}"
    return arrays.current_gpu() if str(device) == "cuda" else str(device)
