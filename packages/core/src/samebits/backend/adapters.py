"""Adapts a version 1 backend to planners, and gives our backends the methods of version 1."""

from collections.abc import Mapping

from samebits import arrays
from samebits.arrays import Array, Extent, striding
from samebits.backend import signatures, tasks
from samebits.backend.interface import Backend, Version1
from samebits.backend.plans import Buffers, Plan, Table
from samebits.backend.request import PRODUCTS, Request
from samebits.backend.slots import dense_slots
from samebits.backend.tasks import BoundMatmul, Cast, Task
from samebits.errors import UnsupportedError

_METHODS = [name for name in vars(Version1) if not name.startswith("_")]


def table_of(backend: Backend) -> Table:
    """How core asks a backend of either version for plans. A wrapper may have its own."""
    if wrapped := getattr(backend, "_samebits_table", None):
        return wrapped
    return _OfVersion1(backend) if is_version_1(backend) else Table(backend)


def is_version_1(backend: Backend) -> bool:
    """A subclass of our backends inherits `api_version`, so an overridden method counts too."""
    usual = BothVersions if isinstance(backend, BothVersions) else Version1
    own = (getattr(getattr(backend, name), "__func__", None) for name in _METHODS)
    overrides = any(each is not getattr(usual, n) for each, n in zip(own, _METHODS, strict=True))
    return overrides or backend.api_version == 1


class _OfVersion1(Table):
    """Plans that call the methods of version 1. None is cached, since most hold their buffers."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def takes(self, request: Request) -> bool:
        if request.op not in tasks.OPERATIONS:
            return False
        work = tasks.from_request(request)
        if isinstance(work, Cast):
            return self._backend.supports_cast(work)
        # Without private buffers, the weight is used as it is stored.
        if work.op == "prepare":
            return bool(self._backend.private_buffers(work))
        return self._backend.supports(work)

    def plan(self, request: Request, inputs: Buffers, outputs: Buffers) -> Plan | None:
        backend, work = self._backend, tasks.from_request(request)
        if isinstance(work, Cast):
            return Plan(lambda _: backend.run_cast(work, inputs, outputs))
        if work.multiplies and "x" in inputs:
            return self._bound(work, inputs)
        if work.op == "prepare" and not backend.supports(work):
            return None
        private = workspace = backend.private_buffers(work)
        copies_x = work.op == "quantize" and not backend.reads_in_place(work, inputs["x"])
        if copies_x:
            workspace = {**private, "dense x": arrays.extent(inputs["x"])}

        # An input and an output may have the same name here, so `buffers` may lack one.
        def run(buffers: Buffers) -> None:
            if copies_x:
                arrays.copy(inputs["x"], buffers["dense x"])
            read = {"x": buffers["dense x"]} if copies_x else inputs
            backend.run(work, read, {**outputs, **{name: buffers[name] for name in private}})

        return Plan(run, prepared=private) if work.op == "prepare" else Plan(run, workspace)

    def _bound(self, matmul: Task, inputs: Buffers) -> Plan | None:
        assert matmul.activation is not None
        quantize = Task("quantize", matmul.activation, matmul.place, arrays.dtype(inputs["x"]))
        matrix = {**inputs, "x": striding.matrix_view(inputs["x"])}
        if (bound := self._backend.bind_matmul(quantize, matmul, matrix)) is None:
            return None
        size = bound.workspace_bytes
        return Plan(
            lambda each: bound.run(each["x"], each.get("bias"), each["out"], each.get("workspace")),
            {"workspace": Extent((size,), "uint8")} if size else {},
        )


class BothVersions(Backend):
    """Version 1's methods on top of planners, for programs that wrap or extend our backends."""

    api_version = 2
    _released_paths: Mapping[str, str] = {}
    """The names that version 1 has for some of the matmul's paths."""

    def _own_plan(self, work: Task | Cast, inputs: Buffers, outputs: Buffers) -> Plan | None:
        request = tasks.to_request(work, inputs, outputs)
        signatures.check_limits(request.op, request.operands, request.sizes, type(self))
        return Table(self).plan(request, inputs, outputs)

    def supports(self, task: Task) -> bool:
        return task.op in self.planners

    def supports_cast(self, cast: Cast) -> bool:
        return cast.name in self.planners

    def private_buffers(self, task: Task) -> Mapping[str, Extent]:
        """`run` allocates its own workspace."""
        if task.op != "prepare" or task.op not in self.planners:
            return {}
        plan = self._own_plan(task, dense_slots(task.layout.planes), {})
        return plan.prepared if plan else {}

    def reads_in_place(self, task: Task, x: Array) -> bool:
        return self._own_plan(task, {"x": x}, dense_slots(task.layout.planes)) is not None

    def run(self, task: Task | Cast, inputs: Buffers, outputs: Buffers) -> None:
        if (plan := self._own_plan(task, inputs, outputs)) is None:
            raise UnsupportedError(f"backend {self.name} does not support {task}")
        workspace = {name: self.alloc(each, task.place) for name, each in plan.workspace.items()}
        plan.run({**inputs, **outputs, **workspace})

    def bind_matmul(self, quantize: Task, matmul: Task, inputs: Buffers) -> BoundMatmul | None:
        out = Extent((inputs["x"].shape[0], matmul.layout.shape[0]), str(matmul.dtype))
        if (plan := self._own_plan(matmul, inputs, dense_slots({"out": out}))) is None:
            return None
        weight = {name: each for name, each in inputs.items() if name not in ("x", "bias")}

        def run(x: Array, bias: Array | None, out: Array, workspace: Array | None) -> None:
            plan.run({**weight, "x": x, "bias": bias, "out": out, "workspace": workspace})

        return BoundMatmul(sum(each.nbytes for each in plan.workspace.values()), run)

    def run_cast(self, cast: Cast, inputs: Buffers, outputs: Buffers) -> None:
        BothVersions.run(self, cast, inputs, outputs)

    def variants(self) -> Mapping[str, Backend]:
        names = self._released_paths
        return {
            names.get(path, path): self.forcing(path, *PRODUCTS) for path in self.paths("matmul")
        }
