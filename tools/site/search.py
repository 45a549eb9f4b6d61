"""Keeps long tables of numbers out of the search index, where they would crowd every result."""

import re

_TABLE = re.compile(r"<table>(.*?)</table>", re.S)
_CELL = re.compile(r"<td[^>]*>(?:<\w+>)*(.*?)</td>", re.S)
_NUMBER = re.compile(r"-?\d")
_MOST_NUMBERS = 24


def without_numbers(html: str) -> str:
    """Marks each table that has many numbers, and more of them than other cells."""

    def marked(table: re.Match[str]) -> str:
        cells = [cell for cell in _CELL.findall(table[1]) if cell]
        numbers = sum(bool(_NUMBER.match(cell)) for cell in cells)
        if numbers <= max(_MOST_NUMBERS, len(cells) // 2):
            return table[0]
        return f'<table data-search-exclude="true">{table[1]}</table>'

    return _TABLE.sub(marked, html)
