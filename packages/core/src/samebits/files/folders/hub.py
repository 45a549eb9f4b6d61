"""Takes a name that is no local path to the Hugging Face Hub, and fetches only what is needed."""

import contextlib
import glob
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from samebits.errors import FileError
from samebits.files.faults import need
from samebits.files.folders import locate
from samebits.files.folders.companions import CONFIGS, PICKLES, SUBFOLDERS

_SUFFIXES = (".gguf", ".safetensors")
_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:/(.+\.(?:gguf|safetensors)))?")
_COMPANIONS = (
    *("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py"),
    *("LICENSE*", ".gitattributes"),
)
_REFUSED = "there is no such file or folder, and the Hub did not give it"


def resolve(name: str | os.PathLike[str], revision: str | None) -> Path:
    """A local file or folder. Only a string that cannot be a local path is taken to the Hub."""
    path = locate.local(name)
    if path.exists():
        if revision is not None:
            raise FileError(path, None, f"it is a local path, so it has no revision {revision!r}")
        return path.absolute()
    match = _NAME.fullmatch(name) if isinstance(name, str) else None
    if match is None or Path(path.parts[0]).exists() or match[1].endswith(_SUFFIXES):
        raise FileError(path, None, "there is no such file or folder")
    snapshot = _Snapshot(str(name), match[1], revision)
    return snapshot.file(PurePosixPath(match[2])) if match[2] else snapshot.model()


class _Snapshot:
    """One revision of a repository. It is listed by the caller's name for it, as mirrors need."""

    _folder: Path

    def __init__(self, name: str, repository: str, revision: str | None) -> None:
        self._name, self._repository, self._revision = name, repository, revision
        self._hub = need("huggingface_hub")
        with self._refusal():
            self._files = self._listing()

    @contextlib.contextmanager
    def _refusal(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The Hub's client has many ways to say no.
            reason = " ".join(str(error).split()) or type(error).__name__
            raise FileError(self._name, None, f"{_REFUSED}: {reason:.400}") from error

    def _listing(self) -> list[str]:
        """What the Hub has or, if it cannot be asked, what was fetched before."""
        where: dict[str, Any] = {"repo_id": self._repository, "revision": self._revision}
        try:
            tree = list(self._hub.list_repo_tree(**where, recursive=True))
        except Exception as error:
            try:
                cached = self._hub.snapshot_download(
                    **where, local_files_only=True, allow_patterns=[]
                )
            except Exception:
                raise error from None
            self._folder, self._revision = Path(cached), Path(cached).name
            return [
                p.relative_to(cached).as_posix() for p in self._folder.rglob("*") if p.is_file()
            ]
        return [each.path for each in tree if hasattr(each, "blob_id")]

    def _fetch(self, patterns: Iterable[str], *, ignored: Iterable[str] = ("*/*",)) -> Path:
        wanted = {"allow_patterns": [*patterns], "ignore_patterns": [*ignored]}
        for name in self._hub.utils.filter_repo_objects(self._files, **wanted):
            with self._refusal():
                file = self._hub.hf_hub_download(self._repository, name, revision=self._revision)
            # A branch may move between two requests. The folder has the name of its commit.
            self._folder = Path(file).parents[name.count("/")]
            self._revision = self._folder.name
        if not hasattr(self, "_folder"):
            raise FileError(self._name, None, f"{_REFUSED}: the repository has no such file")
        return self._folder

    def _pattern(self, file: Path) -> str:
        """A glob that matches the file and, if that is a numbered shard, the others of its set."""
        name = glob.escape(file.relative_to(self._folder).as_posix())
        return locate.shard(name, "?????")

    def _fetch_files(self, files: Iterable[Path]) -> None:
        self._fetch(sorted(set(map(self._pattern, files))), ignored=())

    def _fetch_indexed(self, index: Path | None) -> None:
        if index is not None and locate.is_index(index):
            self._fetch_files(set(locate.indexed(index).values()))

    def file(self, name: PurePosixPath) -> Path:
        patterns = [locate.shard(glob.escape(str(name)), "?????")]
        if name.suffix == ".safetensors":
            beside = (*CONFIGS, *[locate.INDEX] * locate.is_shard(name.name))
            patterns += [glob.escape(str(name.with_name(each))) for each in beside]
        file = self._fetch(patterns, ignored=()) / name
        if not file.exists():
            raise FileError(self._name, None, f"{_REFUSED}: the repository has no such file")
        self._fetch_indexed(locate.index_of(file))
        return file

    def model(self) -> Path:
        is_bare = all(name.endswith((*_SUFFIXES, ".md")) for name in self._files)
        folder = self._fetch([locate.WEIGHTS, "*.md"] if is_bare else _COMPANIONS)
        if (main := locate.named_weights(folder)) is not None:
            self._fetch_files([main])
        if main is None or not main.exists():
            # Repositories often hold their weights twice, so other names are only a later choice.
            for pattern in (locate.WEIGHTS, "model-*-of-*.safetensors", "*.safetensors"):
                if any(self._fetch([pattern]).glob(pattern)) or any(
                    folder.glob("*.safetensors.index.json")
                ):
                    break
            else:
                cause = (
                    f"it has no safetensors file on the Hub; name a GGUF as {self._name}/FILE.gguf"
                )
                raise FileError(self._name, None, cause)
        self._fetch_indexed(locate.main_file(folder))
        self._fetch((f"{name}/*" for name in SUBFOLDERS), ignored=(f"*{end}" for end in PICKLES))
        return folder
