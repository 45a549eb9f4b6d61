"""A folder's tensors under the names of transformers' model, by transformers' own rules."""

import copy
import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import samebits as sb
from samebits.files import selection
from samebits.files.checkpoint import Entry
from samebits.torch import experts
from samebits.torch.held import as_tensor

Entries = dict[str, Entry]
"""Each has its name in the file as `former_name`."""
_STACKING = (["MergeModulelist"], ["MergeModulelist", "Concatenate"])


@dataclasses.dataclass
class _Group:
    """Tensors that transformers joins or splits, by the pattern that each matched."""

    converter: Any
    sources: dict[str, list[Entry]]

    @property
    def entries(self) -> list[Entry]:
        return [entry for entries in self.sources.values() for entry in entries]


def described(checkpoint: sb.Checkpoint) -> Entries:
    return {
        name: dataclasses.replace(
            entry, read=functools.partial(checkpoint.__getitem__, name), former_name=name
        )
        for name, entry in checkpoint._entries.items()
    }


def for_model(
    model: Any, checkpoint: sb.Checkpoint, format: str | None
) -> tuple[Entries, list[Entry]]:
    """The tensors, and the quantized ones that had to be decoded to be joined or split.

    Experts that are quantized, or that `format` takes, get a layer for each matrix, in `model`.
    """
    entries, groups = _renamed(model, described(checkpoint))
    for prefix, module in list(model.named_modules()):
        names = [f"{prefix}.{stack}" for stack in experts.projections(module)]
        apart = [groups[name] for name in names if name in groups and _only_stacks(groups[name])]
        whole = [entries[name] for name in names if name in entries]
        found = [entry for group in apart for entry in group.entries] + whole
        wanted = any(entry.encoding for entry in found) or (
            format is not None
            and all(selection.takes(checkpoint, str(each.former_name), format) for each in found)
        )
        if names and wanted and len(apart) + len(whole) == len(names):
            leaves: dict[str, list[str]] = {stack: [] for stack in experts.projections(module)}
            for name, stack in zip(names, leaves, strict=True):
                if name in groups:
                    leaves[stack] = _by_expert(prefix, groups.pop(name), entries)
                else:
                    _unstack(name, module.is_transposed, entries)
            model.set_submodule(prefix, experts.Experts(module, leaves))
    for name, group in groups.items():
        entries |= _converted(model, name, group)
    return entries, [each for group in groups.values() for each in group.entries if each.encoding]


def floats(entry: Entry) -> Tensor:
    value = entry.read()
    if isinstance(value, sb.QuantizedTensor):
        value = sb.dequantize(value, "float32")
    return as_tensor(value)


def _renamed(model: Any, stored: Entries) -> tuple[Entries, dict[str, _Group]]:
    from transformers import conversion_mapping, core_model_loading

    rules = conversion_mapping.get_model_conversion_mapping(model)
    converters = [rule for rule in rules if isinstance(rule, core_model_loading.WeightConverter)]
    renamings = [rule for rule in rules if isinstance(rule, core_model_loading.WeightRenaming)]
    owners = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    wanted, entries, groups = model.state_dict(), Entries(), dict[str, _Group]()
    for name, entry in stored.items():
        new, pattern = core_model_loading.rename_source_key(
            name, renamings, converters, model.base_model_prefix, wanted
        )
        if new not in wanted:
            # One that the model lacks keeps its new name, by which `unused` judges it.
            new, pattern = name if name in wanted or pattern else new, None
        if pattern is not None:
            group = groups.setdefault(new, _Group(owners[pattern], {}))
            group.sources.setdefault(pattern, []).append(entry)
        elif entries.setdefault(new, entry) is not entry:
            cause = f"it and {entries[new].former_name} are both the model's {new}"
            raise sb.FileError(entry.file, name, cause)
    return entries, groups


def _only_stacks(group: _Group) -> bool:
    return [type(step).__name__ for step in group.converter.operations] in _STACKING


def _by_expert(prefix: str, group: _Group, entries: Entries) -> list[str]:
    """Adds the matrices of a file that has them apart. A pattern ends in `*.LEAF.weight`."""
    leaves = {pattern: pattern.split(".")[-2] for pattern in group.converter.source_patterns}
    for pattern, sources in group.sources.items():
        for entry in sources:
            index = re.findall(r"\.(\d+)\.", str(entry.former_name))[-1]
            entries[f"{prefix}.{index}.{leaves[pattern]}.weight"] = entry
    return list(leaves.values())


def _unstack(stack: str, is_transposed: bool, entries: Entries) -> None:
    """Replaces a stack and its biases by their parts. A quantized one is never transposed."""
    prefix, _, leaf = stack.rpartition(".")
    for name, kind, rank in ((stack, "weight", 3), (f"{stack}_bias", "bias", 2)):
        if (entry := entries.pop(name, None)) is None:
            continue
        if len(entry.shape) != rank:
            cause = f"its shape is {entry.shape}; expected {rank} dimensions"
            raise sb.FileError(entry.file, entry.former_name, cause)
        turn = is_transposed and kind == "weight" and entry.encoding is None
        shape = entry.shape[:0:-1] if turn else entry.shape[1:]
        take = _handing_out(functools.partial(_parts, entry, turn))
        for index in range(entry.shape[0]):
            part = dataclasses.replace(entry, shape=shape, read=functools.partial(take, index))
            entries[f"{prefix}.{index}.{leaf}.{kind}"] = part


def _parts(entry: Entry, turn: bool) -> dict[int, Any]:
    whole = entry.read()
    return {index: whole[index].T if turn else whole[index] for index in range(entry.shape[0])}


def _converted(model: Any, name: str, group: _Group) -> Entries:
    first = group.entries[0]

    def convert(read: Callable[[Entry], Tensor]) -> dict[str, Tensor]:
        converter = copy.deepcopy(group.converter)
        for pattern, sources in group.sources.items():
            for entry in sources:
                converter.add_tensor(name, entry.former_name, pattern, read(entry))
        try:
            results = converter.convert(name, model=model, config=model.config)
        except (RuntimeError, ValueError, KeyError, IndexError) as error:
            cause = f"transformers cannot make {name} from it: {str(error)[:120]}"
            raise sb.FileError(first.file, first.former_name, cause) from error
        return {key: each[0] if isinstance(each, list) else each for key, each in results.items()}

    take = _handing_out(functools.partial(convert, floats))
    return {
        key: dataclasses.replace(
            first, shape=tuple(empty.shape), read=functools.partial(take, key), encoding=None
        )
        for key, empty in convert(lambda entry: torch.empty(entry.shape, device="meta")).items()
    }


def _handing_out(make: Callable[[], dict[Any, Any]]) -> Callable[[Any], Any]:
    """Makes several tensors when the first is asked for, and keeps each only until it is."""
    waiting: dict[Any, Any] = {}

    def take(key: Any) -> Any:
        if key not in waiting:
            waiting.update(make())
        return waiting.pop(key)

    return take
