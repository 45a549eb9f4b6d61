"""The base of our own backends, whose planners are the `@plans` functions of one package."""

import abc
import functools
import importlib
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from samebits.backend.adapters import BothVersions
from samebits.backend.plans import Buffers, Plan, Planner
from samebits.backend.request import Request
from samebits.backend.slots import Workspace

Run: TypeAlias = Callable[[Buffers], None]
_Function = TypeVar("_Function", bound=Callable[..., Any])


class _Entry(NamedTuple):
    function: Callable[..., Any]
    paths: Sequence[str] | Callable[[Any], Sequence[str]]


def plans(
    *operations: str, paths: Sequence[str] | Callable[[Any], Sequence[str]] = ()
) -> Callable[[_Function], _Function]:
    """Marks the function that plans these operations. Its backend's `_bind` calls it.

    `paths` names the kernel choices that conformance forces. It may be a function of the device.
    """

    def mark(function: _Function) -> _Function:
        vars(function)["entries"] = dict.fromkeys(operations, _Entry(function, paths))
        return function

    return mark


@functools.cache
def _collect(package: str) -> dict[str, _Entry]:
    found: dict[str, _Entry] = {}
    for each in pkgutil.iter_modules(importlib.import_module(package).__path__, f"{package}."):
        for value in vars(importlib.import_module(each.name)).values():
            if getattr(value, "__module__", None) == each.name:
                found |= getattr(value, "entries", {})
    return found


class CollectedBackend(BothVersions):
    _package: str

    @abc.abstractmethod
    def _bind(self, function: Callable[..., Any], request: Request, work: Workspace) -> Run | None:
        """Calls a marked function, and makes what it gives runnable."""

    def _default_device(self) -> Any:
        """The argument for `paths`, where that is a function."""

    @property
    def planners(self) -> Mapping[str, Planner]:  # type: ignore[override]
        entries = _collect(self._package).items()
        return {op: functools.partial(self._plan, entry.function) for op, entry in entries}

    def _plan(self, function: Callable[..., Any], request: Request) -> Plan | None:
        work = Workspace(joined=request.quantizes_x or request.folds_x)
        run = self._bind(function, request, work)
        return None if run is None else Plan(run, work.extents, work.prepared)

    def paths(self, op: str) -> Sequence[str]:
        paths = entry.paths if (entry := _collect(self._package).get(op)) else ()
        return paths(self._default_device()) if callable(paths) else paths
