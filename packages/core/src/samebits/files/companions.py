"""The files of a model's folder besides its weights: tokenizer, templates, licence, code."""

import fnmatch
import shutil
from pathlib import Path

from samebits.files.faults import blame

CONFIG = "config.json"
OLD_CONFIGS = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
"""Where AutoGPTQ and AutoAWQ keep their settings."""
PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
SUBFOLDERS = ("additional_chat_templates", "[0-9]_*")
"""transformers' templates and sentence-transformers' modules. Other folders are not the model."""

_WEIGHTS = (
    *PICKLES,
    *(".safetensors", ".gguf", ".index.json", ".onnx", ".onnx_data", ".h5", ".msgpack", ".ot"),
    ".tflite",
)


def is_subfolder(path: Path) -> bool:
    return path.is_dir() and any(fnmatch.fnmatchcase(path.name, name) for name in SUBFOLDERS)


def copy(source: Path, folder: Path) -> None:
    for path in source.iterdir():
        if is_subfolder(path):
            (folder / path.name).mkdir()
            for inner in path.iterdir():
                _copy_file(inner, folder / path.name)
        elif path.name not in (CONFIG, *OLD_CONFIGS) and not path.name.lower().endswith(_WEIGHTS):
            _copy_file(path, folder)


def _copy_file(path: Path, folder: Path) -> None:
    """A broken link, as in a pruned Hub cache, is a missing part of the model and so an error."""
    if path.name.startswith(".") or (path.exists() and not path.is_file()):
        return
    with blame(path):
        path.open("rb").close()
    shutil.copyfile(path, folder / path.name)
