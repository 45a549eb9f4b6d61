"""What MkDocs calls. Nothing that these hooks generate is written into docs/."""

import re
from collections.abc import Callable

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.exceptions import PluginError
from mkdocs.structure.files import File, Files, InclusionLevel

from tools.site import formats, links, operations, search, support

_MARKER = re.compile(r"^<!-- generated: (.*?) -->$", re.M)
_PARTS: dict[str, Callable[[], str]] = {
    "formats": formats.overview,
    "operations": operations.overview,
    "hardware": lambda: support.hardware(support.read()),
    "runs": lambda: support.runs(support.read()),
    "compilations": lambda: support.compilations(support.read()),
    "benchmark": support.benchmark,
    "matrix": lambda: support.matrix(support.read()),
}


def on_config(config: MkDocsConfig) -> None:
    generated = {"Formats": formats.paths(), "Operations": operations.paths()}
    for entry in config.nav or ():
        for title in generated.keys() & entry:
            entry[title] += generated[title]


def on_files(files: Files, config: MkDocsConfig) -> None:
    written = {
        file.src_uri: _filled(file.src_uri, file.content_string)
        for file in files.documentation_pages()
    }
    pages = written | formats.pages() | operations.pages() | links.root_pages()

    def put(path: str, content: str, inclusion: InclusionLevel = InclusionLevel.INCLUDED) -> None:
        if (existing := files.get_file_from_path(path)) is not None:
            files.remove(existing)
        files.append(File.generated(config, path, content=content, inclusion=inclusion))

    for path, markdown in pages.items():
        put(path, links.rewrite(path, markdown))
    for path, markdown in links.linked_files(pages).items():
        put(path, links.rewrite(path, markdown), InclusionLevel.NOT_IN_NAV)


def on_page_content(html: str, **_: object) -> str:
    return search.without_numbers(html)


def _filled(path: str, markdown: str) -> str:
    def part(marker: re.Match[str]) -> str:
        if marker[1] not in _PARTS:
            raise PluginError(f"{path} asks for {marker[1]!r}; expected one of {', '.join(_PARTS)}")
        return _PARTS[marker[1]]()

    return _MARKER.sub(part, markdown)
