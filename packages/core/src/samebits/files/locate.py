"""From what a user names to the files of a checkpoint."""

import glob
import os
import re
from pathlib import Path

from samebits.errors import FileError
from samebits.files.companions import CONFIG, OLD_CONFIGS, PICKLES, SUBFOLDERS
from samebits.files.faults import need

INDEX = "model.safetensors.index.json"
WEIGHTS = "model.safetensors"
NO_PICKLES = "samebits never unpickles, since that runs code; convert it to safetensors first"

_SUFFIXES = (".gguf", ".safetensors")
_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:/(.+\.(?:gguf|safetensors)))?")
_HUB_COMPANIONS = (
    *("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py"),
    *("LICENSE*", ".gitattributes"),
)
_SHARD = re.compile(r"(.*)-[0-9]{5}-of-([0-9]{5})(\.\w+)")


def local(name: str | os.PathLike[str]) -> Path:
    if not isinstance(name, str | os.PathLike) or not os.fspath(name):
        raise FileError(None, None, f"the path is {name!r:.60}; expected a file or folder's name")
    # Path's own method raises for a user that does not exist.
    return Path(os.path.expanduser(name))


def resolve(name: str | os.PathLike[str]) -> Path:
    """A local file or folder. Only a string that cannot be a local path is taken to the Hub."""
    path = local(name)
    if path.exists():
        return path.absolute()
    hub = _HUB_NAME.fullmatch(name) if isinstance(name, str) else None
    if hub is None or Path(path.parts[0]).exists() or hub[1].endswith(_SUFFIXES):
        raise FileError(path, None, "there is no such file or folder")
    need("huggingface_hub")
    try:
        found = _download_file(hub[1], hub[2]) if hub[2] else _download_folder(hub[1])
    except Exception as error:  # The Hub's client has many ways to say no.
        reason = " ".join(str(error).split()) or type(error).__name__
        cause = f"there is no such file or folder, and the Hub did not give it: {reason:.400}"
        raise FileError(name, None, cause) from error
    if found.is_dir() and not any(found.glob("*.safetensors")):
        cause = f"it has no safetensors file on the Hub; name a GGUF as {name}/FILE.gguf"
        raise FileError(name, None, cause)
    return found


def _download_file(repository: str, name: str) -> Path:
    client = need("huggingface_hub")
    files = [client.hf_hub_download(repository, file.as_posix()) for file in shards(name)]
    if name.endswith(".safetensors"):
        configs = (Path(name).with_name(config).as_posix() for config in (CONFIG, *OLD_CONFIGS))
        client.snapshot_download(repository, allow_patterns=[*map(glob.escape, (name, *configs))])
    return Path(files[0])


def _download_folder(repository: str) -> Path:
    """Each request repeats the earlier patterns, since the client warns if nothing matches."""
    download = need("huggingface_hub").snapshot_download
    wanted = [WEIGHTS, "model-*-of-*.safetensors", *_HUB_COMPANIONS]
    folder = Path(download(repository, allow_patterns=wanted, ignore_patterns="*/*"))
    # Repositories often hold their weights twice, so other names are only a second choice.
    if not any(folder.glob("model*.safetensors")):
        download(repository, allow_patterns=[*wanted, "*.safetensors"], ignore_patterns="*/*")
    wanted = [glob.escape(path.name) for path in folder.iterdir() if path.is_file()]
    wanted += [f"{name}/*" for name in SUBFOLDERS]
    download(repository, allow_patterns=wanted, ignore_patterns=[f"*{end}" for end in PICKLES])
    return folder


def shards(file: Path | str) -> list[Path]:
    """All the files of which a name such as `x-00002-of-00003.gguf` is one."""
    file = Path(file)
    if (match := _SHARD.fullmatch(file.name)) is None:
        return [file]
    stem, count, suffix = match.groups()
    numbers = range(1, int(count) + 1)
    return [file.with_name(f"{stem}-{i:05}-of-{count}{suffix}") for i in numbers] or [file]


def main_file(folder: Path) -> Path:
    """A folder's index, or else its only checkpoint file or the first shard of that."""
    for name in (WEIGHTS, INDEX):
        if (folder / name).exists():
            return folder / name
    for pattern in ("*.safetensors.index.json", "*.safetensors", "*.gguf"):
        found = sorted({shards(path)[0] for path in folder.glob(pattern)})
        if len(found) > 1:
            names = ", ".join(path.name for path in found)
            raise FileError(folder, None, f"it holds several checkpoints; name one of {names}")
        if found:
            return found[0]
    for path in sorted(folder.iterdir()):
        if path.suffix.lower() in PICKLES:
            raise FileError(path, None, NO_PICKLES)
    raise FileError(folder, None, "it holds no safetensors or GGUF file")
