"""The whole site, built from a spec that has two formats more."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest
import yaml

from tools.site import ROOT, links

BUILD = """
import functools, logging, pathlib, sys
logging.basicConfig()
from samebits import spec
spec.load = functools.cache(lambda: spec.read(pathlib.Path(sys.argv[1])))
from mkdocs.commands.build import build
from mkdocs.config import load_config
from tools.site import links
# The new files are not in the checkout.
links.ROOT = pathlib.Path(sys.argv[1]).parent
build(load_config("mkdocs.yml", site_dir=sys.argv[2]))
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkout")
    for entry in ROOT.iterdir():
        if entry.name != "spec":
            (folder / entry.name).symlink_to(entry)
    formats = shutil.copytree(ROOT / "spec", folder / "spec") / "formats"
    text = (formats / "q4_0.yaml").read_text().replace("lanes: [0, 4]", "lanes: [4, 0]")
    (formats / "swapped.yaml").write_text(text.replace("q4_0", "swapped"))
    read_only = yaml.safe_load(text.replace("q4_0", "read_only"))
    del read_only["encoder"]
    (formats / "read_only.yaml").write_text(yaml.safe_dump(read_only))
    paths = [ROOT, *ROOT.glob("packages/*/src"), ROOT / "conformance/src", ROOT / "benchmarks"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    command = [sys.executable, "-c", BUILD, folder / "spec", folder / "out"]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return folder / "out"


def test_a_new_format_gets_its_page_and_is_called_untested(site):
    page = (site / "formats/swapped.html").read_text()
    assert re.findall(r">(code\[.*?\])<", page) == ["code[j]", "code[16+j]"]
    for heading in ("bit-layout", "encoding", "constants", "tails-and-extents", "worked-example"):
        assert f'id="{heading}"' in page
    assert "only reads this format" in (site / "formats/read_only.html").read_text()
    assert 'href="formats/swapped.html"' in (site / "index.html").read_text()
    support = (site / "support.html").read_text()
    rows = re.findall(r'<td><a href="formats/swapped.html">.*?</td>(.*?)</tr>', support, re.S)
    assert len(rows) == 7
    assert {cell for row in rows for cell in re.findall("<td>(.*?)</td>", row)} == {"untested"}


def test_everything_that_a_page_loads_or_links_to_in_the_site_is_there(site):
    pages = [page for page in site.rglob("*.html") if page.name != "404.html"]
    assert len(pages) > 40
    for page in pages:
        for tag, address in re.findall(r'<(\w+)\b[^>]*? (?:href|src)="([^"#]+)', page.read_text()):
            if "//" in address:
                assert tag == "a", f"{page.name} loads {address}"
            else:
                assert (page.parent / address).exists(), f"{page.name} names {address}"
    for sheet in site.rglob("*.css"):
        assert not re.search(r"""(url\(|@import )["']?(https?:)?//""", sheet.read_text())


def test_the_search_runs_from_a_folder_and_finds_names_but_no_long_tables(site):
    assert '<script src="../assets/iframe-worker.js">' in (site / "formats/nf4.html").read_text()
    index = json.loads((site / "search/search_index.js").read_text().partition("=")[2])
    text = re.sub(
        "<.*?>", " ", " ".join(f"{each['title']} {each['text']}" for each in index["docs"])
    )
    words = set(re.split(index["config"]["separator"], text))
    assert {"block_floor", "from_planes", "SAMEBITS_CACHE_DIR", "philox_factor_0"} <= words
    # No punctuation hides any other name that has an underscore.
    assert set(re.findall(r"(?<![\w.-])[A-Za-z]+_\w+", text)) - words == set()
    assert "0xbf7e3333" in (site / "formats/dynamic8.html").read_text()
    assert "0xbf7e3333" not in words


def test_a_link_to_a_file_of_the_repository_shows_that_file(site):
    assert (
        'href="source/conformance/tests/outsider.py.html"' in (site / "backends.html").read_text()
    )
    assert "Outsider" in (site / "source/conformance/tests/outsider.py.html").read_text()


@pytest.mark.parametrize(
    ("page", "written", "expected"),
    [
        ("index.md", "[a](docs/api.md#errors)", "[a](api.md#errors)"),
        ("api.md", "[a](../README.md)", "[a](index.md)"),
        ("formats/nf4.md", "[`a`](../../run.py)", "[`a`](../source/run.py.md)"),
        ("source/spec.md", "[a](spec/formats/)", "[a](spec/formats.md)"),
        ("api.md", "[a](https://example.org/x) [b](#c)", None),
        ("api.md", "`f[i](../x)` and\n```python\nf[i](../x)\n```", None),
    ],
)
def test_links_are_rewritten_but_not_in_code(page, written, expected):
    assert links.rewrite(page, written) == (expected or written)


def test_a_missing_file_gets_no_page_so_that_its_link_fails_the_build():
    found = links.linked_files({"api.md": "[a](../run.py) [b](../nothing.py)"})
    assert list(found) == ["source/run.py.md"]
