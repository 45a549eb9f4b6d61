"""The spec's rules as text, and which shared ones bear on a format."""

import fnmatch
import functools
import re
from collections.abc import Iterable

from samebits import spec
from samebits_conformance.cases import all_cases
from tools.site import markup

SHARED_PAGE, MODEL_PAGE = "operations/shared.md", "operations/model.md"


def page_of(name: str) -> str:
    """The page that defines a rule."""
    loaded = spec.load()
    for folder, owners in (("formats", loaded.formats), ("operations", loaded.operations)):
        for owner in owners.values():
            if name in owner.rules:
                return f"{folder}/{owner.name}.md"
    return MODEL_PAGE if name in loaded.model.rules else SHARED_PAGE


def link(name: str) -> str:
    """From a generated page, all of which are one folder down."""
    return f"[`{name}`](../{page_of(name)}#{name})"


def prose(text: str) -> str:
    """With links to the rules that it names."""
    known = spec.load().rules
    parts = re.split(r"(\b\w+\.\w+\b)", text)
    return "".join(link(part) if part in known else markup.escape(part) for part in parts)


def definitions(names: Iterable[str], page: str) -> str:
    """A rule is an anchor on its own page, and elsewhere a link to that."""
    entries = []
    for name in names:
        term = f"`{name}`{{ #{name} }}" if page_of(name) == page else link(name)
        entries.append(f"{term}\n:   {prose(spec.load().rules[name].text)}")
    return markup.join(*entries)


def differences(names: Iterable[str]) -> str:
    rules = spec.load().rules
    items = (
        f"- {prose(differs)} Ours is {link(name)}."
        for name in names
        if (differs := rules[name].differs)
    )
    return markup.section("Differences from other libraries", "\n".join(items))


def particular(operation: str, format: str) -> list[str]:
    """The operation's rules that its cases check on this format, but not on all."""
    everyone = _formats_checked_by(f"{operation}:*:tail:*")
    return [
        name
        for name, rule in spec.load().rules.items()
        if name.startswith(f"{operation}.")
        and format in (checked := _formats_checked_by(*rule.cases))
        and not checked >= everyone
    ]


@functools.cache
def _formats_checked_by(*patterns: str) -> set[str]:
    matching = (case for pattern in patterns for case in fnmatch.filter(all_cases(), pattern))
    return {case.split(":")[1] for case in matching}
