"""The launches of linear."""

from samebits import spec
from samebits.arrays import striding
from samebits.backend import Request, Workspace
from samebits.backend.collected import plans
from samebits.formats.layout import ceil_div
from samebits_vulkan import windows
from samebits_vulkan.capabilities import Capabilities
from samebits_vulkan.kernel import Kernel, Launch
from samebits_vulkan.specialization import dtype_code
from samebits_vulkan.splitting import Axis, split
from samebits_vulkan.tuning import THREADS

_MOST_TOKENS = 4
# In the matmul's multiply-adds, which are of packed integers.
_FLOAT_WORK = 8


@plans("linear")
def plan(request: Request, work: Workspace, device: Capabilities) -> list[Launch]:
    x, weight, out = (request.buffers[name] for name in ("x", "weight", "out"))
    (m, k), n, lanes = (
        striding.as_matrix(x.shape),
        weight.shape[0],
        spec.load().constants("linear").lanes,
    )
    group_rows = THREADS // (lanes // 4)
    group_tokens = 1 if m == 1 and not device.is_cpu else _MOST_TOKENS

    def part(tokens: range, rows: range) -> Launch:
        inputs = {
            "x": windows.of_items(x, (tokens, k), (range(k), 1)),
            "weight": windows.of_items(weight, (rows, k), (range(k), 1)),
        }
        kernel = Kernel.of(
            "linear",
            None,
            X_DTYPE=dtype_code(x.dtype),
            WEIGHT_DTYPE=dtype_code(weight.dtype),
            TOKENS=group_tokens,
            ALIGNED=k % 4 == 0 and windows.aligned(device, *inputs.values()),
        )
        return Launch(
            kernel,
            ceil_div(len(tokens), group_tokens) * ceil_div(len(rows), group_rows),
            inputs | {"out": windows.of_items(out, (tokens, n), (rows, 1))},
            {"m": len(tokens), "n": len(rows), "k": k, "out_pitch": n},
            _FLOAT_WORK * group_tokens * group_rows * (k + lanes),
        )

    return split(part, device, Axis(m), Axis(n))
