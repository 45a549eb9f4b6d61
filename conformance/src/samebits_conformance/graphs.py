"""Runs a problem on a side stream, under CUDA graph capture (memory.stream).

The graph is captured with zeros as input. A kernel that ignored the current stream would either
break the capture or be missing from it, and so not see the real input on replay.
"""

import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import numpy as np

from samebits import arrays
from samebits.arrays import Array, HostArray
from samebits.backend import Backend, Place
from samebits_conformance.case import Problem, Violation
from samebits_conformance.execute import by_name, call, default_place, prepare, with_planes


class LibraryMissing(Exception):
    """The case cannot run here."""


def execute_in_graph(problem: Problem, backend: Backend) -> dict[str, HostArray]:
    assert problem.graph is not None
    if problem.graph not in backend.frameworks or not importlib.util.find_spec(problem.graph):
        raise LibraryMissing(f"needs {problem.graph}, installed and taken by the backend")
    library = importlib.import_module(problem.graph)
    place = Place(problem.graph, default_place(backend).device)
    late: list[tuple[HostArray, Array]] = []

    def put(values: HostArray, now: bool) -> Array:
        array = backend.alloc(arrays.extent(values), place)
        backend.upload(values if now else np.zeros_like(values), array)
        late.append((values, array))
        return array

    has_x = isinstance(problem.x, np.ndarray)
    x = put(problem.x, now=False) if isinstance(problem.x, np.ndarray) else None
    w = None if problem.w is None else with_planes(problem.w, lambda _, p: put(p, now=has_x))
    bias = None if problem.bias is None else put(problem.bias, now=False)
    problem = problem.with_arrays(lambda _, values: put(values, now=False))
    if problem.prepared:
        assert w is not None
        w = prepare(problem, w, backend)

    capture = _capture_torch if problem.graph == "torch" else _capture_cupy
    result, replay = capture(library, lambda: call(problem, backend, x, w, bias))
    for values, array in late:
        backend.upload(values, array)
    replay()
    results = by_name(result)
    if any(arrays.place(array) != place for array in results.values()):
        raise Violation(f"the result is not a {problem.graph} array on {place.device}")
    return {name: backend.download(array) for name, array in results.items()}


def _capture_torch(torch: Any, work: Callable[[], Any]) -> tuple[Any, Callable[[], None]]:
    work()  # Compiles.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = work()
    return result, graph.replay


def _capture_cupy(cupy: Any, work: Callable[[], Any]) -> tuple[Any, Callable[[], None]]:
    stream = cupy.cuda.Stream(non_blocking=True)
    cupy.cuda.Device().synchronize()
    with stream:
        work()  # Compiles, and leaves the memory that the capture needs in the stream's pool.
        stream.synchronize()
        stream.begin_capture()
        try:
            result = work()
        finally:
            graph = stream.end_capture()

    def replay() -> None:
        cupy.cuda.Device().synchronize()
        graph.launch(stream)
        stream.synchronize()

    return result, replay
