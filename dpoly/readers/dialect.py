"""Reading the top of a text table, to learn its separator and its header."""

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

SEPARATORS = ("\t", ";", "|", ",")  # a comma may also be a decimal mark, so it comes last
SPACES = " "  # This separator stands for any run of spaces.
_END = "\ue000"

Record = tuple[int, int, list[str]]  # the first line, counted from 0, the line after the last, and the cells


@dataclass(frozen=True)
class Dialect:
    """The data starts at line `start`, counted from 0. `sample` is its first rows."""

    separator: str
    width: int
    names: list[str] | None
    start: int
    sample: list[Record]

    def header(self, file: str) -> Header:
        filled = {i for *_, cells in self.sample for i, cell in enumerate(cells) if cell}
        blank = [i for i in range(self.width) if i not in filled and not (self.names and self.names[i])]
        # Without names, only blank columns at the end count, as a separator after each row leaves them.
        return Header(file, self.width, self.names, [i for i in blank if self.names or i > max(filled)])


class OpenQuote(Exception):
    """A quote opens on the line `args[0]`, and never closes."""


def records(lines: Sequence[str], separator: str) -> Iterator[Record]:
    """The rows that are not blank, with their cells trimmed."""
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
    except csv.Error:  # a field has outgrown the limit
        raise OpenQuote(first) from None


def sniff(
    file: str, lines: Sequence[str], separator: str | None, header: bool | None, skip: int | None
) -> Dialect:
    """With `header` None a header is expected, and one that looks like data is refused."""
    lines = ["\n"] * min(skip or 0, len(lines)) + list(lines[skip or 0 :])
    if header is not False and (
        comments := len(list(itertools.takewhile(lambda line: line[:2] == "# ", lines)))
    ):
        following = lines[comments] if comments < len(lines) else ""
        if re.fullmatch(r"[-+.\deE,;\s]+", following):  # numpy.savetxt writes its header as a comment
            lines[comments - 1] = lines[comments - 1][2:]
    tables = {each: _sample(lines, each) for each in ([separator] if separator else [*SEPARATORS, SPACES])}
    separator = max(tables, key=lambda each: _fit(tables[each], each))
    return find_table(file, tables[separator], separator, header, skip)


def find_table(
    file: str, rows: list[Record], separator: str, header: bool | None, skip: int | None
) -> Dialect:
    """The header and the data among the first rows that are not blank. With `skip`, none of them is a title."""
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
    with suppress(OpenQuote):  # The sample may end inside a field.
        found.extend(records(lines, separator))
    return found


def _usual_width(rows: list[Record]) -> int:
    counts = Counter(len(cells) for *_, cells in rows)
    return max(counts, key=lambda width: (counts[width], width))


def _fit(rows: list[Record], separator: str) -> float:
    """The share of rows that the separator cuts into equally many cells. Spaces are the last resort."""
    if not rows or (width := _usual_width(rows)) < 2:
        return 0.2 if separator == "," else 0.0
    share = sum(len(cells) == width for *_, cells in rows) / len(rows)
    return share if separator != SPACES else 0.25 * (share > 0.8)


def _is_title(cells: list[str], width: int, filled: int, named: bool) -> bool:
    count = sum(map(bool, cells))
    if cells[0].startswith("#") and len(cells) != width:
        return True
    if named:  # pandas leaves the column of row numbers unnamed
        return count < filled - 1 or count < min(filled, 2) and bool(cells[0])
    return count == 1 < filled and bool(cells[0]) and not numerals_among(cells[:1])


def _is_data(names: list[str], sample: list[list[str]]) -> bool:
    given = [name for name in names if name]
    # pandas writes 0, 1, 2, ... as the header of a frame that has no names.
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
    texts = pa.array(cells, pa.string())
    return set(texts.filter(matching(texts, NUMERAL)).to_pylist())
