"""From what a user names to the files of a checkpoint."""

import os
import re
from pathlib import Path

from samebits.errors import FileError
from samebits.files.faults import need

INDEX = "model.safetensors.index.json"
WEIGHTS = "model.safetensors"
PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
NO_PICKLES = "samebits never unpickles, since that runs code; convert it to safetensors first"

_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:/(.+\.gguf))?")
_HUB_FILES = ("*.safetensors", "*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py")
_SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.\w+)")


def resolve(name: str | os.PathLike[str]) -> Path:
    """A local file or folder. Only a string that cannot be a local path is taken to the Hub."""
    path = Path(name).expanduser()
    if path.exists():
        return path.absolute()
    hub = _HUB_NAME.fullmatch(name) if isinstance(name, str) else None
    if hub is None or Path(path.parts[0]).exists() or hub[1].endswith((".gguf", ".safetensors")):
        raise FileError(path, None, "there is no such file or folder")
    client = need("huggingface_hub")
    try:
        if hub[2]:
            files = [client.hf_hub_download(hub[1], file.as_posix()) for file in shards(hub[2])]
            return Path(files[0])
        wanted = [*_HUB_FILES, "LICENSE*"]
        return Path(client.snapshot_download(hub[1], allow_patterns=wanted, ignore_patterns="*/*"))
    except Exception as error:  # The Hub's client has many ways to say no.
        reason = next(iter(str(error).splitlines()), type(error).__name__)
        cause = f"there is no such file or folder, and the Hub did not give it: {reason}"
        raise FileError(name, None, cause) from error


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
        if path.suffix in PICKLES:
            raise FileError(path, None, NO_PICKLES)
    raise FileError(folder, None, "it holds no safetensors or GGUF file")
