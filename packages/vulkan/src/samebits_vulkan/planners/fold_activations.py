"""The launches of fold_activations, and of what makes the x of normed_matmul."""

from samebits.arrays import dtypes
from samebits.backend import Request, Workspace
from samebits.backend.collected import plans
from samebits.folding.tiling import COLUMNS, k_tiles
from samebits_vulkan import folded_tuning, windows
from samebits_vulkan.capabilities import Capabilities
from samebits_vulkan.kernel import Kernel, Launch
from samebits_vulkan.specialization import dtype_code
from samebits_vulkan.splitting import Axis, split
from samebits_vulkan.tuning import RUN_ELEMS


@plans("fold_activations", paths=("resident", "streamed"))
def plan(request: Request, work: Workspace, device: Capabilities) -> list[Launch] | None:
    """Declines only the x of normed_matmul, which core then makes of its parts."""
    x, m, k = request.buffers["x"], request.tokens, request.sizes["K"]
    normed, blocks = "change" in request.buffers, k_tiles(k)
    constants = folded_tuning.activation_constants(m, k, device, request.path == "streamed", normed)
    if normed and not (k and constants["RESIDENT"]):
        return None
    floats = ("x", "change", "sum") if normed else ("x",)
    pitches = dict.fromkeys(floats, k) | {
        "codes": blocks * COLUMNS,
        "multipliers": blocks,
        "steps": 1,
    }
    weight = {"weight": windows.whole(request.buffers["weight"])} if normed else {}
    eps = request.attributes["eps"] if normed else 0.0
    arguments = {"k": k, "blocks": blocks, "eps_bits": dtypes.f32_bits(eps)}

    def part(tokens: range) -> Launch:
        bound = weight | {
            name: windows.of_items(request.buffers[name], (tokens, pitch), (range(pitch), 1))
            for name, pitch in pitches.items()
        }
        vectors = (bound[name] for name in (*floats, *weight, "codes"))
        kernel = Kernel.of(
            "fold_activations",
            None,
            X_DTYPE=dtype_code(x.dtype),
            NORMED=normed,
            ALIGNED=k % RUN_ELEMS == 0 and windows.aligned(device, *vectors),
            **constants,
        )
        return Launch(kernel, len(tokens), bound, arguments)

    return split(part, device, Axis(m))
