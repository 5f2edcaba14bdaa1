"""What a reader of tables provides, for each of its files."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import pyarrow as pa

from dpoly.errors import DpolyError
from dpoly.importing.evidence import Evidence
from dpoly.importing.roles import Header


class NoRows(DpolyError):
    """A file is blank. Among several, it is passed over."""


@dataclass(frozen=True)
class Cells:
    """Some rows, with each column by its position. `where(i)` tells the user where row i is."""

    columns: dict[int, pa.Array]
    rows: int
    where: Callable[[int], str]


Parts = Iterator[Callable[[], Cells]]


@dataclass(frozen=True)
class Slice:
    """Rows that one process reads in order. `rows` is None where only reading tells.

    `read(numbers, texts)` gives those columns. A text file parses them as float64 and as trimmed text, and a typed
    file gives both in their own types.
    """

    read: Callable[[list[int], list[int]], Parts]
    rows: int | None
    nbytes: int


class Table(Protocol):
    """It can be pickled, and holds no rows."""

    header: Header

    def slices(self, width: int) -> list[Slice]:
        """Each row will take about `width` numbers once it is encoded."""


Opened = tuple[Table, list[Evidence]]  # The list has the evidence of each column.
