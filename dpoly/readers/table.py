"""The interface that every reader of a tabular format (CSV, Parquet, Excel, ...) implements.

A reader returns `Tables`. Opening one of its files gives a `Table`, which is divided into slices. A *slice*
is a run of rows that one process reads in order. Reading a slice yields *parts*: functions without arguments,
each of which parses a few megabytes into `Cells` and may be called on any thread.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import pyarrow as pa

from dpoly.columns.profile import Profile
from dpoly.errors import DpolyError
from dpoly.readers.locate import File
from dpoly.readers.roles import Header


class NoRows(DpolyError):
    """Raised when a file has no rows of data. An import of several files skips such a file."""


@dataclass(frozen=True)
class Cells:
    """A batch of `rows` table rows, as one Arrow array for each requested column position.

    `where(i)` returns the location of row i (file, and line or row number) for error messages. `warning` is a
    message for the user about this batch, such as that a row of totals was left out.
    """

    columns: dict[int, pa.Array]
    rows: int
    where: Callable[[int], str]
    warning: str | None = None


def where_row(url: str, start: int, row: int) -> str:
    """The location of row `row` of a batch that begins at row `start` of the file, for error messages."""
    return f"{url}, row {start + row} (counted from 0)"


Parts = Iterator[Callable[[], Cells]]


@dataclass(frozen=True)
class Slice:
    """A run of consecutive table rows that one process reads in order.

    `read(numbers, others)` takes two lists of column positions, and yields functions that each parse a batch
    of those columns. A typed file such as Parquet returns each column in its stored type. A text file returns
    trimmed strings, except that it returns the `numbers` columns as float64 if Arrow can parse them directly.

    `rows` is the number of rows, or None if that is unknown until they are read. `nbytes` is the approximate
    size of the input, which is used to balance the tasks on a cluster.
    """

    read: Callable[[list[int], list[int]], Parts]
    rows: int | None
    nbytes: int


class Table(Protocol):
    """One opened file of tabular data. It holds no rows, and can be pickled and sent to a worker."""

    header: Header

    def slices(self, width: int) -> list[Slice]:
        """Divides the file into runs of rows that can be read independently.

        `width` is about how many numbers a row will take once it is parsed. Readers use it to choose the
        number of rows in a batch.
        """


# An opened file, and a profile (types and sample values) of each of its columns, taken from the file's first
# rows or its metadata.
Opened = tuple[Table, list[Profile]]


@dataclass(frozen=True)
class Tables:
    """What a reader of a tabular format returns: the files to read, and a function that opens one.

    `reading` holds extra facts about columns to save in `Schema.reading`, as {key: {column name: value}}.
    """

    files: list[File]
    open: Callable[[File], Opened]
    reading: dict[str, Any] = field(default_factory=dict)
