"""A checkpoint in any layout, as the state dict that transformers loads a model from."""

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

import samebits as sb
from samebits.files import faults, schemes, selection
from samebits.files.checkpoint import Entry
from samebits.formats.layout import Layout
from samebits.formats.slicing import has_byte_rows
from samebits.torch import caller, experts, from_gguf, models, renaming, ties, unused
from samebits.torch.held import as_tensor
from samebits.torch.renaming import Entries, Group


def floats(entry: Entry) -> Tensor:
    with faults.blame(entry.file, entry.former_name):
        value = entry.read()
        if isinstance(value, sb.QuantizedTensor):
            value = sb.dequantize(value, "float32")
        return as_tensor(value).contiguous()


def check(path: Any, name: str, entry: Entry | None, shape: Any, is_float: bool) -> None:
    """Raises unless the entry can be the model's tensor of this name."""
    if entry is None:
        raise sb.FileError(path, name, "the model needs it, and the checkpoint lacks it")
    if entry.shape != shape:
        cause = f"its shape is {entry.shape}, and the config needs {shape}"
        raise sb.FileError(path, entry.former_name, cause)
    if is_float and entry.encoding is None and "float" not in entry.dtype:
        cause = f"it is {entry.dtype}, and no known layout says how to decode it"
        raise sb.FileError(path, entry.former_name, cause)


def warn_of_decoding(read_as_floats: Iterable[Entry]) -> None:
    if decoded := [entry.former_name for entry in read_as_floats if entry.encoding]:
        message = f"no layer can keep {len(decoded)} tensors packed, such as {decoded[0]}"
        caller.warn(f"{message}; they were decoded to floats")


@dataclasses.dataclass
class _Unread:
    """transformers reads a tensor by indexing it, so this one stays in its file until then."""

    entry: Entry

    def __getitem__(self, _: object) -> Tensor:
        return floats(self.entry)


class Source:
    """`options` are those of `from_pretrained`. With `new_head`, the checkpoint may lack a head."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        checkpoint: sb.Checkpoint,
        format: str | None,
        options: Mapping[str, Any],
        new_head: bool,
    ) -> None:
        self._path, self.checkpoint, self._format = path, checkpoint, format
        self._options, self._new_head = options, new_head
        self.is_quantized = any(entry.is_quantized for entry in checkpoint._entries.values())
        self.has_model = False
        """Whether transformers got as far as to make the model."""
        self.state_dict: dict[str, Any] = {}
        """`match` fills it. A weight that stays packed is an empty tensor here."""
        self.leaves: dict[str, dict[str, list[str]]] = {}
        """For each module of experts that gets a layer for each matrix, as `Experts` takes them."""
        self.shared: set[str] = set()
        """Tied weights that are one tensor of the checkpoint."""
        self._packed: dict[str, list[Entry]] = {}
        self._entries = Entries()

    def __deepcopy__(self, _: object) -> Self:
        """transformers copies the config that holds this."""
        return self

    def match(self, model: Any) -> dict[str, list[Entry]]:
        """Checks every tensor against the model before any is read.

        Returns the tensors that stay packed, by the parameter of the float model that they make.
        """
        is_gguf, groups = self.checkpoint.layout == schemes.GGUF, dict[str, Group]()
        if is_gguf:
            entries = from_gguf.for_model(model, self.checkpoint)
        else:
            key_mapping = self._options.get("key_mapping")
            entries, groups = renaming.for_model(model, self.checkpoint, key_mapping)
        keys = {name: name if is_gguf else entry.former_name for name, entry in entries.items()}
        self._entries, meta_tensors = entries, model.state_dict()
        for prefix, module in model.named_modules():
            self._match_experts(prefix, module, groups)
        converted = Entries()
        for name, group in groups.items():
            converted |= group.results(model, name)
        entries |= converted
        absent = self._tie(model)
        for name, layer in model.named_modules():
            if (entry := entries.get(f"{name}.weight")) and _can_stay_packed(layer, entry):
                self._packed[f"{name}.weight"] = [entry]
        others = {name: each for name, each in entries.items() if name not in meta_tensors}
        unused.check(model, others, self._new_head)
        names = [
            name
            for name in meta_tensors
            if name not in absent and self._fits(model, name, meta_tensors)
        ]
        unpacked = {
            str(keys.get(name, name)): entries[name]
            for name in names
            if name not in self._packed and name not in converted
        }
        unpacked |= {str(each.former_name): each for g in groups.values() for each in g.entries}
        self.state_dict |= {key: _Unread(entry) for key, entry in unpacked.items()}
        for name in self._packed:
            empty = torch.empty((0,) * meta_tensors[name].ndim, device="cpu")
            self.state_dict[str(keys.get(name, name))] = empty
        warn_of_decoding(unpacked.values())
        return self._packed

    def matrices(self, name: str) -> Iterator[Any]:
        """Of one of the parameters that `match` returned. Some of a stack's may be floats."""
        for entry in self._packed[name]:
            value = floats(entry) if entry.encoding is None else entry.read()
            is_stack = len(entry.shape) == 3
            yield from (value[index] for index in range(entry.shape[0])) if is_stack else [value]

    def blame(self, name: str) -> contextlib.AbstractContextManager[None]:
        entry = self._packed[name][0] if name in self._packed else self._entries[name]
        return faults.blame(entry.file, entry.former_name)

    def _match_experts(self, prefix: str, module: Any, groups: dict[str, Group]) -> None:
        """Experts that are quantized, or that the format takes, get a layer for each matrix."""
        entries, leaves, stored = self._entries, dict[str, list[str]](), dict[str, Entries]()
        for stack in experts.projections(module):
            name, count = f"{prefix}.{stack}", len(getattr(module, stack))
            if name in groups and (apart := renaming.leaves(groups[name].converter)):
                leaves[stack], stored[stack] = apart, groups[name].by_expert(prefix)
            elif name in entries:
                leaves[stack], stored[stack] = [], {name: entries[name]}
            else:  # As `save_model` writes a stack that its layout cannot hold.
                names = (f"{prefix}.{index}.{stack}.weight" for index in range(count))
                leaves[stack], stored[stack] = (
                    [stack],
                    {n: entries[n] for n in names if n in entries},
                )
        found = [entry for each in stored.values() for entry in each.values()]
        is_packed = any(entry.encoding for entry in found)
        is_taken = self._format is not None and all(
            selection.takes(self.checkpoint, str(each.former_name), self._format) for each in found
        )
        if not (found and all(stored.values()) and (is_packed or is_taken)):
            return
        self.leaves[prefix] = leaves
        for stack, own in stored.items():
            name, (count, rows, columns) = f"{prefix}.{stack}", experts.shape(module, stack)
            if not is_packed or not (leaves[stack] or own[name].encoding):
                continue  # transformers loads these floats.
            shapes: dict[str, tuple[int, ...]] = {
                f"{prefix}.{index}.{leaf}.weight": (rows // len(leaves[stack]), columns)
                for index in range(count)
                for leaf in leaves[stack]
            } or {name: (count, rows, columns)}
            for each, shape in shapes.items():
                check(self._path, each, own.get(each), shape, is_float=True)
            self._packed[name] = [own[each] for each in shapes]
            groups.pop(name, None)
            entries |= own  # A matrix too many is left among them, and so is refused.
            for each in shapes:
                del entries[each]

    def _tie(self, model: Any) -> set[str]:
        """The tied weights that transformers will give the floats of another name.

        Layers cannot share a quantized tensor, so each gets an entry, and the model is not tied.
        """
        entries, absent = self._entries, set[str]()
        for names in ties.groups(model):
            if (stored := next((entries[name] for name in names if name in entries), None)) is None:
                continue
            lacking = [name for name in names if name not in entries]
            if stored.encoding is None:
                absent.update(lacking)
            else:
                entries |= dict.fromkeys(lacking, stored)
            if lacking:
                self.shared.update(name for name in names if entries.get(name, stored) is stored)
            if any(name in entries and entries[name].encoding for name in names):
                ties.untie(model, names)
        return absent

    def _fits(self, model: Any, name: str, meta_tensors: Mapping[str, Tensor]) -> bool:
        """False for a tensor that transformers is to start afresh. It raises for other misfits."""
        prefix, entry = name.rpartition(".")[0], self._entries.get(name)
        if name in self._packed and prefix in self.leaves:
            return True
        layer = model.get_submodule(prefix) if name in self._packed else None
        shape = tuple(models.outputs_by_inputs(layer, meta_tensors[name]).shape)
        if entry is None and self._new_head and _is_of_head(model, name):
            return False
        if entry and entry.shape != shape and self._options.get("ignore_mismatched_sizes"):
            self._packed.pop(name, None)
            return False
        check(self._path, name, entry, shape, meta_tensors[name].is_floating_point())
        return True


def _can_stay_packed(layer: nn.Module, entry: Entry) -> bool:
    if entry.encoding is None:
        return False
    is_table = type(layer) is nn.Embedding and layer.max_norm is None
    return models.is_linear(layer) or (
        is_table and has_byte_rows(Layout.of(entry.encoding, entry.shape))
    )


def _is_of_head(model: Any, name: str) -> bool:
    """Whether it lies outside the base model, or in the pooler that only some heads use."""
    is_outside = model.base_model is not model and name.split(".")[0] != model.base_model_prefix
    return is_outside or "pooler" in name.split(".")
