"""Writes a checkpoint as one safetensors file, or as several with transformers' index."""

import collections
import json
import re
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path

from samebits.arrays import HostArray
from samebits.errors import ArgumentError
from samebits.files import jsons, schemes
from samebits.files.checkpoint import Checkpoint, Progress
from samebits.files.faults import blame
from samebits.files.folders import locate
from samebits.files.folders.settings import CONFIG_KEY
from samebits.files.loaders.names import is_diffusers
from samebits.files.safetensors.writer import Writer, create, record_room
from samebits.ops.tensor import QuantizedTensor

_SIZE = re.compile(r"(\d{1,20}(?:\.\d{1,20})?) *(?:([kmgt])(i?))?b?")
_CONFIG_BYTES = 4096
"""A bound on a config, but for its list of layers."""


def parse_size(size: int | str) -> int:
    """As in transformers, "5GB" is 5 * 10^9 bytes. "5GiB" is 5 * 2^30."""
    if match := _SIZE.fullmatch(str(size).strip().lower()):
        number, prefix, binary = match.groups()
        unit = (1024 if binary else 1000) ** " kmgt".index(prefix or " ")
        if count := int(Decimal(number) * unit):
            return count
    raise ArgumentError(f"max_shard_size is {size!r}; expected a size such as 5GB or 500MiB")


class Shards:
    """Packs a checkpoint's tensors in order, one at a time. `out` is the name for messages."""

    def __init__(self, checkpoint: Checkpoint, out: Path, progress: Progress | None) -> None:
        self._checkpoint, self._out = checkpoint, out
        self.packing = schemes.PACKINGS[checkpoint.layout](checkpoint)
        self._names = checkpoint._names(progress)
        self._left = collections.deque(checkpoint)
        self._next: dict[str, HostArray] = {}
        """The arrays of a tensor that is packed but not yet written."""
        self._homes: dict[str, Path] = {}
        self._total = 0

    def write_lone(self, path: Path) -> None:
        """The header holds the config, since no folder does."""
        self._write(path, None, lone=True)

    def write_folder(self, folder: Path, limit: int | None) -> None:
        """A tensor's arrays stay together, so one that exceeds the limit gets its own file."""
        files: list[Path] = []
        while self._left or not files:
            files.append(folder / str(len(files)))
            self._write(files[-1], limit, lone=False)
        diffusers = is_diffusers(self._checkpoint.metadata)
        whole = folder / (locate.DIFFUSERS_WEIGHTS if diffusers else locate.WEIGHTS)
        if len(files) == 1:
            files[0].rename(whole)
            return
        first = f"{whole.stem}-00001-of-{len(files):05}.safetensors"
        names = {file: locate.shard(first, number) for number, file in enumerate(files, 1)}
        for file, name in names.items():
            file.rename(folder / name)
        homes = {array: names[file] for array, file in self._homes.items()}
        index = {"metadata": {"total_size": self._total}, "weight_map": homes}
        jsons.write(folder / (whole.name + locate.INDEX_SUFFIX), index)

    def _write(self, path: Path, limit: int | None, *, lone: bool) -> None:
        # transformers refuses a file without the first note.
        notes = {**self._checkpoint._notes, "format": "pt"}
        room = len(json.dumps(notes)) + _CONFIG_BYTES + self._room(limit, lone)
        with create(path, room) as writer:
            start, is_empty = self._total, True
            while self._left:
                with blame(self._out, self._left[0]):
                    self._next = self._next or self._pack(next(self._names))
                    size = sum(array.nbytes for array in self._next.values())
                    if limit is not None and not is_empty and self._total - start + size > limit:
                        break
                    self._flush(writer, path)
                self._total, is_empty = self._total + size, False
                self._left.popleft()
            if lone:
                notes[CONFIG_KEY] = json.dumps(self.packing.final_config())
            writer.finish(notes)

    def _pack(self, name: str) -> dict[str, HostArray]:
        if origin := self.packing.copied.get(name):
            return {key: read() for key, read in origin.arrays.items()}
        tensor = self._checkpoint[name]
        if not isinstance(tensor, QuantizedTensor):
            return {name: tensor}
        self.packing.check(tensor)
        return self.packing.pack(name, tensor)

    def _flush(self, writer: Writer, path: Path) -> None:
        for name in list(self._next):
            if name in self._homes:
                raise ArgumentError(f"the name {name} is taken")
            self._homes[name] = path
            writer.add(name, self._next.pop(name))

    def _room(self, limit: int | None, lone: bool) -> int:
        """A lone file's config may name each tensor once more."""
        copied = self.packing.copied
        room = len(json.dumps(json.dumps(self.packing.final_config()))) if lone and copied else 0
        for name in self._candidates(limit):
            arrays = self.packing.most_arrays if name in self.packing.quantized else 1
            arrays = len(copied[name].arrays) if name in copied else arrays
            room += (arrays + lone) * record_room(name)
        return room

    def _candidates(self, limit: int | None) -> Iterator[str]:
        """The tensors that could fit the next file. No format has codes of under four bits."""
        least = 0
        for index, name in enumerate(self._left):
            entry = self._checkpoint._entries[name]
            least += entry.nbytes if entry.encoding is None else entry.elems // 2
            if index and limit is not None and least > limit:
                return
            yield name
