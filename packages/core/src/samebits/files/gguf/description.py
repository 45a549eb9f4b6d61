"""A folder's name, model card and sampling settings as a GGUF's `general` keys."""

import os
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from samebits.files import jsons
from samebits.files.faults import need

_CARD, _SAMPLING = "README.md", "generation_config.json"


def metadata(folder: Path, config: dict[str, Any], parameters: int) -> dict[str, Any]:
    gguf = need("gguf")
    files = {"config.json": {"_name_or_path": config.get("_name_or_path")}}
    with jsons.temporary_folder(files, _name(folder)) as clean:
        found = _keys(clean, parameters)
        for name in (_CARD, _SAMPLING):
            if not os.path.lexists(path := folder / name):
                continue
            try:
                if name == _CARD:
                    (clean / name).write_text(path.read_text("utf-8-sig"), "utf-8")
                else:
                    jsons.write(clean / name, jsons.read(path))
                found = _keys(clean, parameters)
            except Exception as error:  # The package checks nothing, and a model runs without them.
                (clean / name).unlink(missing_ok=True)
                warnings.warn(f"the GGUF has nothing of {path}: {error}", stacklevel=5)
    return found | {"general.quantization_version": gguf.GGML_QUANT_VERSION}


def _name(folder: Path) -> str:
    """In the Hub's cache a folder has the name of a commit, under that of its repository."""
    folder = Path(os.path.abspath(folder))
    if folder.parent.name == "snapshots":
        return folder.parent.parent.name.rpartition("--")[2] or "model"
    return folder.name or "model"


def _keys(folder: Path, parameters: int) -> dict[str, Any]:
    gguf = need("gguf")
    described = gguf.Metadata.load(None, folder, None, parameters)
    described.name = described.name or folder.name
    described.size_label = described.size_label or gguf.size_label(parameters, parameters, 0, 0)
    writer = gguf.GGUFWriter(None, "")
    writer.add_type(gguf.GGUFType.MODEL)
    described.set_gguf_meta_model(writer)
    found = writer.kv_data[0].items()
    return {key: _typed(each.value, each.type.name.lower()) for key, each in found}


def _typed(value: Any, kind: str) -> Any:
    if kind == "array":
        return [str(item) for item in value]
    return str(value) if kind == "string" else np.dtype(kind).type(value)
