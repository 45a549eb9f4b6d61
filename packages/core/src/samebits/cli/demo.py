"""Quantizes real layers, multiplies on every backend, and compares the bits."""

import hashlib
import math
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import samebits as sb
from samebits import spec
from samebits.arrays import HostArray, dtypes
from samebits.backend import registry
from samebits.formats.encoding import Encoding
from samebits.formats.layout import Layout

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The layers that are multiplied, with their shapes. 576 is no multiple of a block of 128.
LAYERS = {
    "model.layers.0.self_attn.k_proj.weight": (192, 576),
    "model.layers.15.mlp.down_proj.weight": (576, 1536),
}
TOKENS = 4
_TIMED_CALLS = 20


def run(
    model: str | None = None,
    backends: Sequence[str] | None = None,
    formats: Sequence[str] | None = None,
) -> bool:
    """Prints the table, and says whether every backend gave the reference's bits."""
    available = [name for name, status in sb.backends().items() if status.available]
    names = list(dict.fromkeys([registry.REFERENCE, *(backends or available)]))
    devices = {name: registry.devices(registry.get_backend(name))[0] for name in names}
    usable = [name for name, f in spec.load().formats.items() if f.encoder and f.matmul]
    for format in formats or ():
        if format not in usable:
            raise sb.ArgumentError(f"format is {format!r}; expected one of {', '.join(usable)}")
    weights = _read(Path(model)) if model else _download_or_generate()
    for name, device in devices.items():
        print(f"{name}: {device.name} ({device.driver}){', emulated' if device.emulated else ''}")

    header = "".join(f"  {name + ' ms':>14} {'digest':<12}" for name in names)
    print(f"\n{'layer':<20} {'format':<16} {'error':>6}{header}")
    same = True
    for layer, weight in weights.items():
        x = _generate(f"x of {layer}", (TOKENS, weight.shape[1]), 1.0)
        exact = x.astype(np.float64) @ weight.astype(np.float64).T
        for format in formats or usable:
            label = f"{'.'.join(layer.split('.')[2:-1]):<20} {_label(format):<16}"
            if not _fits(format, weight.shape):
                print(f"{label} not whole blocks")
                continue
            runs = [_multiply(x, weight, format, n, devices[n].is_accelerator) for n in names]
            error = np.linalg.norm(runs[0][0] - exact) / np.linalg.norm(exact)
            cells = "".join(f"  {1e3 * seconds:>14.3f} {digest}" for _, seconds, digest in runs)
            agree = len({digest for _, _, digest in runs}) == 1
            same &= agree
            print(f"{label} {error:>6.2%}{cells}{'' if agree else '  DIFFERENT'}", flush=True)
    print(f"\nerror:  of {TOKENS} tokens' output, against the float layer")
    print("ms:     one matmul call, host time included")
    print("digest: of the quantized planes and the f32 output, both made by that backend")
    print(f"Same bits on {', '.join(names)}." if same else "The backends DISAGREE.")
    return same


def _fits(format: str, shape: tuple[int, ...]) -> bool:
    try:
        Layout.of(Encoding.of(format, {}), shape)
    except sb.ShapeError:
        return False
    return True


def _label(format: str) -> str:
    block_size = Encoding.of(format, {}).params.get("block_size")
    return format if block_size is None else f"{format}/{block_size}"


def _multiply(
    x: HostArray, weight: HostArray, format: str, backend: str, repeat: bool
) -> tuple[HostArray, float, str]:
    """The output, the seconds that one matmul takes, and the digest."""
    w = sb.quantize(weight, format, backend=backend)
    prepared, resident = sb.prepare(w, backend=backend), sb.to_device(x, backend=backend)
    if repeat:  # The first call compiles.
        sb.to_host(sb.matmul(resident, prepared, dtype="float32"))
    calls, start = _TIMED_CALLS if repeat else 1, time.perf_counter()
    y = sb.to_host([sb.matmul(resident, prepared, dtype="float32") for _ in range(calls)][-1])
    seconds = (time.perf_counter() - start) / calls
    digest = hashlib.sha256(b"".join(array.tobytes() for array in (*w.planes.values(), y)))
    return y, seconds, digest.hexdigest()[:12]


def _generate(name: str, shape: tuple[int, int], spread: float) -> HostArray:
    """Bell-shaped bf16 values that depend on the name alone, so digests compare across machines."""
    data = hashlib.shake_256(name.encode()).digest(4 * math.prod(shape))
    bell = np.frombuffer(data, np.int8).reshape(*shape, 4).sum(axis=-1) + 2
    return (bell.astype(np.float32) * np.float32(spread / 128)).astype(
        dtypes.numpy_dtype("bfloat16")
    )


def _download_or_generate() -> dict[str, HostArray]:
    try:
        import huggingface_hub

        return _read(Path(huggingface_hub.hf_hub_download(MODEL, "model.safetensors")))
    except (ImportError, sb.Error) as error:
        reason = f"{error}; the extra `demo` installs what is needed"
    except Exception as error:  # The Hub's client has many ways to say that it is offline.
        reason = f"offline, or the Hub refused: {type(error).__name__}"
    print(f"Cannot load {MODEL} ({reason}).\nUsing GENERATED weights of the same shapes.")
    return {name: _generate(name, shape, 0.125) for name, shape in LAYERS.items()}


def _read(path: Path) -> dict[str, HostArray]:
    file = path / "model.safetensors" if path.is_dir() else path
    try:
        import safetensors

        with safetensors.safe_open(file, framework="np") as tensors:
            weights = {name: tensors.get_tensor(name) for name in LAYERS}
    except Exception as error:
        raise sb.ArgumentError(f"cannot read the layers of {file}: {error}") from error
    print(f"Weights: {file}")
    return weights
