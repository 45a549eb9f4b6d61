"""The sweep as pictures, against the ceilings of memory and of the tensor cores."""

from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

from results import BACKENDS, Results
from samebits.backend import Encoding, Layout

_COLORS = {"triton": "#d55e00", "cuda": "#0072b2", "vulkan": "#009e73"}
_PEER_MARKERS = {"cuBLAS": "s", "Humming": "^", "GemLite": "v", "torch": "x", "bitsandbytes": "D"}
_STREAMS = ("quantize", "dequantize", "cast")


def _save(figure: Figure, path: Path) -> None:
    legend = {
        label: handle
        for axes in figure.axes
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    figure.legend(legend.values(), legend.keys(), loc="outside upper center", ncols=len(legend))
    # Text stays text, and the same figures give the same file.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "samebits"}):
        figure.savefig(path, metadata={"Date": None})


def _matmul_panel(axes: Any, results: Results, format: str, shape: tuple[int, int]) -> None:
    (n, k), tokens = shape, results.distinct("matmul", "m", shape=shape)
    for by, own in results.distinct("matmul", "by", "format", shape=shape):
        if own in (format, "bf16"):
            rows = results.rows("matmul", by=by, format=own, shape=shape)
            style = {"color": _COLORS.get(by, "#777777"), "marker": _PEER_MARKERS.get(by, "o")}
            rates = [2e-6 * row["m"] * n * k / row["us"] for row in rows]
            label, width = BACKENDS.get(by, by), 1.6 if by in BACKENDS else 0.7
            axes.plot([row["m"] for row in rows], rates, label=label, lw=width, ms=3.5, **style)
    if bandwidth := results.copy_bytes_per_us:
        weight_bytes, top = Layout.of(Encoding.of(format, {}), shape).nbytes, results.int8_tops
        dense = [2.0 ** (step / 4) for step in range(4 * max(tokens).bit_length() - 3)]
        rates = [2e-6 * m * n * k * bandwidth / (weight_bytes + 2 * m * (n + k)) for m in dense]
        axes.plot(dense, [min(rate, top or rate) for rate in rates], "k--", lw=1, label="ceiling")
    axes.set(xscale="log", yscale="log", title=f"{format}, {n} x {k}")
    axes.set_xticks(tokens, [str(m) for m in tokens])
    axes.minorticks_off()


def matmul(results: Results, path: Path) -> None:
    shapes = results.distinct("matmul", "shape")
    formats = [
        f
        for f in results.distinct("matmul", "format", shape=shapes[-1])
        if f != "bf16" and " " not in f
    ]
    figure = Figure((3.3 * len(shapes) + 1, 2.6 * len(formats) + 1), layout="constrained")
    grid = figure.subplots(len(formats), len(shapes), sharex=True, sharey=True, squeeze=False)
    for format, row in zip(formats, grid, strict=True):
        for shape, axes in zip(shapes, row, strict=True):
            _matmul_panel(axes, results, format, shape)
    figure.supxlabel("tokens")
    figure.supylabel("10¹² operations per second")
    _save(figure, path)


def streaming(results: Results, path: Path) -> None:
    figure = Figure((14, 5.5), layout="constrained")
    for work, axes in zip(_STREAMS, figure.subplots(1, len(_STREAMS)), strict=True):
        names = results.distinct(work, "format")
        for place, (backend, label) in enumerate(BACKENDS.items(), -1):
            rows = results.rows(work, by=backend)
            heights = [names.index(row["format"]) + 0.27 * place for row in rows]
            shares = [100 * results.share_of_copy(row) for row in rows]
            axes.barh(heights, shares, 0.27, color=_COLORS[backend], label=label)
        axes.axvline(100, color="k", ls="--", lw=1, label="device copy")
        axes.set_yticks(range(len(names)), names)
        axes.set(title=work, xlabel="% of copy bandwidth")
        axes.invert_yaxis()
    _save(figure, path)
