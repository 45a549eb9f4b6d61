"""save."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from samebits.errors import ArgumentError, FileError
from samebits.files import companions, gguf_writer, jsons, layouts, locate, shards
from samebits.files.checkpoint import Checkpoint, Progress
from samebits.files.layouts import GGUF
from samebits.files.layouts.base import CONFIG_KEY, Config, without_config
from samebits.files.output import staged


def save(
    checkpoint: Mapping[str, Any],
    out: str | os.PathLike[str],
    *,
    layout: str | None = None,
    metadata: Mapping[str, Any] | None = None,
    max_shard_size: int | str | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> None:
    """Writes tensors one at a time, changing no value. `out` appears only once it is complete.

    `out` is a folder, unless the layout is "gguf" or the name ends in ".safetensors". `layout` and
    `metadata` default to the checkpoint's. `max_shard_size`, in bytes or as in "5GB", spreads a
    folder's tensors over several files.
    """
    path, source = locate.local(out), layouts.as_checkpoint(checkpoint)
    suffix = path.suffix.lower()
    if layout is None:
        plain_gguf = suffix == ".gguf" and not isinstance(checkpoint, Checkpoint)
        layout = GGUF if plain_gguf else source.layout
    layout = layouts.find(layout)
    if suffix == (".safetensors" if layout == GGUF else ".gguf"):
        raise FileError(path, None, f"a file in the layout {layout} cannot have this suffix")
    folder = layout != GGUF and suffix != ".safetensors"
    if not folder and os.fspath(out).endswith(("/", os.sep)):
        raise FileError(out, None, "this names a folder, but the output is one file")
    if not folder and max_shard_size is not None:
        raise FileError(path, None, "only a folder of safetensors files can have shards")
    limit = None if max_shard_size is None else shards.parse_size(max_shard_size)
    if metadata is None:
        # A GGUF's keys mean nothing in a config.json, nor the reverse.
        metadata = source.metadata if (layout == GGUF) == (source.layout == GGUF) else {}
    source = source._derive(source._entries, layout, metadata)
    for name, entry in source._entries.items():
        if entry.encoding is not None and entry.format not in layouts.formats(layout):
            raise FileError(path, name, _not_held(entry.format, layout))

    with staged(path, folder=folder, overwrite=overwrite) as new:
        if layout == GGUF:
            gguf_writer.write(source, new, path, progress)
            return
        packing = layouts.PACKINGS[layout](source)
        weights = shards.Shards(source, packing, path, progress)
        if not folder:
            weights.write_lone(new)
            return
        # These go first, so that a fault in them does not waste the long part.
        _write_config(source, {}, new)
        if source._folder is not None:
            companions.copy(source._folder, new)
        weights.write_folder(new, limit)
        _write_config(source, packing.final_config(), new)


def _not_held(format: str, layout: str) -> str:
    if layouts.holding(format) is None:
        return f"it is {format}, which no checkpoint layout holds"
    held = ", ".join(layouts.formats(layout)) or "only floats"
    return f"it is {format}, and {layout} holds {held}"


def _write_config(checkpoint: Checkpoint, config: Config, folder: Path) -> None:
    metadata = without_config(checkpoint.metadata)
    if metadata := metadata | ({CONFIG_KEY: config} if config else {}):
        try:
            jsons.write(folder / companions.CONFIG, metadata)
        except (TypeError, ValueError) as error:
            raise ArgumentError(f"metadata cannot be written as JSON: {error}") from error
