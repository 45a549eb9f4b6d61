"""The generated pages of formats and operations."""

import html
import re
from xml.etree import ElementTree

import markdown
import numpy as np
import pytest
from mkdocs.exceptions import PluginError

import samebits as sb
from samebits import spec
from samebits.formats.encoding import Encoding
from samebits.formats.layout import Layout
from samebits.reference import fields
from samebits.spec import expressions
from samebits_conformance.cases import building
from samebits_conformance.source import Source
from tools.site import ROOT, bits, constants, drawing, formats, markup, operations, rules, search

FORMATS = spec.load().formats
RECORDS = [(n, p) for n, f in FORMATS.items() for p, plane in f.planes.items() if plane.record]


@pytest.mark.parametrize(("name", "plane"), RECORDS)
def test_reading_bytes_by_the_rows_gives_the_reference_s_fields(name, plane):
    encoding, record = Encoding.of(name, {}), FORMATS[name].planes[plane].record
    records = max(1, (encoding.block_elems or 1) // record.elements)  # A row is whole blocks.
    w = building.random_tensor(Source(name), encoding, (1, records * record.elements))
    data, read = w.planes[plane].tobytes(), {}
    for row in bits.rows(encoding, plane):
        for j in range(row.repeats):
            start = row.byte + j * row.width
            word = int.from_bytes(data[start : start + row.width], "little")
            for cell in row.cells:
                key = cell.field, (cell.index or 0) + j * cell.step
                part = word >> cell.position & (1 << cell.bits) - 1
                read[key] = read.get(key, 0) | part << cell.shift
    assert read == {
        (field, index): value
        for field, values in fields.unpack(w.layout, w.planes).items()
        if encoding.fields[field].plane == plane
        for index, value in enumerate(values.view(f"u{values.itemsize}").ravel().tolist())
        if index < values.size // records
    }


def drawn(name, plane):
    """Each box's highest and lowest bit by the ruler, with its words; and the words at the side."""
    svg = ElementTree.fromstring(drawing.plane(Encoding.of(name, {}), plane))[0]
    ruler = {float(each.get("x")): int(each.text) for each in svg if each.get("class") == "ruler"}
    boxes = []
    for shape in svg:
        if shape.tag == "rect":
            left, width = float(shape.get("x")), float(shape.get("width"))
            above = [bit for x, bit in ruler.items() if left < x < left + width]
            boxes.append([max(above), min(above)])
        elif shape.get("class") == "label":
            boxes[-1].append(shape.text)
    return boxes, [each.text for each in svg if each.get("class") == "side"]


def test_the_drawings_of_known_layouts():
    assert drawn("nf4", "codes") == ([[7, 4, "code[0]"], [3, 0, "code[1]"]], ["0"])
    assert drawn("mxfp4", "codes")[0][0] == [7, 4, "code[1]", "s ee m"]
    boxes, sides = drawn("q5_0", "blocks")
    assert sides == ["0…1", "2+j", "j = 0…3", "6+j", "j = 0…15"]
    assert boxes[1] == [7, 7, "code", "[7+8j]", "bit 4"]
    assert boxes[-2:] == [[7, 4, "code[16+j]", "bits 3…0"], [3, 0, "code[j]", "bits 3…0"]]


@pytest.fixture(scope="module")
def pages():
    return formats.pages() | operations.pages()


def texts(rule):
    return [*rule.text.splitlines(), *rule.steps]


def test_every_rule_has_one_anchor_and_reads_as_it_is_written(pages):
    def read(page):
        rendered = markdown.markdown(page, extensions=["tables", "fenced_code"])
        return html.unescape(re.sub("<.*?>", "", rendered))

    def unmarked(text):
        return text.replace("`", "").replace("paged_attention.", "")

    shown = {path: read(page) for path, page in pages.items()}
    for name, rule in spec.load().rules.items():
        (page,) = (shown[path] for path in pages if f"{{ #{name} }}" in pages[path])
        assert [text for text in texts(rule) if unmarked(text) not in page] == []
        assert unmarked(rule.differs or "") in page.rpartition("Differences from")[2]


@pytest.mark.parametrize(
    ("format", "text", "unknown"),
    [
        ("nf4", "Set `v = x * least_step`.", "least_step"),
        ("nf4", "It is below `amax_floor`.", "amax_floor"),
        ("nf4", "It is below `matmul.amax_floor`.", "matmul.amax_floor"),
        ("q4_0", "Count the `thresholds`.", "thresholds"),
    ],
)
def test_a_name_that_the_page_cannot_show_fails_the_build(format, text, unknown):
    page = rules.Page(f"formats/{format}.md", FORMATS[format])
    with pytest.raises(PluginError, match=f"uses {unknown}, which formats/{format}.md neither"):
        page.prose(text, f"{format}.codes")


def test_a_page_shows_the_shared_constants_that_it_uses_and_links_to_their_definitions(pages):
    table = pages["formats/q4_k.md"].partition("## Constants")[2]
    assert "(../operations/shared.md#search_floor)</code> | 2^-40 |" in table
    assert "reciprocal" not in table
    assert "{ #search_floor } | 2^-40 |" in pages["operations/shared.md"]


def test_a_rule_names_constants_where_the_build_checks_them_and_names_no_source_file():
    loaded = spec.load()
    defined = {*constants.shared()}.union(*(op.constants for op in loaded.operations.values()))
    spelled = "|".join(name.replace("_", "[_ ]") for name in defined if "_" in name)
    formulas = set()
    for name, rule in loaded.rules.items():
        parts = " ".join(texts(rule)).split("`")
        formulas.update(re.findall(r"\w+", " ".join(parts[1::2])))
        assert not re.findall(
            rf"(?<!\.)\b(?:{spelled})\b(?! of two)|\.py\b", " ".join(parts[0::2])
        ), name
    assert defined - formulas == set()


@pytest.mark.parametrize("path", sorted(ROOT.glob("spec/**/*.yaml")), ids=lambda path: path.stem)
def test_every_bit_pattern_of_the_spec_is_on_its_page(path, pages):
    own = path.relative_to(ROOT / "spec").with_suffix(".md").as_posix()
    page = pages.get(own, pages[constants.SHARED_PAGE])
    values = re.sub("#.*", "", path.read_text())
    assert [each for each in re.findall(r"0x\w+", values) if each not in page] == []


@pytest.mark.parametrize(
    ("name", "has", "lacks"),
    [
        ("q6_k", ["quantize.peak_search", "quantize.search_floors"], ["quantize.range_search"]),
        ("q4_0", ["quantize.peak", "arithmetic.block_floor"], ["quantize.search", "quantize.fill"]),
        ("nf4", ["quantize.nested_offset", "matmul.activations"], ["matmul.whole_row_output"]),
        ("int8_rowwise", ["matmul.whole_row_output"], ["quantize.nested", "matmul.activations"]),
    ],
)
def test_a_page_has_the_shared_rules_of_its_own_family(name, has, lacks):
    page = formats.page(FORMATS[name])
    assert [rule for rule in has + lacks if rules.link(rule) in page] == has


def test_a_worked_example_shows_the_bytes_of_its_code():
    page, variables = formats.page(FORMATS["q8_0"]), {}
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], variables)
    shown = bytes.fromhex("".join(re.findall(r"^ *\d+:  (.*)$", page, re.M)))
    assert shown == sb.quantize(variables["x"], "q8_0").planes["blocks"].tobytes()
    # amax is 15/8, and x[0] is -13/8.
    assert shown[:3] == np.float16(15 / 8 / 127).tobytes() + np.int8(-110).tobytes()
    assert "| 0 | -1.625 | -110 |" in page


@pytest.mark.parametrize("name", FORMATS)
def test_the_formulas_for_the_shapes_of_planes_give_the_layout_s(name):
    format = FORMATS[name]
    optional = frozenset(plane for plane, each in format.planes.items() if each.optional)
    encoding = Encoding.of(name, {"nested": True} if format.nesting else {}, optional)
    k = 768 if format.blocks.tail == "refused" else 333
    sizes = {"E": 3, "N": 131, "K": k, "size": 3 * 131 * k, **encoding.params}
    for plane, extent in Layout.of(encoding, (3, 131, k)).planes.items():
        formula = formats.plane_shape(format, plane).replace("...", "E")
        assert tuple(expressions.evaluate(formula, sizes)) == extent.shape, plane


def test_a_page_gives_the_fields_of_its_special_blocks(pages):
    assert "| `code` | 7 | 0 |" in pages["formats/nf4.md"]
    assert "| `minimum` | 0.0 (`0x0000`) | nan (`0x7e00`) |" in pages["formats/q4_k.md"]


def test_the_folded_example_s_steps_end_in_the_matmul_s_result(pages):
    variables = {}
    exec(
        re.findall(r"```python\n(.*?)```", pages["operations/folded_matmul.md"], re.S)[-1],
        variables,
    )
    result = sb.matmul(variables["x"], sb.prepare(variables["w"], fold=True))
    assert variables["y"].tobytes() == result.tobytes()


def test_a_rule_s_formulas_are_not_taken_for_markup():
    text = "|x| * (1/amax) * table[code](1) < sub_scale_ and _1 > 0"
    rendered = markdown.markdown(markup.escape(text), extensions=["tables"])
    assert ElementTree.fromstring(rendered).text == text


def test_only_long_tables_of_numbers_are_kept_from_the_search():
    def table(row, rows):
        return markdown.markdown(markup.table(["a", "b"], [row] * rows), extensions=["tables"])

    assert "data-search-exclude" in search.without_numbers(table(["-0.5", "`0x3f`"], 16))
    for kept in (table(["-0.5", "`0x3f`"], 6), table(["`budget`", "132104"], 40)):
        assert search.without_numbers(kept) == kept
