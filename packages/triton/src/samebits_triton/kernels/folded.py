"""Chooses the kernels of a folded product."""

from samebits.backend import Request, Workspace
from samebits.backend.collected import plans
from samebits_triton import tuning
from samebits_triton.kernels import (
    fold_activations,
    folded_expanded,
    folded_one_token,
    folded_packed,
    routing,
)
from samebits_triton.kernels.fold_activations import Folded
from samebits_triton.kernels.folded_output import Output
from samebits_triton.launch import Launch


def _operands(
    request: Request, work: Workspace, launch: Launch, staged: bool = True
) -> tuple[Folded, Output]:
    x, buffers = fold_activations.operand(request, work, launch, staged), request.buffers
    return x, Output(buffers["out"], x.steps, buffers["rows"], buffers.get("bias"))


@plans("folded_matmul", "folded_sums", paths=("whole", "split", "expanded"))
def plan(request: Request, work: Workspace, launch: Launch) -> None:
    if request.tokens == 1 and request.path is None:
        folded_one_token.plan(request, launch, *_operands(request, work, launch, staged=False))
        return
    tile, (x, to) = tuning.folded_tile(request), _operands(request, work, launch)
    if tile.expanded:
        folded_expanded.plan(request, work, launch, tile, x, to)
    else:
        folded_packed.plan(request, work, launch, tile, x, to, routing.Routes())


@plans("normed_matmul", "gated_matmul")
def plan_fused(request: Request, work: Workspace, launch: Launch) -> None:
    """Only the kernel that folds x differs, so the paths need no second round of cases."""
    plan(request, work, launch)


@plans("grouped_matmul", paths=("direct", "sorted"))
def plan_grouped(request: Request, work: Workspace, launch: Launch) -> None:
    tile, (x, to) = tuning.grouped_tile(request), _operands(request, work, launch)
    routes = routing.Routes(request.buffers["experts"])
    if tile.sorted:
        routes = routing.sort(request, work, launch, tile.tokens)
    folded_packed.plan(request, work, launch, tile, x, to, routes)
