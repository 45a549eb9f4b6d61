"""Makes links that work in the repository work on the site.

A page links to any file by its relative path. One outside docs/ gets a page under source/, so the
site needs no address of a repository.
"""

import posixpath
import re
from collections.abc import Iterator

from tools.site import ROOT, markup

_DOCS, _SOURCE = "docs/", "source/"
_AS_PAGES = {"README.md": "index.md", "CONTRIBUTING.md": "contributing.md"}
# Code comes first, so that what looks like a link inside it is passed over.
_CODE_OR_LINK = re.compile(r"(?<!\\)(`+).*?(?<!`)\1(?!`)|(?<!\\)\]\(([^)\s#:]+)(#[^)\s]*)?\)", re.S)
_LANGUAGES = {".py": "python", ".sh": "sh", ".json": "json", ".yaml": "yaml", ".yml": "yaml"}


def root_pages() -> dict[str, str]:
    return {page: content(path) for path, page in _AS_PAGES.items()}


def origin(page: str) -> str:
    """The path in the repository from which a page's links are written."""
    if page.startswith(_SOURCE):
        return page.removeprefix(_SOURCE).removesuffix(".md")
    return next((path for path, own in _AS_PAGES.items() if own == page), _DOCS + page)


def page_for(path: str) -> str:
    if path.startswith(_DOCS):
        return path.removeprefix(_DOCS)
    return _AS_PAGES.get(path, f"{_SOURCE}{path}.md")


def _target(page: str, written: str) -> str:
    return posixpath.normpath(posixpath.join(posixpath.dirname(origin(page)), written))


def rewrite(page: str, markdown: str) -> str:
    def replace(match: re.Match[str]) -> str:
        if match[2] is None:
            return match[0]
        target = page_for(_target(page, match[2]))
        return f"]({posixpath.relpath(target, posixpath.dirname(page) or '.')}{match[3] or ''})"

    return _CODE_OR_LINK.sub(replace, markdown)


def linked_files(pages: dict[str, str]) -> dict[str, str]:
    """The pages of the files outside docs/ that `pages` reach, directly or not.

    A file that is missing gets none, so MkDocs reports the link.
    """
    found: dict[str, str] = {}
    waiting = list(pages.items())
    while waiting:
        for path in _outside(*waiting.pop()):
            page = page_for(path)
            if page not in pages and page not in found and (ROOT / path).exists():
                found[page] = content(path)
                waiting.append((page, found[page]))
    return found


def _outside(page: str, markdown: str) -> Iterator[str]:
    paths = (_target(page, match[2]) for match in _CODE_OR_LINK.finditer(markdown) if match[2])
    return (path for path in paths if not path.startswith((_DOCS, "../", "/")))


def content(path: str) -> str:
    file = ROOT / path
    if file.suffix == ".md":
        return file.read_text("utf-8")
    if file.is_dir():
        entries = sorted(e.name for e in file.iterdir() if not e.name.startswith((".", "__py")))
        body = "\n".join(f"- [`{name}`]({file.name}/{name})" for name in entries)
    else:
        body = markup.fenced(file.read_text("utf-8"), _LANGUAGES.get(file.suffix, "text"))
    return markup.join("---\nsearch: {exclude: true}\n---", f"# {markup.escape(path)}", body)
