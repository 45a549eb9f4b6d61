"""Remembers the plans of calls on tensors, so that a like call skips the checks.

A step of training makes dozens of calls for each block, and the GPU would wait for those checks.
"""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

from torch import Tensor

from samebits import arrays
from samebits.backend import Backend
from samebits.formats.layout import Layout
from samebits.ops import shortcuts
from samebits.ops.call import Call

# Every length of prompt makes new ones, so the cache needs a bound.
_MOST_KEPT = 1024
_known: dict[Hashable, shortcuts.Shortcut | None] = {}


def run(
    checked: Callable[[], Tensor],
    op: str,
    backend: str | Backend | None,
    tensors: Mapping[str, Tensor],
    layout: Layout | None = None,
    **attributes: Any,
) -> Tensor:
    """`checked` makes the same call the usual way. With a `layout`, `tensors` are its planes."""
    kinds = [arrays.kind(each) for each in tensors.values()]
    key = op, backend, layout, *tensors, *kinds, *attributes.values()
    if known := _known.get(key):
        return known(tensors)
    result = checked()
    if all(kinds) and key not in _known:
        call, extents = Call(backend, tensors), {n: arrays.extent(t) for n, t in tensors.items()}
        request = call.request(op, extents if layout is None else {"w": layout}, **attributes)
        if len(_known) >= _MOST_KEPT:
            _known.clear()
        _known[key] = shortcuts.planned(call, request, tensors)
    return result
