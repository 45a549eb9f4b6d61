"""Chooses the kernels of a folded product."""

from samebits.backend import Request, Workspace
from samebits.backend.collected import plans
from samebits_triton import tuning
from samebits_triton.kernels import fold_activations, folded_expanded, folded_packed, routing
from samebits_triton.kernels.fold_activations import Folded
from samebits_triton.kernels.folded_output import Output
from samebits_triton.launch import Launch


def _operands(request: Request, work: Workspace, launch: Launch) -> tuple[Folded, Output]:
    x, buffers = fold_activations.staged(request, work, launch), request.buffers
    return x, Output(buffers["out"], x.steps, buffers["rows"], buffers.get("bias"))


@plans("folded_matmul", "folded_sums", paths=("whole", "split", "expanded"))
def plan(request: Request, work: Workspace, launch: Launch) -> None:
    tile, (x, to) = tuning.folded_tile(request), _operands(request, work, launch)
    if tile.expanded:
        folded_expanded.plan(request, work, launch, tile, x, to)
    else:
        folded_packed.plan(request, work, launch, tile, x, to, routing.Routes())


@plans("grouped_matmul", paths=("direct", "sorted"))
def plan_grouped(request: Request, work: Workspace, launch: Launch) -> None:
    tile, (x, to) = tuning.grouped_tile(request), _operands(request, work, launch)
    routes = routing.Routes(request.buffers["experts"])
    if tile.sorted:
        routes = routing.sort(request, work, launch, tile.tokens)
    folded_packed.plan(request, work, launch, tile, x, to, routes)
