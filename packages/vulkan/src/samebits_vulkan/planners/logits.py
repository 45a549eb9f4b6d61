"""The launches of log_softmax and sample."""

from collections.abc import Mapping

from samebits import spec
from samebits.arrays import dtypes, striding
from samebits.backend import Request, Slot, Workspace
from samebits.backend.collected import plans
from samebits.backend.scalars import Sampling
from samebits_vulkan import windows
from samebits_vulkan.capabilities import Capabilities
from samebits_vulkan.kernel import Kernel, Launch
from samebits_vulkan.specialization import dtype_code
from samebits_vulkan.splitting import Axis, split
from samebits_vulkan.tuning import THREADS, most_threads

# What all passes over one logit cost at most, in multiply-adds.
_LOGIT_WORK = 512
# A short row takes a small workgroup, or its time would all go to the barriers.
_SHORT_ROW, _FEW_THREADS = 64, 16
# A long one takes a large workgroup, so that the rows in progress stay in the cache.
_LONG_ROW, _MANY_THREADS, _VECTORS_AHEAD = 16384, 1024, 8


@plans("log_softmax")
def log_softmax(request: Request, work: Workspace, device: Capabilities) -> list[Launch]:
    matrices = {"logits": request.buffers["x"], "out": request.buffers["out"]}
    return _by_rows("log_softmax", device, matrices, {}, {})


@plans("sample")
def sample(request: Request, work: Workspace, device: Capabilities) -> list[Launch]:
    how = Sampling.of(request.sizes["V"], **request.attributes)
    if how.is_greedy:
        how = how._replace(top_k=1, share=2 ** spec.load().constants("sample").share_bits)
    arguments = {"factor_bits": dtypes.f32_bits(how.factor), "top_k": how.top_k, "share": how.share}
    vectors = {name: request.buffers[name] for name in ("seeds", "positions", "out")}
    return _by_rows("sample", device, {"logits": request.buffers["logits"]}, vectors, arguments)


def _by_rows(
    shader: str,
    device: Capabilities,
    matrices: Mapping[str, Slot],
    vectors: Mapping[str, Slot],
    arguments: Mapping[str, int],
) -> list[Launch]:
    """`vectors` have one element for each row."""
    m, size = striding.as_matrix(matrices["logits"].shape)
    threads = _FEW_THREADS if size <= _SHORT_ROW else THREADS
    if size >= _LONG_ROW and device.shared_bytes >= 32 * _MANY_THREADS:
        threads = min(most_threads(device), _MANY_THREADS)
    constants = {
        "DTYPE": dtype_code(matrices["logits"].dtype),
        "GROUP_THREADS": threads,
        "AHEAD": 1 if device.is_cpu else _VECTORS_AHEAD,
    }

    def part(rows: range) -> Launch:
        bound = {
            name: windows.of_items(each, (rows, size), (range(size), 1))
            for name, each in matrices.items()
        }
        aligned = size % 4 == 0 and windows.aligned(device, *bound.values())
        bound |= {name: windows.of_items(each, (rows, 1)) for name, each in vectors.items()}
        kernel = Kernel.of(shader, None, ALIGNED=aligned, **constants)
        return Launch(kernel, len(rows), bound, {"size": size, **arguments}, _LOGIT_WORK * size)

    return split(part, device, Axis(m if size else 0))
