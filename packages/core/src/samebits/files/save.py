"""save."""

import json
import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from samebits.errors import ArgumentError, FileError
from samebits.files import gguf_file, jsons, layouts, locate, safetensors_file
from samebits.files.checkpoint import Checkpoint, Progress, Tensor
from samebits.files.faults import blame
from samebits.files.layouts import CONFIG_KEY, GGUF
from samebits.files.layouts.base import Config, Packing
from samebits.files.load import CONFIG, OLD_CONFIGS
from samebits.files.output import staged, writing
from samebits.tensor import QuantizedTensor

REQUANTIZE = "storing it would change values, which needs convert --requantize (requantize=True)"
_OTHER_WEIGHTS = (
    *locate.PICKLES,
    *(".safetensors", ".gguf", ".index.json", ".onnx", ".onnx_data", ".h5", ".msgpack", ".ot"),
    ".tflite",
)


def save(
    checkpoint: Mapping[str, Any],
    out: str | os.PathLike[str],
    *,
    layout: str | None = None,
    metadata: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> None:
    """Writes tensors one at a time, changing no value. `out` appears only once it is complete.

    `out` is a folder, unless the layout is "gguf" or the name ends in ".safetensors". `layout` and
    `metadata` default to the checkpoint's.
    """
    out, source = Path(out).expanduser(), layouts.as_checkpoint(checkpoint)
    if layout is None:
        plain_gguf = out.suffix == ".gguf" and not isinstance(checkpoint, Checkpoint)
        layout = GGUF if plain_gguf else source.layout
    layout = layouts.find(layout)
    if out.suffix == (".safetensors" if layout == GGUF else ".gguf"):
        raise FileError(out, None, f"a file in the layout {layout} cannot have this suffix")
    if metadata is None:
        # A GGUF's keys mean nothing in a config.json, nor the reverse.
        metadata = source.metadata if (layout == GGUF) == (source.layout == GGUF) else {}
    source = source._derive(source._entries, layout, metadata)
    for name, entry in source._entries.items():
        if entry.encoding is not None and entry.format not in layouts.formats(layout):
            held = ", ".join(layouts.formats(layout)) or "only floats"
            raise FileError(out, name, f"it is {entry.format}, and {layout} holds {held}")

    folder = layout != GGUF and out.suffix != ".safetensors"
    with staged(out, folder=folder, overwrite=overwrite) as path:
        if layout == GGUF:
            with writing(path.open("wb")) as file:
                gguf_file.write(source, file, out, progress)
        elif folder:
            config = _write_safetensors(source, path / locate.WEIGHTS, out, progress, lone=False)
            _write_companions(source, config, path)
        else:
            _write_safetensors(source, path, out, progress, lone=True)


def _write_safetensors(
    checkpoint: Checkpoint, path: Path, out: Path, progress: Progress | None, *, lone: bool
) -> Config:
    packing = layouts.PACKINGS[checkpoint.layout](checkpoint)
    room = safetensors_file.header_room(checkpoint)
    with writing(path.open("wb")) as file, writing(tempfile.TemporaryFile(dir=path.parent)) as late:
        writer = safetensors_file.Writer(file, late, room)
        for name in checkpoint._names(progress):
            with blame(out, name):
                _add(writer, packing, name, checkpoint[name])
        old = checkpoint.metadata.get(CONFIG_KEY) or {}
        config = packing.config(old) if packing.quantized else {}
        # transformers refuses a file without the first note.
        writer.finish({"format": "pt"} | ({CONFIG_KEY: json.dumps(config)} if lone else {}))
    return config


def _add(writer: safetensors_file.Writer, packing: Packing, name: str, tensor: Tensor) -> None:
    if not isinstance(tensor, QuantizedTensor):
        writer.add(name, tensor)
        return
    if obstacle := packing.obstacle(tensor):
        raise ArgumentError(f"{obstacle}; {REQUANTIZE}")
    for key, array in packing.pack(name, tensor).items():
        writer.add(key, array)


def _write_companions(checkpoint: Checkpoint, config: Config, folder: Path) -> None:
    metadata = {key: value for key, value in checkpoint.metadata.items() if key != CONFIG_KEY}
    if metadata := metadata | ({CONFIG_KEY: config} if config else {}):
        try:
            jsons.write(folder / CONFIG, metadata)
        except TypeError as error:
            raise ArgumentError(f"metadata cannot be written as JSON: {error}") from error
    for path in checkpoint._folder.iterdir() if checkpoint._folder else ():
        replaced = path.name in (CONFIG, *OLD_CONFIGS) or path.name.endswith(_OTHER_WEIGHTS)
        if path.is_file() and not replaced and not path.name.startswith("."):
            shutil.copyfile(path, folder / path.name)
