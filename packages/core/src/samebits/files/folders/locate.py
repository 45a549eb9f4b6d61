"""From what a user names to the files of a checkpoint."""

import fnmatch
import os
import re
from collections.abc import Collection
from pathlib import Path, PurePath

from samebits.errors import FileError
from samebits.files import jsons
from samebits.files.folders.companions import CONFIG, DIFFUSERS_STEM, PICKLES

INDEX = "model.safetensors.index.json"
WEIGHTS = "model.safetensors"
WEIGHTS_KEY = "transformers_weights"
"""By this key, a config names the file that transformers reads in place of those two."""
DIFFUSERS_WEIGHTS = f"{DIFFUSERS_STEM}.safetensors"
INDEX_SUFFIX = ".index.json"
NO_PICKLES = "samebits never unpickles, since that runs code; convert it to safetensors first"

_SHARD = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})(\.\w+)")


def local(name: str | os.PathLike[str]) -> Path:
    if not isinstance(name, str | os.PathLike) or not os.fspath(name):
        raise FileError(None, None, f"the path is {name!r:.60}; expected a file or folder's name")
    # Path's own method raises for a user that does not exist.
    return Path(os.path.expanduser(name))


def is_index(file: Path) -> bool:
    return file.name.endswith(INDEX_SUFFIX)


def is_whole_model(file: Path) -> bool:
    """Goes by the name. diffusers may put a variant, such as fp16, before the suffix."""
    return file.name == WEIGHTS or file.name.startswith(f"{DIFFUSERS_STEM}.")


def is_shard(name: str) -> bool:
    return bool(_SHARD.fullmatch(name))


def shard(name: str, number: int | str = 1) -> str:
    """Another shard of the set that `x-00002-of-00003.gguf` belongs to. Other names stay."""
    match = _SHARD.fullmatch(name)
    return name if match is None else f"{match[1]}-{number:0>5}-of-{match[3]}{match[4]}"


def shards(file: Path) -> list[Path]:
    """All the files of the set that this one belongs to, whether or not they exist."""
    if (match := _SHARD.fullmatch(file.name)) is None:
        return [file]
    count = int(match[3])
    files = [file.with_name(shard(file.name, number)) for number in range(count + 1)]
    # Some sets have more shards than their names say.
    while len(files) <= int(match[2]) or os.path.lexists(
        file.with_name(shard(file.name, len(files)))
    ):
        files.append(file.with_name(shard(file.name, len(files))))
    if file != files[0] and not os.path.lexists(files[0]):
        return files[1:]
    # Of the sets that start at 0, gpt-oss's end at the count, and others just before it.
    return files if file == files[-1] or os.path.lexists(files[-1]) else files[:-1]


def indexed(index: Path) -> dict[str, Path]:
    """The file that an index gives for each array."""
    homes = jsons.read(index).get("weight_map")
    if not isinstance(homes, dict) or not homes:
        raise FileError(index, None, "it has no weight_map")
    files: dict[str, Path] = {}
    for name, home in homes.items():
        if not isinstance(home, str) or (home not in files and not _stays_inside(home)):
            raise FileError(index, name, f"its shard is {home!r}; expected a file of this folder")
        if home not in files:
            files[home] = index.parent / home
    return {name: files[home] for name, home in homes.items()}


def _stays_inside(name: str) -> bool:
    return bool(name) and not PurePath(name).anchor and ".." not in PurePath(name).parts


def index_of(file: Path) -> Path | None:
    """The index that lists a numbered shard, and so knows the whole set."""
    indexes = sorted(file.parent.glob("*.safetensors.index.json")) if is_shard(file.name) else ()
    return next((i for i in indexes if file in indexed(i).values()), None)


def named_weights(folder: Path) -> Path | None:
    config = folder / CONFIG
    name = jsons.read(config).get(WEIGHTS_KEY) if os.path.lexists(config) else None
    if name is not None and not (isinstance(name, str) and _stays_inside(name)):
        cause = f"its {WEIGHTS_KEY} is {name!r:.60}; expected a file of this folder"
        raise FileError(config, None, cause)
    return None if name is None else folder / name


def candidates(names: Collection[str]) -> list[str]:
    """Among a folder's files, one for each checkpoint of the kind that a reader prefers."""
    indexes = "*.safetensors.index.json"
    for pattern in (WEIGHTS, INDEX, indexes, DIFFUSERS_WEIGHTS, "*.safetensors", "*.gguf"):
        if found := sorted(fnmatch.filter(names, pattern), reverse=True):
            return sorted({shard(name): name for name in found}.values())
    return []


def main_file(folder: Path) -> Path:
    """A folder's index, or else its only checkpoint file or a shard of that."""
    if (named := named_weights(folder)) and os.path.lexists(named):
        return named
    found = candidates(names := os.listdir(folder))
    if len(found) > 1:
        cause = f"it holds several checkpoints; name one of {', '.join(found)}"
        raise FileError(folder, None, cause)
    if found:
        return folder / found[0]
    for name in sorted(names):
        if name.lower().endswith(PICKLES):
            raise FileError(folder / name, None, NO_PICKLES)
    raise FileError(folder, None, "it holds no safetensors or GGUF file")
