"""Infers the separator and the header of a delimited text file from its first lines."""

import csv
import itertools
import re
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import pyarrow as pa

from dpoly.columns.number import NUMERAL
from dpoly.columns.text import MISSING, matching
from dpoly.errors import DpolyError
from dpoly.readers.roles import Header
from dpoly.readers.table import NoRows

# The separators to try. The earliest wins a tie, and the comma is last because it may also be a decimal mark.
SEPARATORS = ("\t", ";", "|", ",")
# When the separator is a space, any run of spaces or tabs separates two cells, as in aligned columns.
SPACES = " "
# This private-use character is appended as an extra line. If it is not parsed as a row of its own, a quoted
# field was still open at the end of the input.
_END = "\ue000"

# One parsed row: (number of its first line, number of the line after its last, its cells). Lines count from
# 0, and a row spans several lines if a quoted cell contains a line break.
Record = tuple[int, int, list[str]]


@dataclass(frozen=True)
class Dialect:
    """The layout of a text table: its separator, its number of columns (`width`) and any column `names`.

    The data begins at line `start`, counted from 0. `sample` holds the first rows of data.
    """

    separator: str
    width: int
    names: list[str] | None
    start: int
    sample: list[Record]

    def header(self, file: str) -> Header:
        filled = {i for *_, cells in self.sample for i, cell in enumerate(cells) if cell}
        blank = [i for i in range(self.width) if i not in filled and not (self.names and self.names[i])]
        # In a file without column names, only empty columns at the right-hand end are marked as blank. They
        # come from writers that put a separator at the end of each row.
        return Header(file, self.width, self.names, [i for i in blank if self.names or i > max(filled)])


class OpenQuote(Exception):
    """Raised when a quoted field is never closed. `args[0]` is the line on which its row begins, from 0."""


def records(lines: Sequence[str], separator: str) -> Iterator[Record]:
    """Parses lines into rows with Python's csv module. Blank rows are skipped, and cells are trimmed."""
    if separator == SPACES:
        lines = [re.sub(r"[ \t]+", " ", line.strip()) + "\n" for line in lines]
    reader, first = csv.reader([*lines, _END], delimiter=separator, skipinitialspace=True), 0
    try:
        for cells in reader:
            if reader.line_num > len(lines):
                if cells != [_END]:
                    raise OpenQuote(first)
                return
            cells = [cell.strip("\x1a\ufeff").strip() for cell in cells]
            if any(cells):
                yield first, reader.line_num, cells
            first = reader.line_num
    # The csv module raises this when a field exceeds its size limit, which suggests an unclosed quote.
    except csv.Error:
        raise OpenQuote(first) from None


def sniff(
    file: str, lines: Sequence[str], separator: str | None, header: bool | None, skip: int | None
) -> Dialect:
    """Infers a file's separator and header from its first `lines`.

    `separator`, `header` and `skip` (the number of lines to ignore) are the user's options, or None if not
    given. With `header=None` the file must have a header, and a first row that looks like data is refused.
    """
    lines = ["\n"] * min(skip or 0, len(lines)) + list(lines[skip or 0 :])
    if header is not False and (
        comments := len(list(itertools.takewhile(lambda line: line[:2] == "# ", lines)))
    ):
        following = lines[comments] if comments < len(lines) else ""
        # numpy.savetxt writes its header as a comment. So if a line of numbers follows the comments, the "# "
        # is removed from the last comment, which then serves as the header.
        if re.fullmatch(r"[-+.\deE,;\s]+", following):
            lines[comments - 1] = lines[comments - 1][2:]
    tables = {each: _sample(lines, each) for each in ([separator] if separator else [*SEPARATORS, SPACES])}
    separator = max(tables, key=lambda each: _separator_score(tables[each], each))
    return find_table(file, tables[separator], separator, header, skip)


def find_table(
    file: str, rows: list[Record], separator: str, header: bool | None, skip: int | None
) -> Dialect:
    """Finds the header row and the start of the data among the first non-blank `rows` of a file or sheet.

    Title rows above the header are detected and skipped, unless the user has given the number of lines to
    `skip`.
    """
    if not rows:
        raise NoRows(file)
    width = _usual_width(rows)
    filled = [i for i in range(width) if any(i < len(cells) and cells[i] for *_, cells in rows)]
    while skip is None and len(rows) > 1 and _is_title(rows[0][2], width, len(filled), header is not False):
        partly_named = header is not False and len(rows[0][2]) == width and sum(map(bool, rows[0][2])) > 1
        if partly_named and _is_data(rows[1][2], [cells for *_, cells in rows[2:]]):
            break
        rows = rows[1:]
    if header is False:
        return Dialect(separator, width, None, rows[0][0], rows)

    (line, start, names), sample = rows[0], [cells for *_, cells in rows[1:]]
    if len(names) < width and any(any(cells[len(names) :]) for cells in sample):
        raise DpolyError(
            f"{file}, line {line + 1}: the header has {len(names)} names, and the rows have {width} values. Name "
            "every column, or give --skip-lines if that line is a title."
        )
    last_named = max((i + 1 for i, name in enumerate(names) if name), default=0)
    names = (names + [""] * width)[: max(width, last_named)]
    if header is None and _is_data(names, sample):
        raise DpolyError(
            f"{file}, line {line + 1}, looks like data: {shlex.join(names[:6])}. Pass --no-header, or --header "
            "if these are the columns' names."
        )
    return Dialect(separator, len(names), names, start, rows[1:])


def _sample(lines: Sequence[str], separator: str) -> list[Record]:
    found: list[Record] = []
    # The lines are only the top of the file, so they may end inside a quoted field.
    with suppress(OpenQuote):
        found.extend(records(lines, separator))
    return found


def _usual_width(rows: list[Record]) -> int:
    """The most common number of cells in a row. The larger number wins a tie."""
    counts = Counter(len(cells) for *_, cells in rows)
    return max(counts, key=lambda width: (counts[width], width))


def _separator_score(rows: list[Record], separator: str) -> float:
    """Scores a candidate separator by the fraction of `rows` that it splits into the most common cell count.

    Spaces score at most 0.25, so they are chosen only if no other separator fits. If nothing splits the rows,
    the comma wins with 0.2.
    """
    if not rows or (width := _usual_width(rows)) < 2:
        return 0.2 if separator == "," else 0.0
    share = sum(len(cells) == width for *_, cells in rows) / len(rows)
    return share if separator != SPACES else 0.25 * (share > 0.8)


def _is_title(cells: list[str], width: int, filled: int, named: bool) -> bool:
    """Whether a row at the top is a title or a comment, because it fills too few cells to belong to the table.

    The table has `width` columns, of which `filled` are not empty. `named` is true if a header is expected.
    """
    count = sum(map(bool, cells))
    if cells[0].startswith("#") and len(cells) != width:
        return True
    # A header may have one empty cell, because pandas writes its index column without a name.
    if named:
        return count < filled - 1 or count < min(filled, 2) and bool(cells[0])
    return count == 1 < filled and bool(cells[0]) and not numerals_among(cells[:1])


def _is_data(names: list[str], sample: list[list[str]]) -> bool:
    """Whether the supposed header `names` looks like a row of data, compared with the `sample` rows below it.

    It does if it has numbers, and no words, above the numeric columns. In a table without numeric columns, it
    does if most of its cells also occur further down their columns.
    """
    given = [name for name in names if name]
    # A first row of 0, 1, 2, ... is a header: pandas writes it for a frame without column names.
    if len(given) > 2 and given == [str(i) for i in range(len(given))]:
        return False
    columns = [[cells[i] for cells in sample if i < len(cells) and cells[i]] for i in range(len(names))]
    numerals = numerals_among([*names, *(cell for cells in columns for cell in cells[:50])])
    numeric = [
        i for i, cells in enumerate(columns) if 2 * sum(c in numerals for c in cells[:50]) > len(cells[:50])
    ]
    if numeric or not sample:
        return not numerals.isdisjoint(names) and not any(
            names[i] and names[i] not in numerals and names[i] not in MISSING
            for i in numeric or range(len(names))
        )
    return 2 * sum(name in cells for name, cells in zip(names, columns, strict=True)) > len(names)


def numerals_among(cells: list[str]) -> set[str]:
    """The set of those cells that look like numbers, including forms such as $5, 12% and 12 kg."""
    texts = pa.array(cells, pa.string())
    return set(texts.filter(matching(texts, NUMERAL)).to_pylist())
