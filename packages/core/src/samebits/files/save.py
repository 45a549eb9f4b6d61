"""Writes a checkpoint in any layout."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from samebits import spec
from samebits.errors import ArgumentError, FileError
from samebits.files import consistency, jsons, schemes
from samebits.files.checkpoint import Checkpoint, Progress
from samebits.files.faults import blame
from samebits.files.folders import companions, locate
from samebits.files.folders.settings import CONFIG_KEY, without_config
from samebits.files.gguf import writer as gguf_writer
from samebits.files.loaders import limits
from samebits.files.output.staging import Output
from samebits.files.safetensors import shards
from samebits.files.schemes import GGUF
from samebits.files.schemes.base import Config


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
    folder's tensors over several files. `overwrite` replaces a checkpoint's own files, and leaves
    the rest of its folder.
    """
    path, source = locate.local(out), schemes.as_checkpoint(checkpoint)
    suffix = path.suffix.lower()
    if layout is None:
        plain_gguf = suffix == ".gguf" and not isinstance(checkpoint, Checkpoint)
        layout = GGUF if plain_gguf else source.layout
    layout = schemes.find(layout)
    if suffix == (".safetensors" if layout == GGUF else ".gguf"):
        raise FileError(path, None, f"a file in the layout {layout} cannot have this suffix")
    folder = layout != GGUF and suffix != ".safetensors"
    if not folder and max_shard_size is not None:
        raise FileError(path, None, "only a folder of safetensors files can have shards")
    limit = None if max_shard_size is None else shards.parse_size(max_shard_size)
    source = in_layout(source, layout, metadata, path)
    with blame(source._folder):
        copied = companions.names(source._folder) if folder else []
    output = Output(out, folder=folder, overwrite=overwrite, inputs=[source], companions=copied)
    with output.staged() as new:
        if layout == GGUF:
            gguf_writer.write(source, new, path, progress)
        elif not folder:
            shards.Shards(source, path, progress).write_lone(new)
        else:
            if source._folder is not None:
                companions.copy(source._folder, copied, new)
            write_folder(source, new, path, limit, progress)


def in_layout(
    source: Checkpoint, layout: str, metadata: Mapping[str, Any] | None, out: Path
) -> Checkpoint:
    """The checkpoint as it is to be written, if the layout holds it. `out` is for messages."""
    consistency.check_layout_change(source, layout)
    if metadata is None:
        # A GGUF's keys mean nothing in a config.json, nor the reverse.
        metadata = source.metadata if (layout == GGUF) == (source.layout == GGUF) else {}
    for name, entry in source._entries.items():
        is_held = layout == GGUF if entry.foreign else entry.format in schemes.formats(layout)
        if entry.is_quantized and not is_held:
            raise FileError(out, name, _not_held(entry.format, layout))
    return source._derive(source._entries, layout, metadata)


def write_folder(
    source: Checkpoint, folder: Path, out: Path, limit: int | None, progress: Progress | None
) -> None:
    # A config that cannot be written should fail before the weights have taken their time.
    _write_config(source, {}, folder)
    weights = shards.Shards(source, out, progress)
    weights.write_folder(folder, limit)
    _write_config(source, config := weights.packing.final_config(), folder)
    if not weights.packing.copied:
        limits.warn_if_unloadable(source, config)


def _not_held(format: str, layout: str) -> str:
    if format in spec.load().formats and schemes.holding(format) is None:
        return f"it is {format}, which no checkpoint layout holds"
    held = ", ".join(schemes.formats(layout)) or "only floats"
    return f"it is {format}, and {layout} holds {held}"


def _write_config(checkpoint: Checkpoint, config: Config, folder: Path) -> None:
    metadata = without_config(checkpoint.metadata)
    metadata.pop(locate.WEIGHTS_KEY, None)
    if metadata := metadata | ({CONFIG_KEY: config} if config else {}):
        try:
            jsons.write(folder / companions.CONFIG, metadata)
        except (TypeError, ValueError) as error:
            raise ArgumentError(f"metadata cannot be written as JSON: {error}") from error
