"""An HTML page with bar charts and a table. All text is escaped here."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import NamedTuple

_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00")
_ROW, _CHARACTER, _BAR, _CAPTION = 16, 7, 360, 200
_LONGEST_LABEL = 80
_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
body { font: 15px sans-serif; margin: 2em; }
h1 { font-size: 1.3em; overflow-wrap: anywhere; }
h2 { font-size: 1.1em; }
figure { margin: 0; max-height: 24em; overflow: auto; }
svg, table { font: 11px monospace; }
th, td { padding: 2px 16px 2px 0; text-align: left; white-space: nowrap; }
td:first-child { white-space: normal; overflow-wrap: anywhere; }
tr:nth-child(even) { background: #f2f2f2; }
</style>"""


class Bar(NamedTuple):
    label: str
    kind: str
    """Bars of one kind have one colour, in every chart."""
    value: float
    caption: str


def render(
    title: str, summary: str, plots: Mapping[str, Sequence[Bar]], table: Sequence[Sequence[str]]
) -> str:
    kinds = dict.fromkeys(bar.kind for bars in plots.values() for bar in bars)
    colours = {kind: _COLOURS[index % len(_COLOURS)] for index, kind in enumerate(kinds)}
    parts = [_HEAD, f"<title>{escape(title)}</title>", f"<h1>{escape(title)}</h1>"]
    parts.append(f"<p>{escape(summary)}</p>")
    for heading, bars in plots.items():
        if bars:
            parts += [f"<h2>{escape(heading)}</h2>", f"<figure>{_chart(bars, colours)}</figure>"]
    parts.append("<h2>Tensors</h2>\n<table>")
    for index, cells in enumerate(table):
        tag = "td" if index else "th"
        parts.append(f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>")
    return "\n".join([*parts, "</table>\n</html>\n"])


def _chart(bars: Sequence[Bar], colours: Mapping[str, str]) -> str:
    bars = [bar._replace(label=_shortened(bar.label)) for bar in bars]
    left = _CHARACTER * (max(len(bar.label) for bar in bars) + 1)
    largest = max(bar.value for bar in bars) or 1
    parts = [f'<svg role="img" width="{left + _BAR + _CAPTION}" height="{_ROW * len(bars)}">']
    for index, bar in enumerate(bars):
        top, length = _ROW * index, round(_BAR * bar.value / largest, 1)
        parts.append(
            f'<text y="{top + 11}">{escape(bar.label)}</text>'
            f'<rect x="{left}" y="{top + 1}" width="{length}" height="{_ROW - 3}" '
            f'fill="{colours[bar.kind]}"/>'
            f'<text x="{left + _BAR + _CHARACTER}" y="{top + 11}">{escape(bar.caption)}</text>'
        )
    return "\n".join([*parts, "</svg>"])


def _shortened(label: str) -> str:
    """One long name must not push every bar out of sight. The table has it whole."""
    return label if len(label) <= _LONGEST_LABEL else f"{label[: _LONGEST_LABEL - 3]}..."
