"""Replaces a checkpoint's own files in a folder that stays, with all else that it holds.

No file system renames several files at once. So all the old files leave before a new one arrives,
and a marker tells readers of it meanwhile. Other libraries do not know the marker, but they start
from the config and the index, which leave first and arrive last.
"""

import contextlib
import os
import re
from collections.abc import Collection
from pathlib import Path

from samebits.errors import FileError
from samebits.files.folders import locate
from samebits.files.folders.companions import CONFIG, CONFIGS, GENERATION_CONFIG, TOKENIZER_FILES

PREFIX = ".samebits-"
MARKER_SUFFIX = ".unfinished"

_SHARD = re.compile(r"(diffusion_pytorch_)?model-[0-9]{5}-of-[0-9]{5}\.safetensors")
_WHOLE = (locate.WEIGHTS, locate.DIFFUSERS_WEIGHTS)
_INDEXES = tuple(name + locate.INDEX_SUFFIX for name in _WHOLE)
_LAST = (*_WHOLE, *_INDEXES, CONFIG)


def weight_files(folder: Path) -> set[Path]:
    """The weights and indexes of the checkpoint in a folder, relative to it."""
    names = {Path(n) for n in os.listdir(folder) if n in _WHOLE + _INDEXES or _SHARD.fullmatch(n)}
    for index in _INDEXES:
        with contextlib.suppress(FileError):  # No index, or a damaged one, which names nothing.
            listed = set(locate.indexed(folder / index).values())
            names |= {file.relative_to(folder) for file in listed if file.suffix == ".safetensors"}
    return names


def own_files(folder: Path, companions: Collection[Path]) -> set[Path]:
    """All that exists, and that a new checkpoint with these companions would replace."""
    names = weight_files(folder)
    if names or _markers(folder):
        # The old model's template or special tokens would change the new one's tokenizer.
        brings_tokenizer = any(str(name) in TOKENIZER_FILES for name in companions)
        names |= set(map(Path, CONFIGS + (*TOKENIZER_FILES, GENERATION_CONFIG) * brings_tokenizer))
    return {name for name in (*names, *companions) if os.path.lexists(folder / name)}


def check_finished(path: Path) -> None:
    """Raises if `path` is a folder whose files are being replaced, or is one of those files."""
    is_own = path.name in _LAST or _SHARD.fullmatch(path.name)
    folder = path if path.is_dir() else path.parent if is_own else None
    for marker in _markers(folder) if folder else ():
        raise FileError(
            folder,
            None,
            f"a save was interrupted or is under way, so the model is incomplete; save it again. "
            f"The files that it had replaced are in {marker.stem}.partial/old",
        )


def _markers(folder: Path) -> list[Path]:
    return list(folder.glob(f"{PREFIX}*{MARKER_SUFFIX}"))


def marker_of(scratch: Path, folder: Path) -> Path:
    return folder / scratch.with_suffix(MARKER_SUFFIX).name


def replace(folder: Path, leaving: Collection[Path], new: Path, arriving: Collection[Path]) -> None:
    """The old files go to a folder beside `new`. Any error, or Ctrl-C, brings them back."""

    def rank(name: Path) -> tuple[int, Path]:
        return _LAST.index(str(name)) if str(name) in _LAST else -1, name

    old, marker = new.with_name("old"), marker_of(new.parent, folder)
    moves = [(folder / name, old / name) for name in sorted(leaving, key=rank, reverse=True)]
    moves += [(new / name, folder / name) for name in sorted(arriving, key=rank)]
    begun = []
    try:
        marker.touch()
        for source, target in moves:
            target.parent.mkdir(parents=True, exist_ok=True)
            begun.append((source, target))
            # Every rank of a training job may save the same model here at once.
            with contextlib.suppress(*[FileNotFoundError] * (old in target.parents)):
                source.replace(target)
    except BaseException:
        for source, target in reversed(begun):
            if os.path.lexists(target) and not os.path.lexists(source):
                target.replace(source)
        marker.unlink(missing_ok=True)
        raise
    for each in _markers(folder):
        each.unlink(missing_ok=True)
