"""The files of a model's folder besides its weights: tokenizer, templates, licence, code."""

import fnmatch
import shutil
from collections.abc import Iterable
from pathlib import Path

from samebits.files.faults import blame

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
DIFFUSERS_STEM = "diffusion_pytorch_model"
"""The names of a diffusers component's weights, and of their indexes, start with this."""
SIDE_CONFIGS = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}
"""Where AutoGPTQ, AutoAWQ and ModelOpt keep their settings."""
CONFIGS = (CONFIG, *SIDE_CONFIGS)
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "vocab.json", "vocab.txt"),
    *("merges.txt", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json"),
)
PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
SUBFOLDERS = ("additional_chat_templates", "[0-9]_*")
"""transformers' templates and sentence-transformers' modules. Other folders are not the model."""

_WEIGHTS = (
    *PICKLES,
    *(".safetensors", ".gguf", ".index.json", ".onnx", ".onnx_data", ".h5", ".msgpack", ".ot"),
    ".tflite",
)
# Beside this file, transformers would look for an adapter's weights, which are not copied.
_ADAPTER_CONFIG = "adapter_config.json"


def names(folder: Path | None) -> list[Path]:
    """The files that go along with a model, relative to its folder."""
    found: list[Path] = []
    for path in sorted(folder.iterdir()) if folder else ():
        if path.is_dir() and any(fnmatch.fnmatchcase(path.name, name) for name in SUBFOLDERS):
            found += [Path(path.name, inner.name) for inner in path.iterdir() if _is_copied(inner)]
        elif path.name in (*CONFIGS, _ADAPTER_CONFIG) or path.name.lower().endswith(_WEIGHTS):
            continue
        elif _is_copied(path) and not path.name.startswith(DIFFUSERS_STEM):
            found.append(Path(path.name))
    return found


def _is_copied(path: Path) -> bool:
    """A broken link, as in a pruned Hub cache, is a missing part that `copy` must find."""
    return not path.name.startswith(".") and (path.is_file() or not path.exists())


def copy(source: Path, files: Iterable[Path], folder: Path) -> None:
    for name in files:
        with blame(source / name):
            (source / name).open("rb").close()
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(source / name, folder / name)
