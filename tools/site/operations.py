"""A page for each operation of the spec, one for the shared rules, and the table of them all."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import samebits as sb
from samebits import spec
from tools.site import markup, rules, worked


def paths() -> list[str]:
    return [rules.SHARED_PAGE, *map(_path, _in_order())]


def pages() -> dict[str, str]:
    loaded = spec.load()
    return {rules.SHARED_PAGE: _shared(loaded.arithmetic)} | {
        _path(operation): page(operation) for operation in _in_order()
    }


def overview() -> str:
    rows = (
        [f"[`{_qualified(each)}`]({_path(each)})", markup.escape(each.title)]
        for each in _in_order()
    )
    every = f"All of them follow [the shared rules]({rules.SHARED_PAGE})."
    return markup.join(markup.table(["Operation", "What it does"], rows), every)


def page(operation: spec.Operation) -> str:
    source = f"spec/operations/{operation.name}.yaml"
    buffers = (
        [f"`{name}`", markup.escape(m.extent), "It is only written." if m.fill is None else m.fill]
        for name, m in operation.buffers.items()
    )
    return markup.join(
        f"# {operation.name}",
        f"{markup.escape(operation.title)}. Defined in [`{source}`](../../{source}).",
        markup.fenced(f"{_qualified(operation)}{_signature(_function(operation))}", "python"),
        inspect.getdoc(_function(operation)) or "",
        markup.section("Rules", rules.definitions(operation.rules, _path(operation))),
        markup.section("Constants", _constants(getattr(operation, "constants", None))),
        markup.section(
            "Masking",
            f"No load or store may leave a buffer's extent ({rules.link('memory.extent')}).",
            markup.table(["Buffer", "Extent", "A masked load gives"], buffers),
        ),
        markup.section("Worked example", worked.of_operation(operation.name)),
        rules.differences(operation.rules),
    )


def _shared(arithmetic: spec.Arithmetic) -> str:
    patterns = ([dtype, f"`{bits:#x}`"] for dtype, bits in arithmetic.nan_bits.items())
    return markup.join(
        "# Shared rules",
        "They hold for every format and operation. Defined in "
        "[`spec/arithmetic.yaml`](../../spec/arithmetic.yaml); "
        "[the reasons](../arithmetic.md) have a page of their own.",
        markup.section("Rules", rules.definitions(arithmetic.rules, rules.SHARED_PAGE)),
        markup.section(
            "Constants", _constants(arithmetic), markup.table(["Type", "Its one NaN"], patterns)
        ),
        rules.differences(arithmetic.rules),
    )


def _in_order() -> list[spec.Operation]:
    loaded = spec.load()
    return sorted(loaded.operations.values(), key=lambda each: each.name in loaded.casts)


def _path(operation: spec.Operation) -> str:
    return f"operations/{operation.name}.md"


def _qualified(operation: spec.Operation) -> str:
    return f"sb.{'cast.' * (operation.name in spec.load().casts)}{operation.name}"


def _function(operation: spec.Operation) -> Callable[..., Any]:
    return getattr(sb.cast if operation.name in spec.load().casts else sb, operation.name)


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    """Without annotations, nearly all of which say Any."""
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([each.replace(annotation=each.empty) for each in parameters])


def _constants(owner: Any) -> str:
    if owner is None:
        return ""
    values = {field.name: getattr(owner, field.name) for field in dataclasses.fields(owner)}
    rows = (
        [
            name.removesuffix("_log2").replace("_", " "),
            f"2<sup>{value}</sup>" if name.endswith("_log2") else value,
        ]
        for name, value in values.items()
        if isinstance(value, int | str)
    )
    return markup.table(["Constant", "Value"], rows)
