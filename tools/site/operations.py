"""A page for each operation of the spec, one for the shared rules, and the table of them all."""

import inspect
import operator
from collections.abc import Callable, Mapping
from typing import Any

import samebits as sb
from samebits import spec
from samebits.backend import signatures
from samebits.spec import expressions
from samebits.spec.operation import Limit, Result
from tools.site import constants, markup, rules, worked


def paths() -> list[str]:
    return [constants.SHARED_PAGE, *map(_path, _in_order()), rules.MODEL_PAGE]


def pages() -> dict[str, str]:
    loaded = spec.load()
    return {
        constants.SHARED_PAGE: _shared(loaded.arithmetic),
        rules.MODEL_PAGE: _model(loaded.model),
    } | {_path(operation): page(operation) for operation in _in_order()}


def overview() -> str:
    rows = (
        [f"[`{_qualified(each)}`]({_path(each)})", markup.escape(each.title)]
        for each in _in_order()
        if each.function
    )
    every = f"All of them follow [the shared rules]({constants.SHARED_PAGE})."
    return markup.join(markup.table(["Operation", "What it does"], rows), every)


def page(operation: spec.Operation) -> str:
    source = f"spec/operations/{operation.name}.yaml"
    loaded, name = spec.load(), operation.name
    text = rules.Page(_path(operation))
    stated = text.rules(operation.rules)
    own = (
        each
        for key, each in constants.of_operation(operation).items()
        if key in operation.constants
    )
    limits = (_limit(limit, vars(loaded.constants(name))) for limit in loaded.limits(name))
    return markup.join(
        f"# {name}",
        f"{markup.escape(operation.title)}. Defined in [`{source}`](../../{source}).",
        *_call(operation),
        markup.section("Signature", *_signature_tables(operation)),
        markup.section("Limits", *limits),
        markup.section("Rules", rules.HOW_TO_READ, stated),
        text.constants(own),
        worked.section(worked.of_operation(name)),
        text.differences(operation.rules),
    )


def _call(operation: spec.Operation) -> list[str]:
    if operation.function is None:
        return ["It has no public function. Other operations ask a backend for it."]
    if operation.function.rpartition(".")[2] != operation.name:
        return [f"It shares the function [`{_qualified(operation)}`]({operation.function}.md)."]
    function = operator.attrgetter(operation.function)(sb)
    heading = markup.fenced(f"{_qualified(operation)}{_signature(function)}", "python")
    return [heading, inspect.getdoc(function) or ""]


def _signature_tables(operation: spec.Operation) -> list[str]:
    def described(name: str, each: Result, note: str = "") -> list[Any]:
        dtype = each.dtype if isinstance(each.dtype, str) else ", ".join(each.dtype)
        dtype = f"that of `{dtype}`" if dtype in operation.operands else dtype
        kinds = [dtype if form == "array" else form for form in each.forms]
        return [f"`{name}`{note}", f"`[{', '.join(map(str, each.shape))}]`", ", or ".join(kinds)]

    buffers = [
        [
            *described(name, each, ", optional" * each.optional),
            f"`{each.fill}`" + ". It is changed in place." * (name in operation.mutates),
        ]
        for name, each in operation.operands.items()
    ]
    buffers += [[*described(*each), "It is only written."] for each in operation.results.items()]
    attributes = ([f"`{n}`", signatures.expected(kind)] for n, kind in operation.attributes.items())
    return [
        "In a shape, `...` stands for any leading dimensions, and a name has one size throughout. "
        "Floats are float32, float16 or bfloat16. Planes are the stored arrays of a "
        "[format](../formats.md), and a prepared weight is a backend's own copy of those. "
        f"No load or store may leave a buffer's extent ({rules.link('memory.extent')}).",
        markup.table(["Buffer", "Shape", "Holds", "A masked load gives"], buffers),
        markup.table(["Attribute", "Values"], attributes),
        *(f"A call is refused unless `{each.test}`." for each in operation.requires),
    ]


def _limit(limit: Limit, values: Mapping[str, Any]) -> str:
    where = f" on {' and '.join(limit.backends)}" if limit.backends else ""
    where += " for a weight that is summed by whole rows" * (limit.sum == "whole_row")
    where += " for a weight that is summed by blocks" * (limit.sum == "blocks")
    most = expressions.evaluate(limit.most, values)
    return f"{limit.size} is at most {most:,}{where}, since {markup.escape(limit.reason)}."


def _shared(arithmetic: spec.Arithmetic) -> str:
    text = rules.Page(constants.SHARED_PAGE)
    notation = (
        [f"<code>{markup.escape(sign)}</code>", text.prose(meaning, "arithmetic.steps")]
        for sign, meaning in arithmetic.notation.items()
    )
    return markup.join(
        "# Shared rules",
        "These rules hold for every format and operation. They are defined in "
        "[`spec/arithmetic.yaml`](../../spec/arithmetic.yaml), and "
        "[the reasons](../arithmetic.md) have a page of their own.",
        markup.section("Notation", markup.table(["In a formula", "Meaning"], notation)),
        markup.section("Rules", text.rules(arithmetic.rules)),
        text.constants(constants.shared().values()),
        text.differences(arithmetic.rules),
    )


def _model(model: spec.WholeModel) -> str:
    text = rules.Page(rules.MODEL_PAGE)
    return markup.join(
        "# A whole model",
        "How [`sb.Model`](../model.md) puts the operations together. Defined in "
        "[`spec/model.yaml`](../../spec/model.yaml).",
        markup.section("Rules", text.rules(model.rules)),
        text.constants(),
        text.differences(model.rules),
    )


def _in_order() -> list[spec.Operation]:
    loaded = spec.load()
    return sorted(loaded.operations.values(), key=lambda each: each.namespace == "cast")


def _path(operation: spec.Operation) -> str:
    return f"operations/{operation.name}.md"


def _qualified(operation: spec.Operation) -> str:
    return f"sb.{operation.function}"


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    """Without annotations, nearly all of which say Any."""
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
