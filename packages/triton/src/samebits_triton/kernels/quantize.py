"""Chooses the kernel that quantizes a format."""

from samebits import spec
from samebits.backend import Request, Workspace
from samebits.backend.collected import plans
from samebits_triton.kernels import quantize_2d, quantize_blocks, quantize_records, quantize_rows
from samebits_triton.launch import Launch


@plans("quantize")
def plan(request: Request, work: Workspace, launch: Launch) -> None:
    encoding = request.layout.encoding
    if isinstance(encoding.format.encoder, spec.Searching):
        quantize_records.plan(request, launch)
    elif encoding.format.blocks.rows > 1:
        quantize_2d.plan(request, launch)
    elif encoding.block_elems is not None:
        if "row_scale" in encoding.fields:
            quantize_rows.plan_row_scales(request, work, launch)
        quantize_blocks.plan(request, launch)
    else:
        quantize_rows.plan(request, work, launch)
