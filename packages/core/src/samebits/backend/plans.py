"""Plans, the planners that make them, and the cache that keeps them."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from samebits import arrays
from samebits.arrays import Array, Extent
from samebits.backend import composed
from samebits.backend.request import Request
from samebits.backend.slots import Slot, dense_slots

Buffers: TypeAlias = Mapping[str, Array]
# Every length of prompt makes a new plan, so the cache needs a bound.
_PLANS_KEPT = 4096
KEPT = "_samebits_plans"
"""The attribute of a backend that holds its cached plans."""


@dataclass(frozen=True)
class Plan:
    """A call whose every choice has been made."""

    run: Callable[[Buffers], None]
    """Takes arrays by the names of the request's buffers and of those below. Threads share it."""
    workspace: Mapping[str, Extent] = field(default_factory=dict)
    prepared: Mapping[str, Extent] = field(default_factory=dict)
    """The buffers that a plan of prepare fills. If none, a matmul gets the stored planes."""


COPY = Plan(lambda buffers: arrays.copy(buffers["source"], buffers["out"], buffers.get("columns")))
"""Copies between two arrays of one device, with any strides."""

Planner: TypeAlias = Callable[[Request], Plan | None]
"""A planner returns None to decline a request."""


@dataclass(frozen=True)
class Composed:
    """The `run` of a plan that is several others in turn."""

    plans: Sequence[tuple[Plan, Mapping[str, str]]]
    """Each plan, with a map from its own buffer names to those of the whole operation."""

    def calls(self, buffers: Buffers) -> list[tuple[Plan, Buffers]]:
        return [(plan, {own: buffers[n] for own, n in names.items()}) for plan, names in self.plans]

    def __call__(self, buffers: Buffers) -> None:
        for plan, own in self.calls(buffers):
            plan.run(own)


class Table:
    """A backend's planners, and the plans that they have made."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        if (kept := vars(backend).get(KEPT)) is None:
            kept = vars(backend).setdefault(KEPT, (frozenset(backend.planners), {}))
        self._operations: frozenset[str] = kept[0]
        self._plans: dict[Hashable, Plan | None] = kept[1]

    @property
    def kind(self) -> type:
        """The backend's class, which decides the limits of the spec that apply."""
        return type(self._backend)

    def takes(self, request: Request) -> bool:
        """Asked before any buffer is allocated. `plan` may still decline."""
        return request.op in self._operations or self._has_parts(request.op)

    def _has_parts(self, op: str) -> bool:
        return op in composed.RECIPES and self._operations.issuperset(composed.RECIPES[op].parts)

    def plan(self, request: Request, inputs: Buffers, outputs: Buffers) -> Plan | None:
        buffers = {**inputs, **outputs}
        key = request, *((name, *_in_memory(array)) for name, array in buffers.items())
        try:
            return self._plans[key]
        except KeyError:
            slots = {name: Slot.like(name, array) for name, array in buffers.items()}
        path = self._backend._forced_paths.get(request.op)
        whole = dataclasses.replace(request, buffers=slots, path=path)
        planner = self._backend.planners.get(request.op)
        if (plan := planner and planner(whole)) is None and self._has_parts(request.op):
            plan = self._compose(whole)
        if len(self._plans) >= _PLANS_KEPT:
            self._plans.clear()
        return self._plans.setdefault(key, plan)

    def _compose(self, request: Request) -> Plan | None:
        composed.RECIPES[request.op].fill(request, steps := composed.Steps(request))
        workspace, plans = steps.workspace, []
        slots = {**request.buffers, **dense_slots(workspace)}
        for step, names in steps.requests:
            if step.sizes.get("T") == 0:  # No backend plans a call that has nothing to do.
                continue
            if (plan := self.plan(step, {own: slots[n] for own, n in names.items()}, {})) is None:
                return None
            private = {own: f"{step.op}.{own}" for own in plan.workspace}
            workspace |= {private[own]: extent for own, extent in plan.workspace.items()}
            plans.append((plan, {**names, **private}))

        return Plan(Composed(plans), workspace)


def _in_memory(array: Array) -> tuple[Any, ...]:
    return *arrays.extent(array), arrays.strides(array), arrays.address(array) % arrays.ALIGNMENT
