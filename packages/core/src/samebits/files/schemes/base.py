"""What the layouts inside safetensors files have in common."""

import dataclasses
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from samebits.arrays import HostArray
from samebits.errors import ArgumentError, FileError
from samebits.files import activations
from samebits.files.checkpoint import Checkpoint, Entry, Origin
from samebits.files.folders.settings import CONFIG_KEY
from samebits.files.loaders import names as loader_names
from samebits.files.stored import Stored
from samebits.ops.tensor import QuantizedTensor

Config = Mapping[str, Any]
"""A config.json's `quantization_config`."""
REQUANTIZE = "storing it would change values, which needs convert --requantize (requantize=True)"
WEIGHT = "weight"


class Arrays(dict[str, Stored]):
    """The arrays of a checkpoint that no quantized tensor has claimed yet."""

    def prefixes(self, *suffixes: str) -> dict[str, Stored]:
        """What comes before any of these last parts of a name, with an array that shows it."""
        return {
            name.removesuffix(suffix): array
            for name, array in self.items()
            for suffix in suffixes
            if f".{name}".endswith(f".{suffix}")
        }

    def of(self, name: str, *suffixes: str) -> list[Stored]:
        return [self[name + suffix] for suffix in suffixes if name + suffix in self]

    def claim(self, name: str, sibling: Stored) -> Stored:
        if name not in self:
            cause = f"this plane is missing; {sibling.name} needs it"
            raise FileError(sibling.source.path, name, cause)
        return self.pop(name)


class Packing:
    """One ecosystem's way to store quantized tensors. An instance writes one checkpoint."""

    name: ClassVar[str]
    formats: ClassVar[tuple[str, ...]] = ()
    """The formats that it holds. The first is the default."""
    most_arrays: ClassVar[int] = 4
    """The most arrays that one quantized tensor is stored as."""

    @classmethod
    def shows_in(cls, arrays: Arrays) -> bool:
        """Whether the arrays alone give this layout away, so that it needs no config."""
        return False

    @classmethod
    def unpack(cls, arrays: Arrays, config: Config) -> dict[str, Entry]:
        """Takes the arrays of the quantized tensors out of `arrays`, and describes the tensors."""
        return {}

    @classmethod
    def copyable(cls, entry: Entry, stored: list[Stored], config: Config) -> Entry:
        """Attaches the stored arrays to an entry, so that this layout can write them back."""
        origin = Origin(cls.name, config, {array.name: array.read for array in stored})
        size = sum(array.extent.nbytes for array in stored)
        return dataclasses.replace(entry, origin=origin, stored_bytes=size)

    @classmethod
    def nudged(cls, w: QuantizedTensor) -> QuantizedTensor:
        """Changes the last bit of a scale, where the layout could not hold it otherwise."""
        return w

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.entries, self.metadata = checkpoint._entries, checkpoint.metadata
        self.quantized = {name: e for name, e in self.entries.items() if e.encoding is not None}
        own = {n: o for n, e in self.quantized.items() if (o := e.origin) and o.layout == self.name}
        self.copied = own if len(own) == len(self.quantized) else {}
        """The tensors that are written back as they were read: all quantized ones, or none."""

    def obstacle(self, w: QuantizedTensor) -> str | None:
        """Why these values cannot be stored unchanged, though their format can."""
        return None

    def check(self, w: QuantizedTensor) -> None:
        if obstacle := self.obstacle(w):
            raise ArgumentError(f"{obstacle}; {REQUANTIZE}")

    def pack(self, name: str, w: QuantizedTensor) -> dict[str, HostArray]:
        raise ArgumentError(f"it is {w.format}, and the layout {self.name} holds only floats")

    def config(self, old: Config) -> Config:
        """The config of what was packed. `old` is the source's, which may be another layout's."""
        return {}

    def final_config(self) -> Config:
        for origin in self.copied.values():
            return origin.config
        config = self.config(self.metadata.get(CONFIG_KEY) or {}) if self.quantized else {}
        scales = activations.scales(self.entries)
        stray = [name for name in scales if f"{name.rpartition('.')[0]}.{WEIGHT}" in self.quantized]
        if stray and config.get("activation_scheme") != "static":
            warnings.warn(
                f"activation scales, such as {stray[0]}, are kept, but the new config describes "
                "only weights; other loaders may ignore or refuse them",
                stacklevel=2,
            )
        return config

    def float_modules(self) -> list[str]:
        """The layers that a loader must leave alone."""
        floats = dict.fromkeys(
            f"{entry.skipped_as}.{WEIGHT}" if entry.skipped_as else name
            for name, entry in self.entries.items()
            if entry.is_float and len(entry.shape) == 2
        )
        head = loader_names.usual_head(self.metadata)
        return modules(floats) + [head] * (f"{head}.{WEIGHT}" not in self.entries)

    def skip_list(self, *, whole_names: bool = False) -> list[str]:
        """`float_modules`, and transformers' names for the layers that it would not find there.

        The file's names stay, since other runtimes and older versions of transformers go by them.
        """
        listed = self.float_modules()
        more = [*loader_names.renamed(self.metadata, listed)]
        more += loader_names.other_heads(self.metadata, self.entries)
        if whole_names:
            return list(dict.fromkeys(listed + more))
        # Routers are subclasses of a linear layer, which only compressed-tensors would take.
        more = [name for name in more if not name.endswith(".router")]
        return listed + [name for name in more if not loader_names.is_skipped(name, listed)]

    def float_experts(self) -> list[str]:
        stacks = (n for n, e in self.entries.items() if e.is_float and is_stack(n, e.shape))
        return list(dict.fromkeys(name.rpartition(".")[0] for name in stacks))


def is_stack(name: str, shape: tuple[int, ...]) -> bool:
    """Whether it is the stacked matrices of experts. A convolution has such a shape too."""
    return len(shape) > 2 and ("experts" in name or "_exps" in name)


def modules(names: Iterable[str]) -> list[str]:
    return [name.removesuffix(f".{WEIGHT}") for name in names if name.endswith(f".{WEIGHT}")]


def prefix_of(name: str, shape: tuple[int, ...]) -> str:
    """A linear layer's name with its final dot, which the names of its arrays start with."""
    if len(shape) != 2 or not f".{name}".endswith(f".{WEIGHT}"):
        raise ArgumentError(
            f"it has shape {shape}; this layout holds only matrices whose names end in .{WEIGHT}"
        )
    return name.removesuffix(WEIGHT)


def matrix_shape(array: Stored) -> tuple[int, int]:
    if len(array.shape) != 2:
        raise array.fault(f"it has shape {array.shape}; expected a matrix")
    return array.shape[0], array.shape[1]


class Floats(Packing):
    name = "safetensors"
