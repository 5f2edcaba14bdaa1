"""Several files as one table: their columns matched by name, and the columns that their folders' names hold."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import pyarrow as pa

from dpoly.encoding.numerals import MISSING
from dpoly.encoding.vectors import vector_sizes
from dpoly.engine.local import LocalBackend
from dpoly.errors import DpolyError
from dpoly.importing.evidence import Evidence
from dpoly.importing.locate import File
from dpoly.importing.roles import Header, Roles
from dpoly.importing.stream import Request
from dpoly.importing.table import Cells, NoRows, Opened, Parts, Slice, Table
from dpoly.models.schema import match_names, name_key

OPENING_THREADS = 8  # Opening a remote file is mostly waiting.


@dataclass(frozen=True)
class Member:
    """`places` has, for each column of the catalog, its position in the table, its value in every row, or None."""

    table: Table
    places: list[int | pa.Scalar | None]


class Catalog:
    """`header` has the first file's columns, and then those that only later files have. Positions in options and in
    `Cells` are those of `header`."""

    def __init__(self, request: Request, open_table: Callable[[File], Opened]) -> None:
        self.members: list[Member] = []
        self.evidence: list[Evidence] = []
        self._names: list[str] = []
        self._missing = {"", *(request.inherited("missing") or MISSING)}
        aside: list[int] = []
        opened = LocalBackend(OPENING_THREADS).map(partial(_unless_empty, open_table), zip(request.files))
        for file, found in zip(request.files, opened, strict=True):
            if found is not None:
                aside += self._add(*found, file)
        if not self.members:
            raise DpolyError(
                f"{request.files[0].url if len(request.files) == 1 else 'The data'} has no rows."
            )
        first, count = self.members[0], len(self.evidence)
        own, names = first.table.header, self._names if first.table.header.names is not None else None
        self.header = Header(own.file, count, names, own.blank, aside)
        self.header.counted = [i for i in self.header.used if i < len(first.places)]
        for member in self.members:
            member.places.extend([None] * (count - len(member.places)))
            for evidence, place in zip(self.evidence, member.places, strict=True):
                evidence.has_nulls |= place is None

    def _add(self, table: Table, evidence: list[Evidence], file: File) -> list[int]:
        """Returns the new columns that are set aside."""
        header = table.header
        if self.members and header.is_like(first := self.members[0].table.header):
            table.header = header = first.for_file(
                header.file
            )  # Thousands of files then share one list of names.
        own: list[int] = list(range(header.count)) if not self.members else sorted(header.used + header.aside)
        sources: list[int | pa.Scalar] = [*own]
        names, found = [header.name(i) for i in own], [evidence[i] for i in own]
        for name, value in file.keys.items():
            if name_key(name) not in map(name_key, names):  # A column of the file itself comes first.
                cell = value if isinstance(value, pa.Scalar) else pa.scalar(value or "")
                names, sources = [*names, name], [*sources, cell]
                found.append(self._of_key(value, name in header.categorical))
        places: list[int | None] = [*range(len(self._names))]
        if self.members and (header.names is None or header.is_like(self.members[0].table.header)):
            places = self._by_position(header, names, own)
        elif self.members:
            places = match_names(self._names, names)
        new = sorted(set(range(len(names))).difference(places))
        places, aside = (
            places + new,
            [len(places) + k for k, i in enumerate(new) if i < len(own) and own[i] in header.aside],
        )
        self._names += [names[i] for i in new]
        self.evidence += [Evidence() for _ in new]
        for column, place in enumerate(places):
            if place is not None:
                self.evidence[column] += found[place]
        self.members.append(Member(table, [None if place is None else sources[place] for place in places]))
        return aside

    def _by_position(self, header: Header, names: list[str], own: list[int]) -> list[int | None]:
        """Names may be absent or repeated here. Only the columns from folders are matched by theirs."""
        first = self.members[0].table.header
        theirs = sorted(first.used + first.aside)
        if len(theirs) != len(own):
            raise DpolyError(
                f"{first.file} has {len(theirs)} columns and {header.file} has {len(own)}. They cannot be matched by "
                "name, so they must be equal."
            )
        places = dict(zip(theirs, range(len(own)), strict=True))
        keys = match_names(self._names[first.count :], names[len(own) :])
        return [
            *map(places.get, range(first.count)),
            *(None if key is None else len(own) + key for key in keys),
        ]

    def _of_key(self, value: str | pa.Scalar | None, categorical: bool) -> Evidence:
        if isinstance(value, pa.Scalar):
            return Evidence({value.type} if value.is_valid else set(), has_nulls=not value.is_valid)
        cells = Counter([value] if value and value not in self._missing else [])
        return replace(Evidence.of_cells(cells), categorical=categorical)

    def slices(self, width: int) -> list[Slice]:
        return [
            replace(each, read=partial(_read, each.read, member.places))
            for member in self.members
            for each in member.table.slices(width)
        ]

    def first_values(self, column: int) -> Iterator[pa.Array]:
        """The column, a part at a time, from the files that have it."""
        for each in self.slices(1):
            yield from (part().columns[column] for part in each.read([], [column]))

    def vector_size(self, column: int) -> int:
        """That of the first vector. Encoding refuses any other."""
        for array in self.first_values(column):
            if array.null_count < len(array) and (sizes := vector_sizes(array)).any():
                return int(sizes[sizes > 0][0])
        raise DpolyError(f"The {self.header.describe(column)} holds no vector at all. Pass it to --drop.")

    def settled(self, roles: Roles, request: Request, with_gaps: bool) -> Roles:
        """Refuses a file without a column that has a role. A feature that some files lack has gaps there, if
        `with_gaps` is true, and is otherwise left out. Features are in the order of the file that has most."""
        for column in (i for role, columns in roles.others.items() if role != "drop" for i in columns):
            needed = request.labelled or request.like is None or column in roles.others["id"]
            if needed and (header := self._lacking(column)):
                raise DpolyError(
                    f"{header.file} lacks the {self.header.describe(column)}. {header.listing()}"
                )
        for member in self.members[1:]:
            if member.table.header.names is not self.members[0].table.header.names:
                for column in roles.features:
                    member.table.header.named(self.header.name(column))  # This refuses a repeated name.
        # A struct that is all null in some file has no fields there, and so passes for a column of its own.
        names = {i: self.header.name(i) for i in roles.features}
        hollow = tuple(f"{names[i]}." for i in names if self.evidence[i].is_empty and self._lacking(i))
        roles = replace(
            roles,
            features=[
                i
                for i in names
                if not (
                    f"{names[i]}." in hollow and any(n.startswith(f"{names[i]}.") for n in names.values())
                )
            ],
        )
        partial_columns = {
            i: header
            for i in roles.features
            if not names[i].startswith(hollow) and (header := self._lacking(i))
        }
        if not partial_columns:
            return roles
        column, header = next(iter(partial_columns.items()))
        more = f" and {len(partial_columns) - 1} more that some files have" * (len(partial_columns) > 1)
        lack = f"{header.file} lacks the {self.header.describe(column)}{more}."
        if request.like is not None or request.options.features:
            warnings.warn(f"{lack} Its rows have gaps there.", stacklevel=1)
            return roles
        if not with_gaps:
            if len(partial_columns) == len(roles.features):
                raise DpolyError(f"{lack} The files have no feature in common.")
            warnings.warn(
                f"{lack} Such columns are left out. --impute or --features keeps them.", stacklevel=1
            )
            return replace(roles, features=[i for i in roles.features if i not in partial_columns])
        warnings.warn(f"{lack} Its rows have gaps there.", stacklevel=1)
        widest = max(
            self.members, key=lambda member: sum(place is not None for place in member.places)
        ).places
        rank = {i: place for i, place in enumerate(widest) if isinstance(place, int)}
        return replace(
            roles,
            features=sorted(roles.features, key=lambda i: (rank.get(i, len(widest)), self.header.name(i))),
        )

    def _lacking(self, column: int) -> Header | None:
        return next((member.table.header for member in self.members if member.places[column] is None), None)


def _unless_empty(open_table: Callable[[File], Opened], file: File) -> Opened | None:
    try:
        return open_table(file)
    except NoRows:
        return None


def _read(
    read: Callable[[list[int], list[int]], Parts],
    places: Sequence[int | pa.Scalar | None],
    numbers: list[int],
    texts: list[int],
) -> Parts:
    own = ([place for i in columns if isinstance(place := places[i], int)] for columns in (numbers, texts))
    return (partial(_in_place, part, places, numbers + texts) for part in read(*own))


def _in_place(
    part: Callable[[], Cells], places: Sequence[int | pa.Scalar | None], wanted: list[int]
) -> Cells:
    cells = part()

    def column(place: int | pa.Scalar | None) -> pa.Array:
        if isinstance(place, int):
            return cells.columns[place]
        return pa.nulls(cells.rows) if place is None else pa.repeat(place, cells.rows)

    return replace(cells, columns={i: column(places[i]) for i in wanted})
