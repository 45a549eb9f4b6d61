"""Where a folder's tensors will go in a model of transformers, by transformers' own rules."""

import copy
import dataclasses
import functools
import re
from collections.abc import Mapping
from typing import Any

import torch

import samebits as sb
from samebits.files.checkpoint import Entry

Entries = dict[str, Entry]
"""Each has its name in the file as `former_name`."""
_STACKING = (["MergeModulelist"], ["MergeModulelist", "Concatenate"])


@dataclasses.dataclass
class Group:
    """Tensors that transformers joins or splits, by the pattern that each matched."""

    converter: Any
    sources: dict[str, list[Entry]]

    @property
    def entries(self) -> list[Entry]:
        return [entry for entries in self.sources.values() for entry in entries]

    def by_expert(self, prefix: str) -> Entries:
        """The matrices of a stack, under the names that `Experts` gives their layers."""
        found = Entries()
        for pattern, sources in self.sources.items():
            for entry in sources:
                index = re.findall(r"\.(\d+)\.", str(entry.former_name))[-1]
                found[f"{prefix}.{index}.{pattern.split('.')[-2]}.weight"] = entry
        return found

    def results(self, model: Any, name: str) -> Entries:
        """What transformers will make of them. Only the shapes of these are of use."""
        first, converter = self.entries[0], copy.deepcopy(self.converter)
        for pattern, sources in self.sources.items():
            for entry in sources:
                empty = torch.empty(entry.shape, device="meta")
                converter.add_tensor(name, entry.former_name, pattern, empty)
        try:
            made = converter.convert(name, model=model, config=model.config)
        except (RuntimeError, ValueError, KeyError, IndexError) as error:
            cause = f"transformers cannot make {name} from it: {str(error)[:120]}"
            raise sb.FileError(first.file, first.former_name, cause) from error
        shapes = {key: (v[0] if isinstance(v, list) else v).shape for key, v in made.items()}
        return {
            key: dataclasses.replace(first, shape=tuple(shape), encoding=None)
            for key, shape in shapes.items()
        }


def described(checkpoint: sb.Checkpoint) -> Entries:
    return {
        name: dataclasses.replace(
            entry, read=functools.partial(checkpoint.__getitem__, name), former_name=name
        )
        for name, entry in checkpoint._entries.items()
    }


def for_model(
    model: Any, checkpoint: sb.Checkpoint, key_mapping: Mapping[str, str] | None
) -> tuple[Entries, dict[str, Group]]:
    """By the model's names: the tensors that are taken as they are, and the others."""
    from transformers.core_model_loading import rename_source_key

    renamings, converters = rules(model, key_mapping)
    owners = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    wanted, entries, groups = model.state_dict(), Entries(), dict[str, Group]()
    for name, entry in described(checkpoint).items():
        new, pattern = rename_source_key(
            name, renamings, converters, model.base_model_prefix, wanted
        )
        if new not in wanted:
            # One that the model lacks keeps its new name, by which `unused` judges it.
            new, pattern = name if name in wanted or pattern else new, None
        if pattern is not None:
            group = groups.setdefault(new, Group(owners[pattern], {}))
            group.sources.setdefault(pattern, []).append(entry)
        elif entries.setdefault(new, entry) is not entry:
            cause = f"it and {entries[new].former_name} are both the model's {new}"
            raise sb.FileError(entry.file, name, cause)
    return entries, groups


def rules(model: Any, key_mapping: Any = None) -> tuple[list[Any], list[Any]]:
    """Those that only rename, and those that convert."""
    from transformers import conversion_mapping, core_model_loading

    found = conversion_mapping.get_model_conversion_mapping(model, key_mapping)
    return (
        [rule for rule in found if isinstance(rule, core_model_loading.WeightRenaming)],
        [rule for rule in found if isinstance(rule, core_model_loading.WeightConverter)],
    )


def leaves(converter: Any) -> list[str]:
    """The names of an expert's matrices, if the rule only stacks them, from `*.LEAF.weight`."""
    stacks = [type(step).__name__ for step in converter.operations] in _STACKING
    return [pattern.split(".")[-2] for pattern in converter.source_patterns if stacks]


def usual_leaves(converters: list[Any], prefix: str, stack: str) -> list[str]:
    """The matrices from which the model's family makes this stack, if its files have them apart."""
    for rule in converters:
        names = leaves(rule)
        made = names and rule.rename_source_key(f"{prefix}.0.{names[0]}.weight")[0]
        if made == f"{prefix}.{stack}":
            return names
    return []
