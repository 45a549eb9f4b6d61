"""Turns the results of bench.py into the tables of a performance page. The site draws its plots."""

import argparse
from collections.abc import Iterator
from pathlib import Path

import folded_report
import targets
from results import BACKENDS, Results, Row
from tables import table, time_cell

MARKER = "<!-- benchmarks/report.py writes all that follows. -->"
_STREAMS = {
    "quantize": "Quantize",
    "quantize transposed": "Quantize a transposed view",
    "dequantize": "Dequantize",
    "cast": "Casts",
    "nn": "Operations of a model, on 4096 x 4096",
    "model": "Operations of a model, on 4,096 tokens",
}


def _targets(results: Results) -> Iterator[str]:
    yield from (
        "## Targets",
        "",
        "A ratio is a geometric mean over the shapes, with its range in brackets.",
        "",
    )
    rows = (
        (o.work, BACKENDS[o.backend], o.target, o.reached, "yes" if o.met else "**no**")
        for o in targets.outcomes(results)
    )
    yield from table(("Work", "Backend", "Target", "Reached", "Met"), rows, texts=5)


def _matmuls(results: Results) -> Iterator[str]:
    yield from ("## Matmul", "", "![Matmul rates against the ceilings](plots/matmul.svg)", "")
    for shape in results.distinct("matmul", "shape"):
        tokens = results.distinct("matmul", "m", shape=shape)
        rows = [
            (
                f"`{format}`",
                BACKENDS.get(by, by),
                *(time_cell(results.matmul_us(by, format, shape, m)) for m in tokens),
            )
            for format, by in sorted(
                results.distinct("matmul", "format", "by", shape=shape), key=lambda pair: pair[0]
            )
        ]
        yield from (f"### {shape[0]} x {shape[1]}", "")
        yield from table(("µs", "", f"M = {tokens[0]}", *map(str, tokens[1:])), rows, texts=2)


def _streams(results: Results) -> Iterator[str]:
    def cell(rows: list[Row]) -> str:
        return "".join(f"{time_cell(row['us'])} ({results.share_of_copy(row):.0%})" for row in rows)

    gigabytes = (results.copy_bytes_per_us or 0) / 1e3
    rate = f"A device copy moves {gigabytes:,.0f} GB/s, read plus written."
    yield from (
        "## Streaming",
        "",
        rate,
        "",
        "![Shares of copy bandwidth](plots/streaming.svg)",
        "",
    )
    for work, title in _STREAMS.items():
        columns = sorted(results.distinct(work, "by"), key=lambda by: by not in BACKENDS)
        rows = [
            (f"`{format}`", *(cell(results.rows(work, by=by, format=format)) for by in columns))
            for format in sorted(results.distinct(work, "format"))
        ]
        if rows:
            yield from (f"### {title}", "")
            yield from table(
                ("µs (share of copy)", *(BACKENDS.get(by, by) for by in columns)), rows
            )


def _attention(results: Results) -> Iterator[str]:
    columns = results.distinct("attention", "by")
    rows = [
        (
            work,
            *(
                "".join(time_cell(r["us"]) for r in results.rows("attention", format=work, by=by))
                for by in columns
            ),
        )
        for work in results.distinct("attention", "format")
    ]
    if rows:
        yield from ("## Attention", "", "These are for 32 heads over 8 of 128.", "")
        yield from table(("µs", *(BACKENDS.get(by, by) for by in columns)), rows)


def _memory(results: Results) -> Iterator[str]:
    rows = [
        (
            f"`{r['format']}`",
            BACKENDS[r["by"]],
            f"{r['prepared'] / r['stored']:.3f}",
            f"{r['call'] / 2**20:.2f}",
        )
        for r in results.rows("memory")
    ]
    if rows:
        yield from (
            "## Memory",
            "",
            "A call's is the peak that 16 tokens allocate, the result included.",
            "",
        )
        yield from table(("Format", "Backend", "Prepared / stored", "MiB in a call"), rows, texts=2)


def tables(results: Results) -> str:
    sections = [folded_report.section(results)] * bool(results.rows("folded"))
    sections += [_targets(results)]
    sections += [_matmuls(results)] * bool(results.rows("matmul"))
    sections += [_streams(results)] * bool(results.copy_bytes_per_us)
    return "\n".join(
        line for section in (*sections, _attention(results), _memory(results)) for line in section
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+")
    parser.add_argument("page", type=Path, help="what it has before the marker is kept")
    options = parser.parse_args()
    results = Results(*options.results)
    kept = options.page.read_text("utf-8").partition(MARKER)[0] if options.page.exists() else ""
    options.page.write_text(f"{kept}{MARKER}\n\n{tables(results)}", "utf-8")


if __name__ == "__main__":
    main()
