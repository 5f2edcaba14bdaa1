"""What a reader of tables provides, for each of its files."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import pyarrow as pa

from dpoly.columns.profile import Profile
from dpoly.errors import DpolyError
from dpoly.readers.locate import File
from dpoly.readers.roles import Header


class NoRows(DpolyError):
    """A file is blank. Among several, it is passed over."""


@dataclass(frozen=True)
class Cells:
    """Some rows, with each column by its position. `where(i)` tells the user where row i is."""

    columns: dict[int, pa.Array]
    rows: int
    where: Callable[[int], str]
    warning: str | None = None


def where_row(url: str, start: int, row: int) -> str:
    return f"{url}, row {start + row} (counted from 0)"


Parts = Iterator[Callable[[], Cells]]


@dataclass(frozen=True)
class Slice:
    """Rows that one process reads in order. `rows` is None where only reading tells.

    `read(numbers, others)` gives those columns. A typed file gives them in their own types. A text file gives trimmed
    text, or for the `numbers` float64 where they are written plainly.
    """

    read: Callable[[list[int], list[int]], Parts]
    rows: int | None
    nbytes: int


class Table(Protocol):
    """It can be pickled, and holds no rows."""

    header: Header

    def slices(self, width: int) -> list[Slice]:
        """Each row will take about `width` numbers once it is encoded."""


Opened = tuple[Table, list[Profile]]  # The list has what the file's top or its footer shows of each column.


@dataclass(frozen=True)
class Tables:
    """The files of a table, how to open one, and what the schema must keep of its columns, by key and name."""

    files: list[File]
    open: Callable[[File], Opened]
    reading: dict[str, Any] = field(default_factory=dict)
