"""The launches of center."""

from samebits.backend import Buffers, Task
from samebits.formats.layout import ceil_div
from samebits_cuda import buffers, tuning
from samebits_cuda.kernel import Kernel, Launch, pointer


def plan(task: Task, operands: Buffers) -> list[Launch]:
    scales, (total,) = pointer(operands["scales"]), task.layout.shape
    launches, values, count = [], [scales, 0], total
    for level, blocks in enumerate(buffers.sum_levels(task.layout)):
        sums = [pointer(operands[f"{name}.{level}"]) for name in ("sums", "kept")]
        kernel = Kernel.of("add_scales", task.layout.encoding, RUN=tuning.SUM_RUN, FIRST=level == 0)
        launches.append(Launch(kernel, blocks, [*values, *sums, count], dependent=True))
        values, count = sums, blocks
    results = [pointer(operands[name]) for name in ("centered", "offset")]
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
