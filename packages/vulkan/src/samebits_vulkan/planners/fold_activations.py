"""The launches of fold_activations."""

from samebits.backend import Request, Workspace
from samebits.backend.collected import plans
from samebits.folding.tiling import COLUMNS, k_tiles
from samebits_vulkan import folded_tuning, windows
from samebits_vulkan.capabilities import Capabilities
from samebits_vulkan.kernel import Kernel, Launch
from samebits_vulkan.specialization import dtype_code
from samebits_vulkan.splitting import Axis, split


@plans("fold_activations", paths=("resident", "streamed"))
def plan(request: Request, work: Workspace, device: Capabilities) -> list[Launch]:
    x, m, k = request.buffers["x"], request.tokens, request.sizes["K"]
    blocks = k_tiles(k)
    pitches = {"x": k, "codes": blocks * COLUMNS, "multipliers": blocks, "steps": 1}
    constants = folded_tuning.activation_constants(m, k, device, request.path == "streamed")

    def part(tokens: range) -> Launch:
        bound = {
            name: windows.of_items(request.buffers[name], (tokens, pitch), (range(pitch), 1))
            for name, pitch in pitches.items()
        }
        aligned = windows.aligned(device, bound["x"], bound["codes"], pitch_bytes=[k * x.itemsize])
        kernel = Kernel.of(
            "fold_activations", None, X_DTYPE=dtype_code(x.dtype), ALIGNED=aligned, **constants
        )
        return Launch(kernel, len(tokens), bound, {"k": k, "blocks": blocks})

    return split(part, device, Axis(m))
