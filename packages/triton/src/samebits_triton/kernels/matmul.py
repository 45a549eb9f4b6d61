"""Chooses the kernel of a matmul."""

from samebits.backend import Request, Workspace
from samebits.backend.collected import plans
from samebits_triton import tuning
from samebits_triton.kernels import matmul_blocks, matmul_one_token, matmul_rows, quantize
from samebits_triton.launch import Launch


@plans("matmul", "slice_sums", paths=tuple(tuning.MATMUL_TILES))
def plan(request: Request, work: Workspace, launch: Launch) -> None:
    if request.quantizes_x:
        of_x, request = request.quantizing_x(work)
        quantize.plan(of_x, work, launch)
    tile = tuning.matmul_tile(request)
    if tile.one_token:
        matmul_one_token.plan(request, launch, tile)
    elif request.layout.encoding.block_elems is None:
        matmul_rows.plan(request, work, launch, tile)
    else:
        matmul_blocks.plan(request, work, launch, tile)
