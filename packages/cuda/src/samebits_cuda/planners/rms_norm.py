"""The launch of rms_norm."""

from samebits.arrays import dtypes, striding
from samebits.backend import Request, Workspace
from samebits.backend.collected import plans
from samebits.formats.layout import ceil_div, power_of_two
from samebits_cuda import sizes
from samebits_cuda.kernel import Kernel, Launch, cpp_type, is_aligned, pointer
from samebits_cuda.tuning import Gpu

_RUN, _RUNS, _MOST_THREADS = 8, 4, 512


@plans("rms_norm", paths=("resident", "streamed"))
def plan(request: Request, work: Workspace, gpu: Gpu) -> list[Launch]:
    x, weight, _ = buffers = [request.buffers[name] for name in ("x", "weight", "out")]
    m, k = striding.as_matrix(x.shape)
    needed = power_of_two(ceil_div(k, _RUN * _RUNS), sizes.WARP)
    resident = needed <= _MOST_THREADS and request.path != "streamed"
    kernel = Kernel.of(
        "rms_norm",
        None,
        X=cpp_type(x.dtype),
        Weight=cpp_type(weight.dtype),
        RUN=_RUN,
        RUNS=_RUNS,
        RESIDENT=resident,
        THREADS=needed if resident else min(max(needed // 4, sizes.WARP), _MOST_THREADS),
        ALIGNED=is_aligned(buffers, [k], _RUN),
    )
    eps_bits = dtypes.f32_bits(request.attributes["eps"])
    return [Launch(kernel, m, [*map(pointer, buffers), k, eps_bits], dependent=True)]
