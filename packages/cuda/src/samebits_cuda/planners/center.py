"""The launches of center."""

from samebits.backend import Request, Workspace
from samebits.backend.collected import plans
from samebits.formats import geometry
from samebits.formats.layout import ceil_div
from samebits_cuda import tuning
from samebits_cuda.kernel import Kernel, Launch, pointer
from samebits_cuda.tuning import Gpu


@plans("center")
def plan(request: Request, work: Workspace, gpu: Gpu) -> list[Launch]:
    buffers = request.buffers
    scales, (total,) = pointer(buffers["scales"]), request.layout.shape
    launches, values, count = [], [scales, 0], total
    levels = geometry.sum_levels(total, tuning.THREADS * tuning.SUM_RUN)
    partial = work.take(geometry.sum_workspace(levels))
    for level, blocks in enumerate(levels):
        sums = [pointer(partial[f"{name}.{level}"]) for name in ("sums", "kept")]
        kernel = Kernel.of(
            "add_scales", request.layout.encoding, RUN=tuning.SUM_RUN, FIRST=level == 0
        )
        launches.append(Launch(kernel, blocks, [*values, *sums, count], dependent=True))
        values, count = sums, blocks
    results = [pointer(buffers[name]) for name in ("centered", "offset")]
    blocks = max(ceil_div(total, tuning.THREADS), 1)
    return [
        *launches,
        Launch(
            Kernel.of("center_scales", None),
            blocks,
            [scales, *values, *results, total],
            dependent=True,
        ),
    ]
