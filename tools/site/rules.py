"""The spec's rules as text, in which each name leads to its definition.

A name in a formula that nothing defines fails the build.
"""

import fnmatch
import functools
import re
from collections.abc import Iterable

from mkdocs.exceptions import PluginError

from samebits import spec
from samebits_conformance.cases import all_cases
from tools.site import constants, markup
from tools.site.constants import SHARED_PAGE, Constant

MODEL_PAGE = "operations/model.md"
HOW_TO_READ = (
    f"The formulas follow the [shared rules and notation](../{SHARED_PAGE}). "
    "[Exported test vectors](../vectors.md) can check a kernel that is written from this page."
)

_NAME = r"\b[A-Za-z]\w*(?:\.[a-z]\w*)?"
# A variable is set in a formula, or introduced in words.
_VARIABLE = re.compile(r"(\w+)'? = |[Ll]et `(\w+)")
_LONGEST_SYMBOL = 2

_Owner = spec.Format | spec.Operation | spec.Arithmetic | spec.WholeModel


@functools.cache
def _owners() -> dict[str, tuple[_Owner, str]]:
    """Of each rule, with the page that defines it."""
    loaded = spec.load()
    pages: list[tuple[_Owner, str]] = [(loaded.arithmetic, SHARED_PAGE), (loaded.model, MODEL_PAGE)]
    pages += [(each, f"formats/{name}.md") for name, each in loaded.formats.items()]
    pages += [(each, f"operations/{name}.md") for name, each in loaded.operations.items()]
    return {name: (owner, page) for owner, page in pages for name in owner.rules}


def link(name: str) -> str:
    """From a generated page, all of which are one folder down."""
    return f"[`{name}`](../{_owners()[name][1]}#{name})"


class Page:
    """Writes rules for one page, and notes the constants that they use."""

    def __init__(self, path: str, format: spec.Format | None = None) -> None:
        self._path, self._format = path, format
        self._used: dict[tuple[str, str], Constant] = {}

    def rules(self, names: Iterable[str]) -> str:
        """A rule is an anchor on its own page, and only there does a search find it."""
        parts = []
        for name in names:
            owner, home = _owners()[name]
            rule = owner.rules[name]
            copy = f"{link(name)} {{ data-search-exclude }}"
            title = f"`{name}` {{ #{name} }}" if home == self._path else copy
            steps = (f"{i}. {self.prose(step, name)}" for i, step in enumerate(rule.steps, 1))
            paragraphs = (self.prose(each, name) for each in rule.text.splitlines())
            parts += [f"### {title}", *paragraphs, "\n".join(steps)]
        return markup.join(*parts)

    def differences(self, names: Iterable[str]) -> str:
        items = (
            f"- {self.prose(differs, name)} Ours is {link(name)}."
            for name in names
            if (differs := _owners()[name][0].rules[name].differs)
        )
        return markup.section("Differences from other libraries", "\n".join(items))

    def constants(self, own: Iterable[Constant] = ()) -> str:
        """The page's own, and then all others that the rules written so far have used."""
        shown = {(each.page, each.name): each for each in own} | self._used
        return constants.section(list(shown.values()), self._path)

    def prose(self, text: str, rule: str) -> str:
        """`rule` says whose names the text may use."""
        parts = text.split("`")
        parts[0::2] = map(_words, parts[0::2])
        parts[1::2] = (self._formula(each, rule) for each in parts[1::2])
        return "".join(parts)

    def _formula(self, text: str, rule: str) -> str:
        parts = re.split(rf'("\w+"|{_NAME})', text)
        parts[0::2] = map(markup.escape, parts[0::2])
        parts[1::2] = (self._name(each, rule) for each in parts[1::2])
        return f"<code>{''.join(parts)}</code>"

    def _name(self, name: str, rule: str) -> str:
        loaded, owner, plain = spec.load(), _owners()[rule][0], markup.escape(name)
        if name in _arguments(owner):
            return plain
        if constant := self._constant(name, owner):
            self._used[constant.page, constant.name] = constant
            return constants.link(constant)
        if name in loaded.formats or name in loaded.operations:
            folder = "formats" if name in loaded.formats else "operations"
            return f"[{plain}](../{folder}/{name}.md)"
        if name.startswith('"') or len(name) <= _LONGEST_SYMBOL or name in _variables(rule):
            return plain
        raise PluginError(f"{rule} uses {name}, which {self._path} neither shows nor links")

    def _constant(self, name: str, owner: _Owner) -> Constant | None:
        """`operation.name` is a constant of another operation."""
        other, _, name = name.rpartition(".")
        source = spec.load().operations.get(other) if other else owner
        own = constants.of_operation(source) if isinstance(source, spec.Operation) else {}
        own = constants.of_model(MODEL_PAGE) if isinstance(source, spec.WholeModel) else own
        if other or name in own:
            return own.get(name)
        if self._format is not None:
            return (constants.shared() | constants.of_format(self._format)).get(name)
        return constants.shared().get(name) or constants.of_all_formats(self._path).get(name)


def _words(text: str) -> str:
    parts = re.split(r"(\b\w+\.\w+\b)", text)
    return "".join(link(part) if part in _owners() else markup.escape(part) for part in parts)


def _arguments(owner: _Owner) -> set[str]:
    if not isinstance(owner, spec.Operation):
        return set()
    return {*owner.operands, *owner.attributes, *owner.results}


@functools.cache
def _variables(rule: str) -> set[str]:
    """The notation, what formats hold, and what a rule of its file or one that it names sets."""
    loaded = spec.load()
    found = {
        *re.findall(_NAME, " ".join(loaded.arithmetic.notation)),
        "True",
        "False",
        "NaN",
        "inf",
    }
    for format in loaded.formats.values():
        found |= {*format.fields, *format.planes, *format.params}
    named = set(re.findall(_NAME, _whole_text(rule))) & _owners().keys()
    for each in {*_owners()[rule][0].rules, *named}:
        found.update(*_VARIABLE.findall(_whole_text(each)))
    return found


def _whole_text(name: str) -> str:
    rule = _owners()[name][0].rules[name]
    return " ".join([rule.text, *rule.steps])


def particular(operation: str, format: str) -> list[str]:
    """The operation's rules that its cases check on this format, but not on all.

    Those of the operation's own file come first.
    """
    everyone = _formats_checked_by(f"{operation}:*:tail:*")
    loaded = spec.load()
    return [
        name
        for name, rule in ({**loaded.operations[operation].rules} | loaded.rules).items()
        if name.startswith(f"{operation}.")
        and format in (checked := _formats_checked_by(*rule.cases))
        and not checked >= everyone
    ]


@functools.cache
def _formats_checked_by(*patterns: str) -> set[str]:
    matching = (case for pattern in patterns for case in fnmatch.filter(all_cases(), pattern))
    return {case.split(":")[1] for case in matching}
