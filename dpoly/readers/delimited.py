"""Reads CSV, TSV and other delimited text. A file is cut into blocks of lines, which are parsed in parallel.

Each block is first given to Arrow's CSV parser. If that cannot parse it, because of a blank row,
space-aligned columns or a malformed line, Python's csv module is used. That is slower, but gives the line
number of each row.
"""

import codecs
import itertools
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from dpoly.columns.profile import Profile
from dpoly.errors import DpolyError
from dpoly.readers.dialect import SPACES, OpenQuote, Record, records, sniff
from dpoly.readers.locate import File
from dpoly.readers.opening import line_blocks, opened
from dpoly.readers.stream import PART_BYTES, Request
from dpoly.readers.summaries import label_of, left_out, summary_rows
from dpoly.readers.table import Cells, NoRows, Opened, Parts, Slice, Tables

_SPARK_PART = re.compile(r"/part-\d+-[^/]*c\d{3}\.csv[^/]*$")
# `_PLAIN_NUMBERS` matches a column's sample cells, one to a line, if all are ordinary numbers such as -12 or
# 3.5e2. Such a column is taken as float64 without further analysis if its numbers are all whole, or if
# `_DECIMAL_POINT` finds a point that cannot be a thousands separator (as in 0.125 or 1.25, but not 1.250).
_PLAIN_NUMBERS = re.compile(r"(-?(0|[1-9]\d{0,14})(\.\d+)?([eE][-+]?\d+)?\n)+")
_DECIMAL_POINT = re.compile(r"\b0\.|\.(\d\d?|\d{4,})[eE\n]")
# A final row of totals is detected by comparing it with the rows in this many bytes at the end of the file.
TAIL_BYTES = 1 << 14
# A file of more than this many bytes is not searched for subtotals, because it is too large to have come from
# a spreadsheet.
SPREADSHEET_BYTES = 100e6
# The separator, header and column types are inferred from a sample at the top of the file, of about
# `SAMPLE_BYTES` bytes and at least `SAMPLE_LINES` lines.
SAMPLE_BYTES, SAMPLE_LINES = 1 << 18, 30
# With several files, `SAMPLE_BYTES` is divided by the number of files, but by no more than this number.
SAMPLE_SHARES = 16


def read(request: Request) -> Tables:
    return Tables(request.files, partial(_open, request))


def _open(request: Request, file: File) -> Opened:
    table = TextTable(file, request)
    return table, table.profiles()


def _unescaped(block: bytes) -> bytes:
    """Converts Spark's CSV escaping to standard CSV.

    Inside a quoted field, Spark writes a backslash before a quote or a backslash. Standard CSV doubles the
    quote, and leaves a backslash as it is.
    """

    def standard(field: re.Match[bytes]) -> bytes:
        return re.sub(rb'\\(["\\])', lambda found: found[1].replace(b'"', b'""'), field[0])

    return re.sub(rb'"(?:[^"\\]|\\.)*"', standard, block) if b'\\"' in block else block


class TextTable:
    """One delimited text file. The constructor reads the top of the file to find its separator and header."""

    def __init__(self, file: File, request: Request) -> None:
        self.file, self.nbytes, options = file.url, file.size or 0, request.options
        self._encoding = options.encoding or "utf-8"
        self.missing = {"", *request.hints().markers}
        self._part_bytes, self._skip = SAMPLE_BYTES // min(len(request.files), SAMPLE_SHARES), 0
        head: list[bytes] = []
        self._has_more = False
        for block in self.blocks():
            self._has_more = len(head) > SAMPLE_LINES + (options.skip_lines or 0)
            if self._has_more:
                break
            head += block.splitlines(keepends=True)
        self.dialect = sniff(
            self.file, self.decode(head, lambda: 0), options.separator, request.header, options.skip_lines
        )
        if not self.dialect.sample and not self._has_more:
            raise NoRows(self.file)
        self.header = self.dialect.header(self.file)
        self._part_bytes = min(max(PART_BYTES, 8192 * self.dialect.width), 16 * PART_BYTES)
        self._skip = sum(map(len, head[: self.dialect.start]))

    def profiles(self) -> list[Profile]:
        """A profile of each column, from the sample of first rows.

        The sample is then discarded, so that the table stays small when it is pickled.
        """
        sample, width = self.dialect.sample, self.dialect.width
        summaries = set(summary_rows(sample, is_end=not self._has_more))
        rows = [cells for i, (*_, cells) in enumerate(sample) if i not in summaries]
        self.dialect = replace(self.dialect, sample=[])
        return list(
            map(self._profile, list(itertools.zip_longest(*rows, [""] * width, fillvalue=""))[:width])
        )

    def _profile(self, cells: tuple[str, ...]) -> Profile:
        present = "".join(f"{cell}\n" for cell in cells if cell not in self.missing)
        has_point = _DECIMAL_POINT.search(present)
        if _PLAIN_NUMBERS.fullmatch(present) and (has_point or "." not in present):
            profile = Profile({pa.float64()}, decimal="." if has_point else None)
        else:
            profile = Profile.of(pa.array([cell or None for cell in cells], pa.string()), "")
        return replace(profile, has_nulls=True, separator=self.dialect.separator)

    def slices(self, width: int) -> list[Slice]:
        return [Slice(self._parts, None, self.nbytes)]

    def _parts(self, numbers: list[int], texts: list[int]) -> Parts:
        for number, (block, is_last) in enumerate(self.marked_blocks()):
            yield partial(_Block(self, block, number).parse, numbers, texts, is_last)

    def marked_blocks(self) -> Iterator[tuple[bytes, bool]]:
        """Yields (block, is_last) for each block of lines.

        A short block is appended to the previous one, so that the last block has enough rows to check a row
        of totals against.
        """
        held = b""
        for block in self.blocks():
            if held and len(block) >= min(TAIL_BYTES, self._part_bytes // 2):
                yield held, False
                held = b""
            held += block
        yield held, True

    def blocks(self) -> Iterator[bytes]:
        """Yields the file as UTF-8 blocks of whole lines. Once the header has been found, they begin after it."""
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
        """Decodes lines as UTF-8. `first()` gives the number of the first line, and is called only for an error."""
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
    """A block of whole lines of a text table. `number` is its position among the file's blocks."""

    def __init__(self, table: TextTable, data: bytes, number: int) -> None:
        self._table, self._data, self._number = table, data, number
        self._separator, self._width = table.dialect.separator, table.dialect.width

    def parse(self, numbers: list[int], texts: list[int], is_last: bool) -> Cells:
        """Parses the columns at the positions `numbers` and `texts` with the fastest method that succeeds.

        The methods are Arrow with `numbers` as float64, Arrow with all columns as text, and Python's csv
        module.
        """
        warning = self._drop_summaries(is_last)
        # If no column is requested, one is still parsed to find the number of rows.
        wanted = numbers + texts or self._table.header.used[:1]
        batch = self._by_arrow(numbers, texts) if numbers else None
        batch = self._by_arrow([], wanted) if batch is None else batch
        batch = self._by_python(wanted) if batch is None else batch
        return Cells(dict(zip(wanted, batch.columns, strict=True)), batch.num_rows, self._where, warning)

    def _drop_summaries(self, is_last: bool) -> str | None:
        """Replaces the block's rows of totals and footnotes with blank lines, which keeps the line numbers.

        Returns a warning for the user, or None if there were no such rows.
        """
        if not ((is_whole := self._may_have_subtotals()) or is_last):
            return None
        if is_whole or len(self._data) <= TAIL_BYTES:
            lines = self._data.splitlines(keepends=True)
        # The cut at `TAIL_BYTES` may fall inside a line, so the first line is dropped.
        else:
            lines = self._data[-TAIL_BYTES:].splitlines(keepends=True)[1:]
        rows, head = self._rough_records(lines), self._data[: len(self._data) - sum(map(len, lines))]
        if places := summary_rows(rows, is_last):
            for first, end, _ in (rows[i] for i in places):
                lines[first:end] = [b"\r\n"] * (end - first)
            self._data = head + b"".join(lines)
        return left_out(self._table.file, rows, places)

    def _may_have_subtotals(self) -> bool:
        """Whether the block may have subtotal rows, judged from its first few lines that contain "total".

        This cheap test saves most blocks from a full search with Python's slow csv module.
        """
        if self._table.nbytes > SPREADSHEET_BYTES or (
            b"otal" not in self._data and b"OTAL" not in self._data
        ):
            return False
        lines = (line for line in self._data.splitlines(keepends=True) if b"otal" in line or b"OTAL" in line)
        rows = self._rough_records(list(itertools.islice(lines, SAMPLE_LINES)))
        return any("" in cells and label_of(cells) is not None for *_, cells in rows)

    def _rough_records(self, lines: list[bytes]) -> list[Record]:
        """Parses lines into records, ignoring encoding errors. Returns no records if a quote is left open."""
        # The lines are an excerpt, so they may begin or end inside a quoted field.
        with suppress(OpenQuote):
            return list(records([line.decode(errors="replace") for line in lines], self._separator))
        return []

    def _by_arrow(self, numbers: list[int], texts: list[int]) -> pa.RecordBatch | None:
        """Parses the block with Arrow. Returns None if Arrow fails, or might read it differently from Python."""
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
            # Every parsed column has an empty cell, so some row may be entirely blank. Arrow would keep such
            # a row, and Python's parser drops it.
            return None
        for i, column in enumerate(words, len(numbers)):
            batch = batch.set_column(i, batch.schema.field(i), column)
        return batch.select(range(len(numbers) + len(texts)))

    def _by_python(self, wanted: list[int]) -> pa.RecordBatch:
        """Parses the `wanted` columns as text with Python's csv module, and refuses rows with the wrong cell count."""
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
        columns = [pa.array([cells[column] for cells in rows], pa.string()) for column in wanted]
        return pa.record_batch(columns, list(map(str, wanted)))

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
        """The number of the block's first line in the file, counted from 0.

        This reads the file again up to the block, so it is called only to build an error message.
        """
        before = itertools.islice(self._table.marked_blocks(), self._number)
        return self._table.dialect.start + sum(len(block.splitlines()) for block, _ in before)

    def _where(self, row: int) -> str:
        return f"{self._table.file}, line {self._first_line() + self._records[row][0] + 1}"
