"""The pictures of the performance page."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from results import BACKENDS, Results, name_of, step_name

_COLORS = {"CUDA": "#0072b2", "Triton": "#d55e00", "Vulkan": "#009e73"}
_PEER_STYLES: dict[str, dict[str, Any]] = {
    "bitsandbytes": {"color": "#cc79a7", "marker": "D", "ls": "--"},
    "Humming": {"color": "#000000", "marker": "^", "ls": "--"},
    "GemLite": {"color": "#e69f00", "marker": "s", "ls": ":"},
}
_GREY = "#999999"
_RATIOS = (0.125, 0.25, 0.5, 1, 2, 4)


class Plot(NamedTuple):
    draw: Callable[[Any, Any], None]
    panels: dict[str, dict[str, Any]]
    """By title, and then by contender."""

    @property
    def digest(self) -> str:
        """A picture holds this, since its bytes depend on matplotlib's version."""
        return hashlib.sha256(repr(self.panels).encode()).hexdigest()

    def save(self, path: Path) -> None:
        from matplotlib import figure, rc_context

        # Text stays text, and the same figures give the same file.
        with rc_context({"svg.fonttype": "none", "svg.hashsalt": "samebits"}):
            drawn = figure.Figure(layout="constrained")
            self.draw(drawn, self.panels)
            drawn.savefig(path, metadata={"Date": None, "Description": self.digest})


def _bars(figure: Any, panels: dict[str, dict[str, float]]) -> None:
    rows = -(-len(panels) // 2)
    figure.set_size_inches(8, 0.4 + 2 * rows)
    for index, (title, rates) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, 2, index)
        colors = [_COLORS.get(name.split()[0], _GREY) for name in rates]
        axes.bar_label(axes.barh([*rates], [*rates.values()], color=colors), fmt=" {:,.0f}")
        axes.set(title=title, xticks=[], xmargin=0.25)
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel("Tokens per second. Longer is faster, and the peers are grey.", size="medium")


def _lines(figure: Any, panels: dict[str, dict[str, dict[int, float]]]) -> None:
    figure.set_size_inches(8, 6.6)
    legend = {}
    grid = figure.subplots(2, 2, sharex=True, sharey=True)
    for axes, (title, curves) in zip(grid.flat, panels.items(), strict=True):
        axes.axhline(1, color=_GREY, lw=3, alpha=0.6)
        for name, ratios in curves.items():
            style = _PEER_STYLES.get(name) or {"color": _COLORS[name], "marker": "o", "lw": 2}
            (legend[name],) = axes.plot([*ratios], [*ratios.values()], ms=4, **style)
        axes.set(title=title, xscale="log", yscale="log")
        axes.set_xticks(ticks := [4**n for n in range(7)], [f"{m:,}" for m in ticks])
        axes.set_yticks(_RATIOS, [f"{ratio:g}x" for ratio in _RATIOS])
        axes.minorticks_off()
        axes.grid(alpha=0.25)
    figure.legend(legend.values(), legend, loc="outside upper center", ncols=6, frameon=False)
    figure.supxlabel("Tokens at once", size="medium")
    figure.supylabel("Speed over bf16 in cuBLAS. Above the grey line is faster.", size="medium")


def rates(results: Results, work: str) -> Plot:
    panels = {
        step_name(work, m): {
            name_of(by): row["speed"]
            for by in results.contenders(work)
            for row in results.rows(work, by=by, m=m)
            if row["speed"]
        }
        for m in sorted(results.distinct(work, "m"))
    }
    return Plot(_bars, panels)


def matmuls(results: Results) -> Plot:
    def curve(work: str, format: str, by: str) -> dict[int, float]:
        tokens = sorted(results.distinct(work, "m", by=by, format=format))
        ratios = {m: results.mean_ratio(work, "cuBLAS", by=by, format=format, m=m) for m in tokens}
        return {m: round(ratio, 3) for m, ratio in ratios.items() if ratio}

    panels = {
        f"{title}, {format}": {
            name_of(by): ratios
            for by in (*BACKENDS, *_PEER_STYLES)
            if (ratios := curve(work, format, by))
        }
        for format in ("nf4", "int4_group")
        for work, title in (("folded", "Folded"), ("matmul", "Default"))
    }
    return Plot(_lines, panels)
