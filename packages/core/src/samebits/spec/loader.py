"""Reads the YAML files into the model, refusing whatever the model does not declare."""

import dataclasses
import functools
import hashlib
import struct
import types
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import yaml

from samebits.caching import unique
from samebits.errors import SpecError
from samebits.spec import model
from samebits.spec.format import Format
from samebits.spec.format_checks import check_format
from samebits.spec.operation import Operation
from samebits.spec.operation_checks import check_operation
from samebits.spec.values import F32

_T = TypeVar("_T")
_type_hints = functools.cache(typing.get_type_hints)


@unique
def load() -> model.Spec:
    """The spec inside the installed package or, in a source tree, the repository's."""
    here = Path(__file__).resolve().parent
    for folder in (here / "data", *(parent / "spec" for parent in here.parents[4:5])):
        if (folder / "arithmetic.yaml").is_file():
            return read(folder)
    raise SpecError(f"the spec is missing from {here / 'data'}; reinstall samebits")


def read(folder: Path) -> model.Spec:
    """The spec in `folder`."""
    digest = hashlib.sha256()

    def parse(path: Path, kind: type[_T]) -> _T:
        name = path.relative_to(folder).as_posix()
        text = path.read_text(encoding="utf-8-sig")
        digest.update(f"{name}\n{text}".encode())
        try:
            document = yaml.load(text, Loader=getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        except yaml.YAMLError as error:
            raise SpecError(f"{name}: {error}") from None
        value: _T = _convert(document, kind, name)
        if getattr(value, "name", path.stem) != path.stem:
            raise SpecError(f"{name}: name must be {path.stem}, like the file")
        return value

    arithmetic = parse(folder / "arithmetic.yaml", model.Arithmetic)
    formats = {p.stem: parse(p, Format) for p in sorted(folder.glob("formats/*.yaml"))}
    operations = {p.stem: parse(p, Operation) for p in sorted(folder.glob("operations/*.yaml"))}
    whole = parse(folder / "model.yaml", model.WholeModel)
    read_only = parse(folder / "read_only.yaml", model.ReadOnly)
    _check_read_only(read_only, formats)
    for format in formats.values():
        check_format(format, arithmetic, formats)
    for operation in operations.values():
        check_operation(operation, operations)
    return model.Spec(
        arithmetic,
        types.MappingProxyType(formats),
        types.MappingProxyType(operations),
        whole,
        read_only,
        digest.hexdigest(),
    )


def _check_read_only(read_only: model.ReadOnly, formats: Mapping[str, Format]) -> None:
    for name in formats.keys() & read_only.formats:
        raise SpecError(f"read_only.yaml: {name} has a file in formats too")
    for name in read_only.targets:
        if name not in formats or not (formats[name].encoder and formats[name].folds):
            raise SpecError(f"read_only.yaml: the target {name} must have an encoder and multiply")


def _convert(value: Any, kind: Any, where: str) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return _convert_union(value, arguments, where)
    if dataclasses.is_dataclass(kind) and isinstance(value, dict):
        return _convert_dataclass(value, kind, where)
    if origin is Mapping and isinstance(value, dict):
        key_kind, item_kind = arguments
        return types.MappingProxyType(
            {
                _convert(key, key_kind, where): _convert(item, item_kind, f"{where}: {key}")
                for key, item in value.items()
            }
        )
    if origin is tuple and isinstance(value, list) and value:
        return tuple(_convert(item, arguments[0], where) for item in value)
    if kind is F32 and type(value) is int and 0 <= value < 2**32:
        return struct.unpack("<f", struct.pack("<I", value))[0]
    if type(value) is kind or (origin is typing.Literal and value in arguments):
        return value
    expected = " or ".join(arguments) if origin is typing.Literal else kind.__name__
    raise SpecError(f"{where}: {value!r} is not {expected}")


def _convert_union(value: Any, kinds: tuple[Any, ...], where: str) -> Any:
    kinds = tuple(kind for kind in kinds if kind is not types.NoneType)
    errors = []
    for kind in kinds:
        try:
            return _convert(value, kind, where)
        except SpecError as error:
            errors.append(str(error))
    raise SpecError("; or ".join(errors))


def _convert_dataclass(value: dict[str, Any], kind: Any, where: str) -> Any:
    hints = _type_hints(kind)
    for key in value:
        if key not in hints:
            raise SpecError(f"{where}: unknown key {key!r}")
    for field in dataclasses.fields(kind):
        required = field.default is field.default_factory is dataclasses.MISSING
        if required and field.name not in value:
            raise SpecError(f"{where}: missing key {field.name!r}")
    return kind(**{key: _convert(v, hints[key], f"{where}: {key}") for key, v in value.items()})
