"""A model's tensors, described up front and read one at a time."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from samebits.arrays import Extent, HostArray, dtypes
from samebits.errors import DTypeError
from samebits.files.faults import blame
from samebits.formats.encoding import Encoding
from samebits.formats.layout import Layout
from samebits.ops.tensor import QuantizedTensor
from samebits.ops.transfer import to_host

Tensor = QuantizedTensor | HostArray
Progress = Callable[[int, int, str], None]
"""Takes the number of tensors done, their total, and the name of the next."""
PER_ROW = -1
"""The group size by which AWQ's and GPTQ's configs mean one group per row."""


class Foreign(NamedTuple):
    """A GGUF's tensor of a type that the spec lacks, as it is stored."""

    format: str
    code: int
    read: Callable[[], HostArray]


class Origin(NamedTuple):
    """How a tensor is stored, where its planes do not say all that its arrays and config do."""

    layout: str
    config: Mapping[str, Any]
    arrays: Mapping[str, Callable[[], HostArray]]


@dataclass(frozen=True)
class Entry:
    """What is known of a tensor without reading it."""

    shape: tuple[int, ...]
    dtype: str
    read: Callable[[], Any]
    file: Path | None = None
    encoding: Encoding | None = None
    group_size: int | None = None
    """An int4 file's own group size, of which the encoding's blocks may be parts."""
    stored_bytes: int | None = None
    """What the file spends on it, where that is not the size of its planes."""
    former_name: str | None = None
    """Its name in transformers, if it has been given llama.cpp's."""
    foreign: Foreign | None = None
    """If it is set, `read` decodes to f32."""
    origin: Origin | None = None
    skipped_as: str | None = None
    """The module that a skip list names for it and its siblings, in place of its own layer."""

    @property
    def elems(self) -> int:
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        return not self.is_quantized and self.dtype in dtypes.FLOATS

    @property
    def is_quantized(self) -> bool:
        return self.encoding is not None or self.foreign is not None

    @property
    def format(self) -> str:
        if self.foreign is not None:
            return self.foreign.format
        return self.dtype if self.encoding is None else self.encoding.format.name

    @property
    def nbytes(self) -> int:
        if self.stored_bytes is not None:
            return self.stored_bytes
        if self.encoding is None:
            return Extent(self.shape, self.dtype).nbytes
        return Layout.of(self.encoding, self.shape).nbytes


class Checkpoint(Mapping[str, Tensor]):
    """Tensors by the float model's names. Each look-up reads its tensor anew, and keeps nothing.

    Made by `load`, `quantize_checkpoint` and `convert_checkpoint`.
    """

    def __init__(
        self,
        entries: Mapping[str, Entry],
        layout: str,
        metadata: Mapping[str, Any],
        path: Path | None = None,
        folder: Path | None = None,
        notes: Mapping[str, str] | None = None,
        files: Sequence[Path] = (),
    ) -> None:
        self.layout = layout
        self.metadata = dict(metadata)
        """A GGUF's keys and values, or else the contents of config.json."""
        self._entries = entries
        self._path = path
        self._folder = folder
        """Where the tokenizer and the model's other files are."""
        self._notes = notes or {}
        """A safetensors header's free text, such as a licence."""
        self._files = files
        """The weights, the index and the configs that it was read from."""

    def __getitem__(self, name: str) -> Tensor:
        entry = self._entries[name]
        with blame(entry.file, name):
            return entry.read()

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return f"Checkpoint({len(self)} tensors, layout={self.layout!r})"

    def _stored(self, name: str) -> Tensor:
        """As a look-up, but a foreign tensor's bytes are not decoded."""
        foreign = self._entries[name].foreign
        return self[name] if foreign is None else foreign.read()

    def _derive(
        self, entries: Mapping[str, Entry], layout: str, metadata: Mapping[str, Any]
    ) -> "Checkpoint":
        origin = self._path, self._folder, self._notes, self._files
        return Checkpoint(entries, layout, metadata, *origin)

    def _names(self, progress: Progress | None) -> Iterator[str]:
        for done, name in enumerate(self):
            if progress is not None:
                progress(done, len(self), name)
            yield name


def describe(tensors: Mapping[str, Any]) -> dict[str, Entry]:
    """The entries of any mapping. Each value is looked up once now, and again when it is read."""
    if not isinstance(tensors, Mapping):
        raise DTypeError(f"checkpoint is a {type(tensors).__name__}; expected a mapping by name")

    def read(name: str) -> Any:
        return to_host(tensors[name])

    entries = {}
    for name in tensors:
        if not isinstance(name, str):
            raise DTypeError(f"checkpoint has the key {name!r}; expected strings")
        with blame(None, name):
            value = read(name)
        quantized = isinstance(value, QuantizedTensor)
        dtype = value.dtype if quantized else dtypes.name_of(value.dtype)
        encoding = value.layout.encoding if quantized else None
        entries[name] = Entry(value.shape, dtype, functools.partial(read, name), None, encoding)
    return entries
