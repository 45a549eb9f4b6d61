"""The launches of rms_norm."""

from samebits.arrays import dtypes, striding
from samebits.backend import Request, Workspace
from samebits.backend.collected import plans
from samebits.formats.layout import ceil_div, power_of_two
from samebits_vulkan import windows
from samebits_vulkan.capabilities import Capabilities
from samebits_vulkan.kernel import Kernel, Launch
from samebits_vulkan.specialization import dtype_code
from samebits_vulkan.splitting import Axis, split
from samebits_vulkan.tuning import RUN_ELEMS

_THREADS, _MOST_RUNS = 128, 8


@plans("rms_norm", paths=("resident", "streamed"))
def plan(request: Request, work: Workspace, device: Capabilities) -> list[Launch]:
    x, weight, out = (request.buffers[name] for name in ("x", "weight", "out"))
    m, k = striding.as_matrix(x.shape)
    runs = power_of_two(ceil_div(k, _THREADS * RUN_ELEMS))
    # On a CPU, unrolled runs only take longer to compile.
    resident = runs <= (2 if device.is_cpu else _MOST_RUNS) and request.path != "streamed"
    arguments = {"k": k, "eps_bits": dtypes.f32_bits(request.attributes["eps"])}

    def part(rows: range) -> Launch:
        bound = {
            "x": windows.of_items(x, (rows, k), (range(k), 1)),
            "weight": windows.whole(weight),
            "out": windows.of_items(out, (rows, k), (range(k), 1)),
        }
        kernel = Kernel.of(
            "rms_norm",
            None,
            X_DTYPE=dtype_code(x.dtype),
            WEIGHT_DTYPE=dtype_code(weight.dtype),
            RUNS=runs if resident else 1,
            RESIDENT=resident,
            GROUP_THREADS=_THREADS,
            ALIGNED=k % RUN_ELEMS == 0 and windows.aligned(device, *bound.values()),
        )
        return Launch(kernel, len(rows), bound, arguments)

    return split(part, device, Axis(m))
