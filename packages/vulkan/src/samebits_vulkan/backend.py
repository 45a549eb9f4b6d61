"""The backend interface, over either runtime."""

import abc
import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from samebits import ArgumentError, BackendUnavailableError
from samebits.backend import Buffers, Device, Extent, Place, Plan, Request, Slot, Workspace
from samebits.backend.collected import CollectedBackend, Run
from samebits.backend.request import FOLDED_PRODUCTS, PRODUCTS
from samebits_vulkan import lookups, self_check, tuning, windows
from samebits_vulkan.array import VulkanArray
from samebits_vulkan.capabilities import Capabilities
from samebits_vulkan.native import adapters, devices
from samebits_vulkan.runtime import Runtime


class ShaderBackend(CollectedBackend):
    """All but finding devices, which is what the two runtimes do differently."""

    frameworks = ("vulkan",)
    _package = "samebits_vulkan.planners"

    def __init__(self, matmul_path: str | None = None) -> None:
        if matmul_path is not None and matmul_path not in tuning.MATMUL_PATHS:
            paths = ", ".join(tuning.MATMUL_PATHS)
            raise ArgumentError(f"matmul_path is {matmul_path!r}; expected one of {paths}")
        products = (*PRODUCTS, *FOLDED_PRODUCTS, "normed_matmul")
        self._forced_paths = dict.fromkeys(products, matmul_path) if matmul_path else {}

    @abc.abstractmethod
    def _open(self, place: Place) -> Runtime:
        """The device's one runtime."""

    def _runtime(self, place: Place) -> Runtime:
        runtime = self._open(place)
        runtime.verdict.require(lambda: self_check.check(_Unchanged(self, runtime), runtime))
        return runtime

    def _check_folding(self, runtime: Runtime) -> None:
        """Apart from the rest, so that a program that folds nothing compiles none of it."""
        runtime.folded_verdict.require(
            lambda: self_check.check_folded(_Unchanged(self, runtime), runtime)
        )

    def _check_attention(self, runtime: Runtime) -> None:
        runtime.attention_verdict.require(
            lambda: self_check.check_attention(_Unchanged(self, runtime), runtime)
        )

    def notes(self, device: str) -> Sequence[str]:
        runtime = self._runtime(Place(self.frameworks[0], device))
        refusals = []
        for check in (self._check_folding, self._check_attention):
            try:
                check(runtime)
            except BackendUnavailableError as error:
                refusals.append(str(error))
        return [*runtime.notes, *refusals]

    def alloc(self, extent: Extent, place: Place) -> VulkanArray:
        runtime = self._runtime(place)
        return VulkanArray(self, runtime, runtime.allocate(extent.nbytes), extent)

    def _bind(self, function: Callable[..., Any], request: Request, work: Workspace) -> Run | None:
        runtime, constants = self._runtime(request.place), {}
        if request.op in ("fold_activations", "normed_matmul", *FOLDED_PRODUCTS):
            self._check_folding(runtime)
        if request.op == "paged_attention":
            self._check_attention(runtime)
        if content := lookups.of(request):
            extent = Extent((len(content),), "uint8")
            # A plan that held this backend would keep it from being freed.
            owner = _Unchanged(self, runtime)
            constants["lookup"] = VulkanArray(owner, runtime, runtime.constant(content), extent)
            request = request.with_buffers({"lookup": Slot.dense("lookup", extent)})
        if (launches := function(request, work, runtime.capabilities)) is None:
            return None

        def run(buffers: Buffers) -> None:
            given = {**buffers, **constants}
            runtime.launch([windows.placed(launch, given) for launch in launches])

        return run


class _Unchanged(ShaderBackend):
    """For the self-check, which a subclass should neither see nor alter."""

    def __init__(self, asking: ShaderBackend, runtime: Runtime) -> None:
        self.name, self._own = asking.name, runtime

    def probe(self) -> Sequence[Device]:
        return [Device(self._own.place.device, self.name)]

    def _open(self, place: Place) -> Runtime:
        return self._own


class VulkanBackend(ShaderBackend):
    """`backend="vulkan"`. `matmul_path` forces one of `tuning.MATMUL_PATHS`, for any M."""

    name = "vulkan"

    def probe(self) -> Sequence[Device]:
        return [adapter.device for adapter in adapters.preferred()]

    def _open(self, place: Place) -> Runtime:
        return devices.open_device(place.device)

    def batch(self) -> contextlib.AbstractContextManager[None]:
        return devices.batch()

    def record(self, calls: Sequence[tuple[Plan, Buffers]]) -> Callable[[], None]:
        place = next(iter(calls[0][1].values())).place
        return devices.open_device(place.device).recorded(super().record(calls))

    def _default_device(self) -> Capabilities:
        # A path that the self-check has dropped stays here, so that conformance shows it.
        return adapters.preferred()[0].capabilities
