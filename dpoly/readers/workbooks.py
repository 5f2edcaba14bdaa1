"""Reads Excel and LibreOffice workbooks with the calamine library.

A sheet's title, header and rows of totals are detected by the same code as for CSV files.
"""

import io
import itertools
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import date, datetime, time, timedelta
from functools import lru_cache, partial
from typing import Any

import pyarrow as pa

from dpoly.columns.profile import Profile
from dpoly.columns.text import EXACT_INTEGERS, match_names, name_key
from dpoly.errors import DpolyError, require
from dpoly.readers.dialect import Record, find_table
from dpoly.readers.locate import File
from dpoly.readers.mixed import with_fractions_as_text
from dpoly.readers.opening import opened
from dpoly.readers.roles import Header
from dpoly.readers.stream import PART_BYTES, Request
from dpoly.readers.summaries import left_out, summary_rows
from dpoly.readers.table import Cells, NoRows, Opened, Parts, Slice, Tables

# The header row is searched for among this many non-blank rows at the top of a sheet.
TOP_ROWS = 200

# Matches a formula cell in a sheet's XML, and captures its column letters, row number and saved result.
_FORMULA = re.compile(rb'<c r="([A-Z]+)(\d+)"[^>]*><f\b[^<]*(?:</f>)?(?:<v>([^<]*))?')

# A column's Arrow array, and the CSV separator to record in its profile, which is None unless the column is
# text. The separator guides the parsing of numbers: ";" means that they may have decimal commas, and "," that
# they do not.
Typed = tuple[pa.Array, str | None]
# One row of a sheet: its row number, counted from 0, and its cells. An empty cell is "".
Row = tuple[int, list[Any]]


def read(request: Request) -> Tables:
    names = {name_key(name): name for name in request.options.sheet}.values()
    sheets: list[tuple[str, ...]] = [(name,) for name in names] or [()]
    return Tables(
        [replace(f, parts=sheet) for f in request.files for sheet in sheets], partial(_open, request)
    )


def _open(request: Request, file: File) -> Opened:
    with _workbook(file.url) as (book, content):
        name = _named(book, file) if file.parts else None
        name, rows = (name, _rows(book, name)) if name else _only_table(book, file.url, request)
        uncomputed = _uncomputed_formulas(content, book.sheet_names.index(name))
    table = SheetTable(file, name, rows, request)
    for column, row in (cell for cell in uncomputed if table.has_row(cell[1] - 1)):
        raise DpolyError(
            f"{file.url}, sheet {name!r}, has a formula without a saved result in {column}{row}. Open the workbook "
            "in a spreadsheet program, and save it."
        )
    return table, [
        replace(Profile.of(array, "", None if separator else False), separator=separator)
        for array, separator in table.columns(rows)[0]
    ]


@contextmanager
def _workbook(url: str) -> Iterator[tuple[Any, io.BytesIO]]:
    calamine = require("python_calamine", "excel")
    with opened(url) as stream:
        content = io.BytesIO(stream.read())
    try:
        yield calamine.CalamineWorkbook.from_filelike(content), content
    except calamine.CalamineError as error:
        raise DpolyError(
            f"{url} cannot be read as a workbook ({error}). If it is one, it is damaged or has a password. Save it "
            "again without any."
        ) from error


def _uncomputed_formulas(content: io.BytesIO, sheet: int) -> list[tuple[str, int]]:
    """The (column letters, row number) of each formula in an .xlsx sheet whose formulas have never been computed.

    Libraries that write workbooks save formulas without results, and calamine returns those cells as empty or
    0. Such a workbook is recognised by its flag fullCalcOnLoad, and by having no result other than empty or
    0. These libraries name the sheets' XML files in order, so the file can be found from the index `sheet`.
    """
    try:
        with zipfile.ZipFile(content) as archive:
            if b'fullCalcOnLoad="1"' not in archive.read("xl/workbook.xml"):
                return []
            cells = _FORMULA.findall(archive.read(f"xl/worksheets/sheet{sheet + 1}.xml"))
    # The workbook is not an .xlsx file with the expected layout, so it is not checked.
    except (zipfile.BadZipFile, KeyError):
        return []
    has_results = any(value not in (b"", b"0") for *_, value in cells)
    return [] if has_results else [(column.decode(), int(row)) for column, row, _ in cells]


def _named(book: Any, file: File) -> str:
    """The workbook's own spelling of the name of the sheet that `file.parts` asks for."""
    if (place := match_names(file.parts, book.sheet_names)[0]) is None:
        has = ", ".join(map(repr, book.sheet_names))
        raise DpolyError(f"{file.url} has no sheet {file.parts[0]!r}. Its sheets are {has}.")
    return book.sheet_names[place]


def _only_table(book: Any, url: str, request: Request) -> tuple[str, list[Row]]:
    """Chooses the sheet to read when --sheet is not given, and returns its name and rows.

    This is the only visible sheet that has rows, or else the only one with all columns that the options or
    the model name. If there is not exactly one such sheet, an error is raised.
    """
    calamine, like, options = require("python_calamine", "excel"), request.like, request.options
    kind = calamine.SheetTypeEnum.WorkSheet, calamine.SheetVisibleEnum.Visible
    visible = [sheet.name for sheet in book.sheets_metadata if (sheet.typ, sheet.visible) == kind]
    if not (sheets := {name: rows for name in visible if (rows := _rows(book, name))}):
        raise NoRows(url)
    asked = [*options.target, *options.features]
    asked += [column.name for column in like.all_columns] if like and like.is_named else []
    wanted = {name_key(name) for name in asked if not name.lstrip("-").isdigit()}
    fitting = [name for name, rows in sheets.items() if len(sheets) == 1 or _may_hold(rows, wanted)]
    if len(fitting) != 1:
        raise DpolyError(
            f"{url} has the sheets {', '.join(map(repr, fitting or sheets))}, and {'each' if fitting else 'none'} of "
            f"them {'may hold the table' if fitting else 'has the columns that are needed'}. Choose one with "
            "--sheet NAME, or repeat that to read several."
        )
    if others := [name for name, rows in sheets.items() if name != fitting[0] and _may_hold(rows, set())]:
        warnings.warn(
            f"The sheet {fitting[0]!r} of {url} is read, since {', '.join(map(repr, others))} "
            f"lack{'s' * (len(others) == 1)} a column that is needed. --sheet chooses another.",
            stacklevel=1,
        )
    return fitting[0], sheets[fitting[0]]


def _may_hold(rows: list[Row], wanted: set[str]) -> bool:
    """Whether some row near the top of a sheet contains all the `wanted` column names.

    If `wanted` is empty, whether some such row has more than one filled cell, so that the sheet is not just
    notes.
    """
    filled = ([cell for cell in cells if cell] for *_, cells in _as_text(rows[:TOP_ROWS]))
    return any(wanted <= set(map(name_key, cells)) if wanted else len(cells) > 1 for cells in filled)


def _rows(book: Any, name: str) -> list[Row]:
    """The non-blank rows of the sheet `name`.

    An error cell is returned as its text, such as "#N/A". The value of a cell that is merged across several
    rows is repeated in each of them.
    """
    calamine = require("python_calamine", "excel")
    try:
        sheet = book.get_sheet_by_name(name, load_merged_cells=True)
        merged = sheet.merged_cell_ranges
    # calamine cannot report the merged cells of an .ods file.
    except calamine.MergedCellsNotSupported:
        sheet, merged = book.get_sheet_by_name(name, load_merged_cells=False), []
    top, left = sheet.start or (0, 0)
    rows = {
        place: [
            c.strip() if type(c) is str else c.value if type(c) is calamine.CellError else c for c in cells
        ]
        for place, cells in enumerate(sheet.to_python(preserve_errors=True), top)
    }
    rows = {place: cells for place, cells in rows.items() if cells.count("") < len(cells)}
    for (first, column), (last, _) in merged:
        if first in rows and 0 <= column - left < len(rows[first]):
            for place in filter(rows.__contains__, range(first + 1, last + 1)):
                rows[place][column - left] = rows[first][column - left]
    return list(rows.items())


def _as_text(rows: list[Row]) -> list[Record]:
    return [(place, place + 1, list(map(_text, cells))) for place, cells in rows]


def _text(cell: Any) -> str:
    return str(int(cell) if _is_whole(cell) else cell)


def _is_whole(cell: Any) -> bool:
    """Whether the cell is a whole number that is small enough for float64 to hold exactly."""
    return type(cell) in (int, float) and cell % 1 == 0 and abs(cell) < EXACT_INTEGERS


class SheetTable:
    """One sheet as a `Table`. It keeps the positions of the header and summary rows, but not the cells."""

    def __init__(self, file: File, sheet: str, rows: list[Row], request: Request) -> None:
        self.url, self.sheet, self._nbytes = file.url, sheet, file.size or 0
        self._name, self._markers = f"{file.url}, sheet {sheet!r}", {"", *request.hints().markers}
        skip, self._decimal = request.options.skip_lines, request.options.decimal
        top = _as_text(list(itertools.islice((row for row in rows if row[0] >= (skip or 0)), TOP_ROWS)))
        dialect = find_table(self._name, top, "", request.header, skip)
        if not (data := [row for row in rows if row[0] >= dialect.start]):
            raise NoRows(self._name)
        texts = _as_text(data)
        summaries = summary_rows(texts, is_end=True)
        self._warning, self._start = left_out(self._name, texts, summaries), dialect.start
        self._summaries = {data[i][0] for i in summaries}
        self._count = len(data := [row for row in data if self.has_row(row[0])])
        names = dialect.names
        blank = [
            i
            for i in range(dialect.width)
            if not (names and names[i]) and all(cells[i] == "" for _, cells in data)
        ]
        self.header = Header(self._name, dialect.width, names, blank)

    def has_row(self, place: int) -> bool:
        """Whether the sheet's row number `place` is data, and not a title, header, total or footnote."""
        return place >= self._start and place not in self._summaries

    def columns(self, rows: list[Row]) -> tuple[list[Typed], list[int]]:
        """Converts the data rows among the sheet's `rows` to typed columns. Also returns those rows' numbers."""
        places, cells = zip(*(row for row in rows if self.has_row(row[0])), strict=True)
        columns = [_column(column, self._markers, self._decimal) for column in zip(*cells, strict=True)]
        return columns, list(places)

    def slices(self, width: int) -> list[Slice]:
        return [
            Slice(partial(self._parts, max(PART_BYTES // (8 * max(width, 1)), 1)), self._count, self._nbytes)
        ]

    def _parts(self, step: int, numbers: list[int], texts: list[int]) -> Parts:
        columns, places = _loaded(self)
        for start in range(0, self._count, step):
            own = {i: columns[i][0][start : start + step] for i in numbers + texts}
            yield partial(self._cells, own, places[start : start + step], start + step >= self._count)

    def _cells(self, columns: dict[int, pa.Array], places: list[int], is_last: bool) -> Cells:
        warning = self._warning if is_last else None
        return Cells(columns, len(places), lambda row: f"{self._name}, row {places[row] + 1}", warning)


@lru_cache(maxsize=1)
def _loaded(table: SheetTable) -> tuple[list[Typed], list[int]]:
    """Reads a sheet's columns and row numbers. The last sheet is cached, since an import reads it several times."""
    with _workbook(table.url) as (book, _):
        return table.columns(_rows(book, table.sheet))


def _column(cells: tuple[Any, ...], markers: set[str], decimal: str | None) -> Typed:
    """Converts the cells of one sheet column to an Arrow array.

    If all cells have one type, apart from the missing-value `markers`, the array has that type with nulls for
    the markers. Otherwise all cells are converted to text.
    """
    values = [None if cell in markers else cell for cell in cells]
    types = set(map(type, values)) - {type(None)}
    if types and types <= {int, float}:
        numbers = pa.array([None if v is None else float(v) for v in values])
        return numbers.cast(pa.int64()) if all(v is None or _is_whole(v) for v in values) else numbers, None
    if types and types <= {date, datetime}:
        return pa.array([datetime.combine(v, time()) if type(v) is date else v for v in values]), None
    if types in ({bool}, {time}, {timedelta}):
        return pa.array(values), None
    values, in_doubt = with_fractions_as_text(cells, decimal)
    return pa.array([_text(cell) or None for cell in values], pa.string()), ";" if in_doubt else ","
