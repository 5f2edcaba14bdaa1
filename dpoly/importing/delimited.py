"""CSV and its relatives, cut into blocks of lines that are parsed side by side.

Arrow parses a block if it can. One that it cannot, because of a blank row, grouped digits or a
mistake, goes through Python's csv module, which is slower and knows each row's line.
"""

import codecs
import itertools
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import cached_property, partial

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from dpoly.encoding.numerals import MISSING, decimal_mark, parse, telling_marks
from dpoly.errors import DpolyError
from dpoly.importing.dialect import SPACES, OpenQuote, Record, records, sniff, trimmed
from dpoly.importing.evidence import Evidence
from dpoly.importing.locate import File
from dpoly.importing.opening import line_blocks, opened
from dpoly.importing.roles import Header
from dpoly.importing.stream import PART_BYTES, Misjudged, Request, Stream
from dpoly.importing.table import Cells, NoRows, Opened, Parts, Slice
from dpoly.importing.tables import read_tables
from dpoly.models.schema import name_key

_SPARK_PART = re.compile(r"/part-\d+-[^/]*c\d{3}\.csv[^/]*$")
SAMPLE_BYTES, SAMPLE_LINES = 1 << 18, 30
SAMPLE_SHARES = 16  # Several files share the sample, but each gets at least one of so many parts of it.


def read(request: Request) -> Stream:
    return read_tables(request, partial(_open, request))


def _open(request: Request, file: File) -> Opened:
    table = TextTable(file, request)
    return table, table.survey(request.doubts)


def _unescaped(block: bytes) -> bytes:
    """Within quotes, Spark puts a backslash before a quote or a backslash. Other writers double the quote."""

    def standard(field: re.Match[bytes]) -> bytes:
        return re.sub(rb'\\(["\\])', lambda found: found[1].replace(b'"', b'""'), field[0])

    return re.sub(rb'"(?:[^"\\]|\\.)*"', standard, block) if b'\\"' in block else block


class TextTable:
    def __init__(self, file: File, request: Request) -> None:
        self.file, self._nbytes, options = file.url, file.size or 0, request.options
        self._encoding, self._decimal = options.encoding or "utf-8", options.decimal
        self.missing = {"", *(request.inherited("missing") or MISSING)}
        self._part_bytes, self._skip = SAMPLE_BYTES // min(len(request.files), SAMPLE_SHARES), 0
        head: list[bytes] = []
        self._has_more = False
        for block in self.blocks():
            self._has_more = len(head) > SAMPLE_LINES + (options.skip_lines or 0)
            if self._has_more:
                break
            head += block.splitlines(keepends=True)
        header = options.header if options.header is not None else request.inherited("header") and None
        self.dialect = sniff(
            self.file, self.decode(head, lambda: 0), options.separator, header, options.skip_lines
        )
        names, width, sample = self.dialect.names, self.dialect.width, self.dialect.sample
        if not sample and not self._has_more:
            raise NoRows(self.file)
        filled = {i for cells in sample for i, cell in enumerate(cells) if cell}
        blank = [i for i in range(width) if i not in filled and not (names and names[i])]
        # Without names, only blank columns at the end count, as a separator after each row leaves them.
        if names is None:
            blank = blank[len(blank) - width + max(len(trimmed(cells)) for cells in sample) :]
        self.header = Header(self.file, width, names, blank)
        self._marks: list[list[str]] = [[] for _ in range(width)]
        self._part_bytes = min(max(PART_BYTES, 8192 * width), 16 * PART_BYTES)
        self._skip = sum(map(len, head[: self.dialect.start]))

    def survey(self, doubts: Collection[str]) -> list[Evidence]:
        """The first rows speak for a column, unless it is in doubt. They are then let go."""
        width = self.dialect.width
        sample = list(itertools.zip_longest(*self.dialect.sample, [""] * width, fillvalue=""))[:width]
        self.dialect = replace(self.dialect, sample=[])
        whole = [i for i in self.header.used if self._has_more and self.subject(i) in doubts]
        found = [
            Evidence() if i in whole else self._note(i, Counter(cells)) for i, cells in enumerate(sample)
        ]
        for part in self._parts([], whole) if whole else ():
            for i, cells in part().columns.items():
                found[i] += self._note(i, Counter(cells.to_pylist()))
        return found

    def subject(self, column: int) -> str:
        return f"column {name_key(self.header.name(column))}"

    def _note(self, column: int, cells: Counter[str]) -> Evidence:
        present = Counter({cell: count for cell, count in cells.items() if cell not in self.missing})
        self._marks[column] = telling_marks([*self._marks[column], *present])
        return Evidence.of_cells(present)

    def slices(self, width: int) -> list[Slice]:
        return [Slice(self._parts, None, self._nbytes)]

    def _parts(self, numbers: list[int], texts: list[int]) -> Parts:
        cells = (cell for column in numbers for cell in self._marks[column])
        decimal = self._decimal or decimal_mark(cells, self.dialect.separator, self.file)
        for number, block in enumerate(self.blocks()):
            yield partial(_Block(self, block, number, decimal).parse, numbers, texts)

    def blocks(self) -> Iterator[bytes]:
        with opened(self.file) as stream:
            if codecs.lookup(self._encoding).name != "utf-8":
                stream = pa.transcoding_input_stream(pa.input_stream(stream, None), self._encoding, "utf-8")
            try:
                stream.read(self._skip)
                blocks = line_blocks(stream, self._part_bytes, quoted=True)
                yield from map(_unescaped, blocks) if _SPARK_PART.search(self.file) else blocks
            except UnicodeError as error:
                raise self._not_text(self.file, error) from error

    def decode(self, lines: list[bytes], first: Callable[[], int]) -> list[str]:
        decoded = []
        for i, line in enumerate(lines):
            try:
                decoded.append(line.decode("utf-8-sig"))
            except UnicodeDecodeError as error:
                raise self._not_text(f"{self.file}, line {first() + i + 1},", error) from error
            if "\0" in decoded[-1]:
                raise self._not_text(self.file, "it has null bytes")
        return decoded

    def _not_text(self, where: str, cause: object) -> DpolyError:
        return DpolyError(
            f"{where} is not {self._encoding} text ({getattr(cause, 'reason', cause)}). Save it as CSV UTF-8, or give "
            "its encoding, such as --encoding cp1252 or --encoding utf-16."
        )


class _Block:
    def __init__(self, table: TextTable, data: bytes, number: int, decimal: str | None) -> None:
        self._table, self._data, self._number, self._decimal = table, data, number, decimal
        self._separator, self._width = table.dialect.separator, table.dialect.width

    def parse(self, numbers: list[int], texts: list[int]) -> Cells:
        texts = texts if numbers or texts else self._table.header.used[:1]  # Some column must count the rows.
        batch = self._by_arrow(numbers, texts)
        batch = self._by_python(numbers, texts) if batch is None else batch
        return Cells(dict(zip(numbers + texts, batch.columns, strict=True)), batch.num_rows, self._where)

    def _by_arrow(self, numbers: list[int], texts: list[int]) -> pa.RecordBatch | None:
        data, quoted = self._data, b'"' in self._data
        if quoted and (data.count(b'"') % 2 or f'{self._separator} "'.encode() in data):
            return None
        if self._separator == SPACES and (quoted or b"  " in data or b"\t" in data):
            return None
        spare = sorted(set(range(self._width)) - set(self._table.header.used))
        types = {str(i): pa.float64() for i in numbers} | {str(i): pa.string() for i in texts + spare}
        try:
            table = pyarrow.csv.read_csv(
                pa.py_buffer(data),
                pyarrow.csv.ReadOptions(
                    use_threads=False,
                    block_size=len(data) + 1,
                    column_names=list(map(str, range(self._width))),
                ),
                pyarrow.csv.ParseOptions(delimiter=self._separator, newlines_in_values=quoted),
                pyarrow.csv.ConvertOptions(
                    column_types=types,
                    include_columns=list(types),
                    null_values=list(self._table.missing),
                    decimal_point=self._decimal or ".",
                ),
            )
        except pa.ArrowInvalid:
            return None
        if not table.num_rows:
            return None
        batch = table.combine_chunks().to_batches()[0]
        words = (
            [pc.utf8_trim_whitespace(column) for column in batch.columns[len(numbers) :]]
            if texts or spare
            else []
        )
        if any(pc.any(pc.not_equal(column, "")).as_py() for column in words[len(texts) :]):
            return None
        if all(batch.column(i).null_count for i in range(len(numbers))) and all(
            pc.any(pc.equal(column, "")).as_py() for column in words
        ):
            return None  # a row may be blank
        for i, column in enumerate(words, len(numbers)):
            batch = batch.set_column(i, batch.schema.field(i), column)
        return batch.select(range(len(numbers) + len(texts)))

    def _by_python(self, numbers: list[int], texts: list[int]) -> pa.RecordBatch:
        header, rows = self._table.header, [cells for *_, cells in self._records]
        last = header.used[-1] + 1
        for i, cells in enumerate(rows):
            if len(cells) < last or any(cells[last:]):
                raise DpolyError(
                    f"{self._where(i)} has {len(cells)} values, and the table has {last} columns. Mend or remove "
                    "the line, and put quotes around text that holds the separator."
                )
        for column in set(range(last)) - set(header.used):
            if filled := [i for i, cells in enumerate(rows) if cells[column]]:
                raise DpolyError(
                    f"{self._where(filled[0])} has a value in column {column}, which has no name. Name it."
                )
        columns = [
            pa.array(
                [self._number_at(i, column, cells[column]) for i, cells in enumerate(rows)], pa.float64()
            )
            for column in numbers
        ] + [pa.array([cells[column] for cells in rows], pa.string()) for column in texts]
        return pa.record_batch(columns, list(map(str, numbers + texts)))

    def _number_at(self, row: int, column: int, cell: str) -> float | None:
        if cell in self._table.missing:
            return None
        if (number := parse(cell, self._decimal)) is not None:
            return number
        remedy = (
            "give --decimal" if parse(cell, ",") is not None or parse(cell, ".") is not None else "mend it"
        )
        if not self._number and not row:
            remedy += (
                ". If this line is a header, pass --header, or --skip-lines to leave out what is above one"
            )
        raise Misjudged(
            f"{self._where(row)}, {self._table.header.describe(column)}: {cell[:60]!r} is not a number. If it "
            f"stands for a missing one, give it to --missing; if the column is not numbers, to --text or --drop; "
            f"or else {remedy}.",
            self._table.subject(column),
        )

    @cached_property
    def _records(self) -> list[Record]:
        lines = self._table.decode(self._data.splitlines(keepends=True), self._first_line)
        try:
            return list(records(lines, self._separator))
        except OpenQuote as quote:
            line = self._first_line() + quote.args[0] + 1
            raise DpolyError(
                f"{self._table.file}, line {line}: a quote opens and never closes. Mend it."
            ) from None

    def _first_line(self) -> int:
        """Counted only for a message, by reading the file again."""
        before = itertools.islice(self._table.blocks(), self._number)
        return self._table.dialect.start + sum(len(block.splitlines()) for block in before)

    def _where(self, row: int) -> str:
        return f"{self._table.file}, line {self._first_line() + self._records[row][0] + 1}"
