"""Writes every figure and plot of the performance pages from the results."""

import argparse
import functools
import itertools
import math
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import plots
import targets
from results import BACKENDS, PUBLISHED, Results, Row, name_of, step_name

DOCS = Path(__file__).parents[1] / "docs"
PAGES = ("performance.md", "timings.md")
_PART = re.compile(r"^(<!-- report: (.*?) -->\n).*?^(?=<!-- end -->$)", re.M | re.S)
_ABSENT = "not measured"
_WORKS = {
    "generate": "Whole model",
    "transformers": "PyTorch layers",
    "folded": "Folded matmul",
    "formats": "Folded matmul of further formats",
    "grouped": "Grouped matmul",
    "matmul": "Default matmul",
    "host": "Host time of a call",
    "attention": "Attention",
    "model": "Streaming operations of a model",
    "nn": "Norm",
    "quantize": "Quantize",
    "quantize transposed": "Quantize a transposed view",
    "dequantize": "Dequantize",
    "cast": "Casts",
}
# What a reader runs and what it replaces, with the work, the format and the peer that say how fast.
_QUESTIONS = (
    ("[A whole model](#a-whole-model)", "llama.cpp", "generate", "", "llama.cpp"),
    ("[transformers](#the-pytorch-layers)", "bitsandbytes", "transformers", "", "bitsandbytes"),
    ("[A folded NF4 matmul](#one-matmul)", "bf16", "folded", "nf4", "cuBLAS"),
    ("", "bitsandbytes", "folded", "nf4", "bitsandbytes"),
    ("[A default NF4 matmul](#one-matmul)", "bf16", "matmul", "nf4", "cuBLAS"),
    ("", "bitsandbytes", "matmul", "nf4", "bitsandbytes"),
)
_MATMUL_PEERS = (("nf4", "cuBLAS"), ("nf4", "bitsandbytes"), ("int4_group", "Humming"))
_GROUPED_PEERS = (("int4_group", "torch"),)


def _table(head: Sequence[str], rows: Iterable[Sequence[str]], texts: int = 1) -> str:
    """The columns after the first `texts` hold numbers."""
    lines = [f"| {' | '.join(row)} |" for row in (head, *rows)]
    rule = "|" + "---|" * texts + "---:|" * (len(head) - texts)
    return "\n".join([lines[0], rule, *lines[1:]]) if lines[1:] else f"This was {_ABSENT}."


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.1f}" if value < 100 else f"{value:,.0f}"


def _times(ratio: float) -> str:
    """Rounded down, so that a near miss does not look like a tie."""
    return f"{math.floor(100 * ratio + 1e-9) / 100:.2f}x"


def _ratio(ratio: float | None) -> str:
    return "" if ratio is None else _times(ratio) if ratio >= 1 else f"**{_times(ratio)}**"


def _with_ratio(figure: float | None, ratio: float | None) -> str:
    return _number(figure) + (f" ({_ratio(ratio)})" if ratio else "")


def _span(values: Sequence[float], show: Callable[[float], str]) -> str:
    return " to ".join(dict.fromkeys((show(min(values)), show(max(values)))))


def _answer(results: Results) -> str:
    def cell(by: str, work: str, format: str, peer: str) -> str:
        tokens = sorted(results.distinct(work, "m", by=by))
        ratios = {m: results.mean_ratio(work, peer, by=by, format=format, m=m) for m in tokens}
        verdicts = {m: "faster" if r >= 1 else "**slower**" for m, r in ratios.items() if r}
        spans = itertools.groupby(verdicts, verdicts.get)
        lines = (f"{verdict} at {_span([*sizes], '{:,}'.format)}" for verdict, sizes in spans)
        return "<br>".join(lines) or _ABSENT

    rows = ((task, old, *(cell(by, *asked) for by in BACKENDS)) for task, old, *asked in _QUESTIONS)
    return _table(("You run", "In place of", *BACKENDS.values()), rows, texts=5)


def _by_step(results: Results, work: str, corner: str, cell: Callable[[Row], str]) -> str:
    tokens = sorted(results.distinct(work, "m"))
    rows = (
        (name_of(by), *("".join(map(cell, results.rows(work, by=by, m=m))) for m in tokens))
        for by in results.contenders(work)
    )
    head = (corner, *(step_name(work, m) for m in tokens))
    return _table(head, (row for row in rows if any(row[1:])))


def _rates(results: Results, work: str, peer: str) -> str:
    def cell(row: Row) -> str:
        ours = row["by"].split()[0] in BACKENDS
        return _with_ratio(row["speed"], results.ratio(row, peer) if ours else None)

    return _by_step(results, work, f"Tokens per second (speed over {peer})", cell)


def _digests(results: Results) -> str:
    rows = [row for row in results.rows("generate") if row.get("digest")]
    if len({row["by"] for row in rows}) < 2:
        return "Fewer than two backends ran, so their bits were not compared."
    if len({(row["m"], row["digest"]) for row in rows}) > len({row["m"] for row in rows}):
        return "**The backends gave different bits in this run.**"
    return "The backends gave the same tokens and log-probabilities, bit for bit."


def _model_memory(results: Results) -> str:
    def cell(row: Row) -> str:
        return f"{row['running_mib']:,} ({row['loaded_mib']:,})" if "loaded_mib" in row else ""

    return _by_step(results, "generate", "MiB (just after loading)", cell)


def _matmul(results: Results, work: str) -> str:
    def cells(format: str, peer: str, by: str) -> list[str]:
        return [_ratio(results.mean_ratio(work, peer, by=by, format=format, m=m)) for m in tokens]

    tokens = sorted({row["m"] for by in BACKENDS for row in results.rows(work, by=by)})
    rows = (
        (f"`{format}`", peer, name, *found)
        for format, peer in (_GROUPED_PEERS if work == "grouped" else _MATMUL_PEERS)
        for by, name in BACKENDS.items()
        if any(found := cells(format, peer, by))
    )
    head = (_WORKS[work], "Speed over", "Backend", *(f"{m:,}" for m in tokens))
    return _table(head, rows, texts=3)


def _by_format(results: Results, work: str, peer: str) -> str:
    def cell(row: Row) -> str:
        return _with_ratio(row["us"], results.ratio(row, peer) if row["by"] in BACKENDS else None)

    names = results.contenders(work)
    rows = (
        (f, *("".join(map(cell, results.rows(work, by=by, format=f))) for by in names))
        for f in sorted(results.distinct(work, "format"))
    )
    return _table((f"µs (speed over {peer})", *map(name_of, names)), rows)


def _by_tokens(results: Results, work: str, size: str) -> str:
    shape = tuple(map(int, size.split(" x ")))
    found = [row for row in results.rows(work, shape=shape) if row["by"] != "ggml"]
    tokens = sorted({row["m"] for row in found})
    firsts = {(row["format"], row["by"]): row for row in found}
    rows = (
        (f"`{f}`", name_of(by), *(_number(results.beside(row, m=m).get("us")) for m in tokens))
        for (f, by), row in sorted(firsts.items())
    )
    return _table(("Format", "By", *(f"{m:,}" for m in tokens)), rows, texts=2)


def _targets(results: Results, only_missed: bool) -> str:
    rows, verdicts = [], []
    for target in targets.TARGETS:
        show = _number if target.against in targets.UNITS else _times
        outcomes = {by: targets.outcome(results, target, by) for by in target.wanted}
        cells = dict.fromkeys(BACKENDS, "")
        for by, (figures, missed, complete) in outcomes.items():
            text = _span([*figures.values()], show) if figures else _ABSENT
            text = f"**{text}**" if missed else text
            text += f" ({show(target.wanted[by]).removesuffix('.0')})"
            text += ", measured in part" if figures and not complete else ""
            if 0 < len(missed) < len(figures) and not only_missed:
                text += f", missed by {', '.join(f'`{format}`' for format in missed)}"
            cells[by.split()[0]] = text
            verdicts.append("missed" if missed else "met" if complete else "open")
        if any(each.missed for each in outcomes.values()) or not only_missed:
            rows.append((*_describe(target), *cells.values()))
    count = (
        f"Of {len(verdicts)} targets, {verdicts.count('met')} are met and "
        f"{verdicts.count('missed')} are missed."
    )
    if unknown := verdicts.count("open"):
        count += f" The results lack some of the figures for the other {unknown}."
    head = ("Work", "Tokens", "Measure", *BACKENDS.values())
    return f"{count}\n\n{_table(head, rows, texts=6)}" if rows else count


def _describe(target: targets.Target) -> tuple[str, str, str]:
    words = [_WORKS[target.work], *(by.partition(" ")[2] for by in target.wanted)]
    words += [*target.formats] if len(target.formats) == 1 else []
    words += ["worst shape"] * target.on_worst_shape
    measure = target.against
    if measure not in targets.UNITS:
        measure = f"speed over {name_of(measure)}"
    elif measure in targets.CEILINGS:
        measure += ", at most"
    return ", ".join(filter(None, words)), f"{target.m:,}" if target.m else "", measure


def _source(results: Results, work: str) -> str:
    """When a work was timed, with the `note` of each run that has one."""
    found = [row for row in results.rows(work) if row["by"].split()[0] in BACKENDS]
    words = []
    for run in (results.runs[name] for name in sorted({row["run"] for row in found})):
        words += [f"These figures are from {run['date']}.", run.get("note")]
    return " ".join(dict.fromkeys(filter(None, words)))


def _runs(results: Results) -> str:
    def setting(run: Row) -> str:
        versions = (f"{name} {version}" for name, version in run.get("versions", {}).items())
        return "; ".join(
            filter(None, [run.get("device"), *run.get("drivers", {}).values(), *versions])
        )

    rows = (
        (f"[{name}](../benchmarks/results/{name}.json)", run["date"], setting(run))
        for name, run in results.runs.items()
    )
    return _table(("Raw results", "Date", "Device and software"), rows, texts=3)


def _plain(results: Results, columns: dict[str, str], texts: int) -> str:
    """The rows that have these columns, as they are."""
    rows = (
        [run["date"], *(name_of(str(row[key])) for key in columns)]
        for run in results.runs.values()
        for row in run["rows"]
        if columns.keys() <= row.keys()
    )
    return _table(["Date", *columns.values()], rows, texts)


def _call_memory(results: Results) -> str:
    rows = (
        (f"`{r['format']}`", name_of(r["by"]), f"{r['prepared'] / r['stored']:.1%}", f"{mib:.2f}")
        for r in results.rows("memory")
        for mib in [r["call"] / 2**20]
    )
    return _table(("Format", "Backend", "Prepared size, of stored", "MiB in a call"), rows, texts=2)


_FIRST_CALL = {"by": "Backend", "cache": "Cache", "prepare": "Quantize and prepare"}
_FIRST_CALL |= {"M=1": "Then 1 token", "M=512": "Then 512 tokens"}
_VULKAN_MEMORY = {"calls": "Calls", "host_mib": "MiB on the host", "driver_mib": "MiB on the GPU"}
_PARTS: dict[str, Callable[..., str]] = {
    "answer": _answer,
    "date": _source,
    "rates": _rates,
    "digests": _digests,
    "model memory": _model_memory,
    "layers' memory": lambda results: _by_step(
        results, "transformers", "Peak MiB", lambda row: _number(row.get("peak_mib"))
    ),
    "matmul": _matmul,
    "by format": _by_format,
    "missed targets": functools.partial(_targets, only_missed=True),
    "all targets": functools.partial(_targets, only_missed=False),
    "runs": _runs,
    "by tokens": _by_tokens,
    "call memory": _call_memory,
    "first call": lambda results: _plain(results, _FIRST_CALL, 3),
    "vulkan memory": lambda results: _plain(results, _VULKAN_MEMORY, 1),
}


def filled(page: str, results: Results) -> str:
    """Renews what stands between each `<!-- report: PART, ARGUMENT... -->` and `<!-- end -->`."""

    def part(match: re.Match[str]) -> str:
        name, *arguments = match[2].split(", ")
        return f"{match[1]}\n{_PARTS[name](results, *arguments)}\n\n"

    return _PART.sub(part, page)


def pictures(results: Results) -> dict[str, plots.Plot]:
    return {
        "plots/model.svg": plots.rates(results, "generate"),
        "plots/layers.svg": plots.rates(results, "transformers"),
        "plots/matmul.svg": plots.matmuls(results),
    }


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    text = "of your own results, which then gets the pages (default: renew those of docs/)"
    parser.add_argument("folder", type=Path, nargs="?", help=text)
    folder = parser.parse_args(arguments).folder
    results, output = Results(folder or PUBLISHED), folder or DOCS
    pages = {name: filled((DOCS / name).read_text("utf-8"), results) for name in PAGES}
    (output / "plots").mkdir(exist_ok=True)
    for name, plot in pictures(results).items():
        plot.save(output / name)
    for name, page in pages.items():
        (output / name).write_text(page, "utf-8")


if __name__ == "__main__":
    main()
