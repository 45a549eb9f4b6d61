"""load."""

import os
import re
from pathlib import Path
from typing import Any

from samebits.errors import FileError
from samebits.files import gguf_file, jsons, layouts, locate, safetensors_file
from samebits.files.checkpoint import Checkpoint
from samebits.files.companions import CONFIG, OLD_CONFIGS, PICKLES
from samebits.files.faults import blame
from samebits.files.layouts.base import CONFIG_KEY, Arrays, Floats


def load(path: str | os.PathLike[str]) -> Checkpoint:
    """Opens a safetensors or GGUF file, a folder, or a Hub name such as "owner/model".

    Headers are read and checked now, and each tensor when it is looked up.
    """
    with blame(path):
        found = locate.resolve(path)
        file = locate.main_file(found) if found.is_dir() else found
        if _is_gguf(file):
            return gguf_file.load(file)
        files = locate.shards(file)
        is_index = file.name.endswith(".index.json")
        # Any other file may only happen to lie beside a config.
        whole = found.is_dir() or is_index or len(files) > 1 or file.name == locate.WEIGHTS
        arrays, notes = _read_indexed(file) if is_index else _read_all(files)
        metadata = _read_config(file, notes, whole)
    config = metadata.get(CONFIG_KEY) or {}
    packing = layouts.detect(arrays, config, file)
    quantized = packing.unpack(arrays, config)
    for name in quantized.keys() & arrays.keys():
        raise arrays[name].fault("it is stored both quantized and plain")
    entries = {name: array.entry() for name, array in arrays.items()} | quantized
    folder = file.parent if whole and (file.parent / CONFIG).exists() else None
    layout = packing.name if quantized else Floats.name
    ordered = {name: entries[name] for name in sorted(entries, key=_by_number)}
    notes.pop(CONFIG_KEY, None)
    return Checkpoint(ordered, layout, metadata, found, folder, notes)


def _by_number(name: str) -> str:
    """Puts layer 2 before layer 10."""
    return re.sub("[0-9]+", lambda number: number[0].zfill(6), name)


def _is_gguf(file: Path) -> bool:
    if file.suffix.lower() in PICKLES:
        raise FileError(file, None, locate.NO_PICKLES)
    if not file.exists():
        return file.suffix.lower() == ".gguf"
    if not file.is_file():
        raise FileError(file, None, "it is not a regular file")
    with file.open("rb") as stream:
        start = stream.read(64)
    if start.startswith(b"version https://git-lfs"):
        raise FileError(file, None, "it is a Git LFS pointer; run: git lfs pull")
    if start.lstrip().lower().startswith((b"<!doctype", b"<html")):
        raise FileError(file, None, "it is a web page, as a failed download leaves")
    return start.startswith(gguf_file.MAGIC) or file.suffix.lower() == ".gguf"


def _read_all(files: list[Path]) -> tuple[Arrays, dict[str, str]]:
    arrays = Arrays()
    notes: dict[str, str] = {}
    for file in files:
        if not file.exists():
            raise FileError(file, None, "this shard is missing")
        more, own = safetensors_file.read(file)
        for name in more.keys() & arrays.keys():
            raise FileError(file, name, f"{arrays[name].source.path.name} holds it too")
        arrays |= more
        notes |= own
    return arrays, notes


def _read_indexed(index: Path) -> tuple[Arrays, dict[str, str]]:
    homes = jsons.read(index).get("weight_map")
    if not isinstance(homes, dict) or not homes:
        raise FileError(index, None, "it has no weight_map")
    files: dict[str, Path] = {}
    for name, home in homes.items():
        if not isinstance(home, str) or Path(home).name != home:
            raise FileError(index, name, f"its shard is {home!r}; expected a file of this folder")
        if home not in files and not files.setdefault(home, index.parent / home).is_file():
            raise FileError(files[home], name, "the shard that holds it is missing")
    arrays, notes = _read_all(list(files.values()))
    for name, home in homes.items():
        if name not in arrays:
            raise FileError(files[home], name, f"it is missing, though {index.name} lists it here")
    return arrays, notes


def _read_config(file: Path, notes: dict[str, str], whole: bool) -> dict[str, Any]:
    """A lone file that `save` wrote has its settings in its header, and they come first."""
    own = jsons.parse(notes[CONFIG_KEY], file) if CONFIG_KEY in notes else None
    path = file.parent / CONFIG
    metadata = jsons.read(path) if path.exists() and (whole or own is None) else {}
    config = (metadata.get(CONFIG_KEY) if own is None else own) or {}
    if not isinstance(config, dict):
        raise FileError(path, None, f"its {CONFIG_KEY} is {config!r:.60}; expected an object")
    for name, method in OLD_CONFIGS.items():
        if own is None and (file.parent / name).exists():
            old = {"quant_method": method, **jsons.read(file.parent / name)}
            config = old | config
    metadata = metadata if whole else {}
    metadata.pop(CONFIG_KEY, None)
    return metadata | ({CONFIG_KEY: config} if config else {})
