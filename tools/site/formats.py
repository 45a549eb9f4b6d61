"""A page for each format of the spec, and the table of them all."""

from collections.abc import Iterator

from samebits import spec
from samebits.formats.encoding import Encoding
from samebits.formats.layout import Layout
from tools.site import constants, drawing, markup, rules, worked

_OURS = "samebits"
_LARGE = (4096, 4096)
_RAGGED = (3, 333)
_LAYOUT = (
    "A tensor is stored as one or more arrays, which are called planes and are row-major. Each "
    "drawing shows the bytes that a plane repeats, with the highest bit on the left."
)
_DECODING = (
    "The stored floats are read, and the result is rounded, as "
    "[`dequantize.value`](../operations/dequantize.md#dequantize.value) says."
)
_TAILS = {
    "short": "The last block may be short.",
    "padded": "Rows are padded to whole blocks.",
    "refused": "Rows hold whole blocks.",
}


def paths() -> list[str]:
    return [_path(name) for name in spec.load().formats]


def pages() -> dict[str, str]:
    return {_path(name): page(format) for name, format in spec.load().formats.items()}


def overview() -> str:
    rows = (
        [
            *(f"[`{name}`]({_path(name)})", markup.escape(f.title), f.home, _bits(f)),
            *(_yes(f.matmul), _yes(f.folds)),
        ]
        for name, f in spec.load().formats.items()
    )
    return markup.table(["Format", "What it is", "Home", "Bits", "Matmul", "Folded"], rows)


def page(format: spec.Format) -> str:
    encoding, path = Encoding.of(format.name, {}), _path(format.name)
    topics, text = _topics(format), rules.Page(path, format)
    stated = {topic: text.rules(names) for topic, names in topics.items()}
    return markup.join(
        f"# {format.name}",
        _summary(encoding),
        markup.section("Bit layout", _LAYOUT, *_planes(format), stated["packing"]),
        markup.section("Encoding", stated["quantize"], worked.special_blocks(encoding)),
        markup.section("Decoding", _DECODING, stated["dequantize"]),
        text.constants(constants.of_format(format).values()),
        markup.section("Tails and extents", _masking(format), stated["tail"]),
        worked.section(worked.of_format(encoding)),
        text.differences(_compared(format, [name for names in topics.values() for name in names])),
    )


def _path(name: str) -> str:
    return f"formats/{name}.md"


def _yes(value: object) -> str:
    return "yes" if value else "no"


def _bits(format: spec.Format) -> str:
    stored = Layout.of(Encoding.of(format.name, {}), _LARGE).nbytes
    return f"{8 * stored / (_LARGE[0] * _LARGE[1]):.2f}"


def _topics(format: spec.Format) -> dict[str, list[str]]:
    """The format's rules and those of its family, by the section that states them."""
    topics: dict[str, list[str]] = {"packing": [], "quantize": [], "dequantize": [], "tail": []}
    if format.encoder is not None:
        topics["quantize"].append("quantize.blocks")
    for name, rule in format.rules.items():
        only_decodes = all(pattern.startswith("dequantize:") for pattern in rule.cases)
        otherwise = "dequantize" if only_decodes else "quantize"
        topics.get(name.partition(".")[2], topics[otherwise]).append(name)
    for operation in ("quantize", "dequantize"):
        topics[operation] += rules.particular(operation, format.name)
    return topics


def _summary(encoding: Encoding) -> str:
    format, source = encoding.format, f"spec/formats/{encoding.format.name}.yaml"
    facts = {"Home": format.home, "Blocks": _blocks(format)}
    for name, param in format.params.items():
        facts[f"`{name}`"] = f"{markup.names(param.choices)}. The default is `{param.default}`."
    facts["Bits per element"] = f"{_bits(format)} by default, scales included"
    facts["[Matmul](../operations/matmul.md)"] = (
        f"x is quantized to [`{encoding.activation!r}`]({encoding.activation.format.name}.md)."
        if format.matmul
        else "It cannot be the weight."
    )
    facts["[Folded matmul](../operations/folded_matmul.md)"] = (
        "It can be the weight." if format.folds else "It cannot be the weight."
    )
    return markup.join(
        f"{markup.escape(format.title)}. Defined in [`{source}`](../../{source}).",
        rules.HOW_TO_READ,
        "\n".join(f"- **{name}:** {fact}" for name, fact in facts.items()),
    )


def _blocks(format: spec.Format) -> str:
    blocks = format.blocks
    if blocks.size in ("row", "tensor"):
        return f"One for each {blocks.size}."
    size = "`block_size`" if blocks.size == "block_size" else blocks.size
    text = f"{blocks.rows} rows by {size} columns" if blocks.rows > 1 else f"{size} elements"
    text += ", running across rows" if blocks.span == "flat" else ""
    text += f", in sub-blocks of {blocks.sub_size}" if blocks.sub_size else ""
    return f"{text}. {_TAILS[blocks.tail]}"


def _encodings(format: spec.Format) -> dict[str, Encoding]:
    """By a column's heading, with their optional planes."""
    optional = frozenset(name for name, plane in format.planes.items() if plane.optional)
    found = {"Example": Encoding.of(format.name, {}, optional)}
    if format.nesting:
        found["With `nested=True`"] = Encoding.of(format.name, {"nested": True}, optional)
    return found


def _planes(format: spec.Format) -> Iterator[str]:
    for name, plane in format.planes.items():
        encoding = next(e for e in _encodings(format).values() if name in e.planes)
        if plane.record is None:
            text = f"one value per {str(plane.per).replace('_', ' ')}"
        else:
            size = "one byte" if plane.record.bytes == 1 else f"{plane.record.bytes} bytes"
            text = f"{size} for every {plane.record.elements} elements"
        if plane.dtype in format.params:
            text += f", whose dtype is `{plane.dtype}`"
        text += ", and exists only with `nested=True`" * plane.is_nested
        text += ", and is optional" * plane.optional
        if format.nesting and name == format.fields["scale"].plane:
            nesting = format.nesting
            text += (
                f". With `nested=True`, each is a byte, which is a code of "
                f"[`{nesting.format}`]({nesting.format}.md)"
            )
        held = [field for field, each in format.fields.items() if each.plane == name]
        yield (
            f"The plane **`{name}`** holds the field{'s' * (len(held) > 1)} {markup.names(held)}. "
            f"It has {text}."
        )
        yield drawing.plane(encoding, name)


def _masking(format: spec.Format) -> str:
    encodings, loaded = _encodings(format), spec.load()
    whole = format.blocks.tail == "refused" and Encoding.of(format.name, {}).block_elems
    shape = (_RAGGED[0], 2 * whole) if whole else _RAGGED
    extents = [Layout.of(encoding, shape).planes for encoding in encodings.values()]
    rows = (
        [f"`{name}`", f"`{plane_shape(format, name)}`"]
        + [f"{e[name].dtype} `{list(e[name].shape)}`" if name in e else "" for e in extents]
        for name in format.planes
    )
    return markup.join(
        f"No load or store may leave a plane ({rules.link('memory.extent')}). A masked load gives "
        f"{loaded.fill('quantize', 'x')} for an element of x, and "
        f"{loaded.fill('dequantize', 'w')} for one of a plane.",
        "The shapes are those for a tensor of `[..., N, K]`, which has `size` elements in all. "
        f"The example is a tensor of `{list(shape)}`"
        f"{', with the default parameters' if format.params else ''}.",
        markup.table(["Plane", "Shape", *encodings], rows),
    )


def plane_shape(format: spec.Format, name: str) -> str:
    """As a formula, for a tensor of `[..., N, K]` with `size` elements."""
    plane, blocks = format.planes[name], format.blocks
    leading, elems = ("", "size") if blocks.span == "flat" else ("..., N, ", "K")
    count = f"ceil_div({elems}, {blocks.size})"
    if plane.record is not None:
        times = f" * {plane.record.bytes}" * (plane.record.bytes > 1)
        return f"[{leading}ceil_div({elems}, {plane.record.elements}){times}]"
    if format.nesting and plane.per == "outer_block":
        return f"[ceil_div({count}, {format.nesting.block_size})]"
    if plane.per == "block" and blocks.rows > 1:
        return f"[..., ceil_div(N, {blocks.rows}), {count}]"
    per = blocks.size if plane.per == "block" and blocks.size in ("row", "tensor") else plane.per
    elems = f"{count} * {blocks.size}" if blocks.tail == "padded" else elems
    shapes = {"element": leading + elems, "block": leading + count, "row": "..., N"}
    return f"[{(shapes | {'column': 'K', 'tensor': '1'})[str(per)]}]"


def _compared(format: spec.Format, names: list[str]) -> list[str]:
    """The rules in which the format may differ from its home library."""
    if format.home != _OURS:
        names = [*names, *spec.load().arithmetic.rules]
    if format.matmul:
        by_blocks = format.matmul.sum == "blocks"
        names.append("matmul.activations" if by_blocks else "matmul.whole_row_output")
    return names
