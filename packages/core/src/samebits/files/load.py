"""Opens a checkpoint in any layout."""

import os
import re
from pathlib import Path

from samebits.errors import FileError
from samebits.files import schemes
from samebits.files.checkpoint import Checkpoint
from samebits.files.faults import blame
from samebits.files.folders import hub, locate, settings
from samebits.files.folders.companions import CONFIG, CONFIGS, PICKLES
from samebits.files.folders.settings import CONFIG_KEY
from samebits.files.gguf import reader as gguf_reader
from samebits.files.output import replacing
from samebits.files.safetensors import reader as safetensors_reader
from samebits.files.schemes.base import Arrays, Floats
from samebits.files.stored import Source, check_unchanged


def load(path: str | os.PathLike[str], *, revision: str | None = None) -> Checkpoint:
    """Opens a safetensors or GGUF file, a folder, or a Hub name such as "owner/model".

    `revision` is a branch, a tag or a commit on the Hub. Headers are read and checked now, and
    each tensor when it is looked up.
    """
    with blame(path):
        replacing.check_finished(locate.local(path))
        found = hub.resolve(path, revision)
        file = locate.main_file(found) if found.is_dir() else found
        if _is_gguf(file):
            return gguf_reader.load(file, found)
        file = locate.index_of(file) or file
        folder = found if found.is_dir() else file.parent
        files = [file] if locate.is_index(file) else locate.shards(file)
        # Any other file may only happen to lie beside a config.
        whole = (
            found.is_dir() or locate.is_index(file) or len(files) > 1 or locate.is_whole_model(file)
        )
        described = [folder / name for name in CONFIGS] + [file] * locate.is_index(file)
        sources = [Source.at(each) for each in described if os.path.lexists(each)]
        arrays, notes = _read_indexed(file) if locate.is_index(file) else _read_all(files)
        metadata = settings.read(folder, file, notes, whole)
        sources += dict.fromkeys(array.source for array in arrays.values())
        # Files that were read before and after a replacement would mix two models.
        check_unchanged(sources)
        replacing.check_finished(file)
    config = metadata.get(CONFIG_KEY) or {}
    packing = schemes.detect(arrays, config, file)
    quantized = packing.unpack(arrays, config)
    for name in quantized.keys() & arrays.keys():
        raise arrays[name].fault("it is stored both quantized and plain")
    entries = {name: array.entry() for name, array in arrays.items()} | quantized
    home = folder if whole and (folder / CONFIG).exists() else None
    layout = packing.name if quantized else Floats.name
    ordered = {name: entries[name] for name in sorted(entries, key=_by_number)}
    notes.pop(CONFIG_KEY, None)
    read = (*files, *(source.path for source in sources))
    return Checkpoint(ordered, layout, metadata, found, home, notes, read)


def _by_number(name: str) -> str:
    """Puts layer 2 before layer 10."""
    return re.sub("[0-9]+", lambda number: number[0].zfill(6), name)


def _is_gguf(file: Path) -> bool:
    if file.suffix.lower() in PICKLES:
        raise FileError(file, None, locate.NO_PICKLES)
    Source.at(file)
    with file.open("rb") as stream:
        start = stream.read(64)
    if start.startswith(b"version https://git-lfs"):
        raise FileError(file, None, "it is a Git LFS pointer; run: git lfs pull")
    if start.lstrip().lower().startswith((b"<!doctype", b"<html")):
        raise FileError(file, None, "it is a web page, as a failed download leaves")
    return start.startswith(gguf_reader.MAGIC) or file.suffix.lower() == ".gguf"


def _read_all(files: list[Path]) -> tuple[Arrays, dict[str, str]]:
    arrays = Arrays()
    notes: dict[str, str] = {}
    for file in files:
        if not file.exists():
            raise FileError(file, None, "this shard is missing")
        more, own = safetensors_reader.read(file)
        for name in more.keys() & arrays.keys():
            raise FileError(file, name, f"{arrays[name].source.path.name} holds it too")
        arrays |= more
        notes |= own
    return arrays, notes


def _read_indexed(index: Path) -> tuple[Arrays, dict[str, str]]:
    homes = locate.indexed(index)
    # Each with one of its arrays, for a message.
    files = {file: name for name, file in homes.items()}
    for file, name in files.items():
        if not file.is_file():
            raise FileError(file, name, "the shard that holds it is missing")
    for file in {file.with_name(locate.shard(file.name)): file for file in files}.values():
        if omitted := next((each for each in locate.shards(file) if each not in files), None):
            cause = f"it lists {file.name}, but omits {omitted.name} of the same set"
            raise FileError(index, None, cause)
    arrays, notes = _read_all(list(files))
    for name, file in homes.items():
        if name not in arrays:
            raise FileError(file, name, f"it is missing, though {index.name} lists it here")
    return arrays, notes
