"""Tables of times, in Markdown."""

from collections.abc import Iterable, Iterator, Sequence


def time_cell(us: float | None) -> str:
    return "" if us is None else f"{us:.1f}" if us < 100 else f"{us:,.0f}"


def table(head: Sequence[str], rows: Iterable[Sequence[str]], texts: int = 1) -> Iterator[str]:
    """The columns after the first `texts` hold numbers."""
    yield f"| {' | '.join(head)} |"
    yield "|" + "---|" * texts + "---:|" * (len(head) - texts)
    yield from (f"| {' | '.join(row)} |" for row in rows)
    yield ""
