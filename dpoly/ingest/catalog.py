"""Presents several files as one table, with columns matched by name and partition folders added as columns."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import pyarrow as pa

from dpoly.columns.profile import Profile
from dpoly.columns.text import is_text, match_names, name_key
from dpoly.engine.local import LocalBackend
from dpoly.errors import DpolyError
from dpoly.readers.locate import File
from dpoly.readers.roles import Header, Roles
from dpoly.readers.stream import Request
from dpoly.readers.table import Cells, NoRows, Opened, Parts, Slice, Table, Tables

# Files are opened on this many threads, because opening a remote file mostly waits for the network.
OPENING_THREADS = 8


@dataclass(frozen=True)
class Member:
    """One file of a catalog, and where it has each of the catalog's columns.

    `places[i]` is the position of the catalog's column i in this file, or a constant for a partition column,
    or None if the file lacks the column.
    """

    table: Table
    places: list[int | pa.Scalar | None]


class Catalog:
    """The union of the columns of several files.

    `header` lists the first file's columns, followed by those that only later files have. All column
    positions in options and in `Cells` refer to this header. `profiles` has each column's profile, summed
    over the files.
    """

    def __init__(self, tables: Tables) -> None:
        self.members: list[Member] = []
        self.profiles: list[Profile] = []
        self._names: list[str] = []
        aside: list[int] = []
        opened = LocalBackend(OPENING_THREADS).map(partial(_unless_empty, tables.open), zip(tables.files))
        for file, found in zip(tables.files, opened, strict=True):
            if found is not None:
                aside += self._add(*found, file)
        if not self.members:
            raise DpolyError(f"{tables.files[0].url if len(tables.files) == 1 else 'The data'} has no rows.")
        first, count = self.members[0], len(self.profiles)
        own, names = first.table.header, self._names if first.table.header.names is not None else None
        self.header = Header(own.file, count, names, own.blank, aside)
        self.header.counted = [i for i in self.header.used if i < len(first.places)]
        self.header.keys = [i for i in self.header.counted if isinstance(first.places[i], pa.Scalar)]
        for member in self.members:
            member.places.extend([None] * (count - len(member.places)))
            for profile, place in zip(self.profiles, member.places, strict=True):
                profile.has_nulls |= place is None

    def _add(self, table: Table, profiles: list[Profile], file: File) -> list[int]:
        """Matches one file's columns to the catalog's, appends any new ones, and adds up the profiles.

        Returns the positions of those new columns that are features only if an option names them
        (`Header.aside`).
        """
        header = table.header
        if self.members and header.is_like(first := self.members[0].table.header):
            # Files with identical columns share one list of names, which saves memory when there are
            # thousands.
            table.header = header = first.for_file(header.file)
        own: list[int] = list(range(header.count)) if not self.members else sorted(header.used + header.aside)
        sources: list[int | pa.Scalar] = [*own]
        names, found = [header.name(i) for i in own], [profiles[i] for i in own]
        set_aside = [i for i, column in enumerate(own) if column in header.aside]
        for name, value in file.keys.items():
            # A partition folder adds no column if the file has one of that name. A folder above all sources
            # (`outer`) can be selected only by name, so it is also skipped for a file without column names.
            if name_key(name) not in map(name_key, names) and (header.names or name not in file.outer):
                set_aside += [len(names)] * (name in file.outer)
                cell = value if isinstance(value, pa.Scalar) else pa.scalar(value or "")
                names, sources = [*names, name], [*sources, cell]
                found.append(_partition_profile(value, name in header.categorical))
        places: list[int | None] = [*range(len(self._names))]
        if self.members and (header.names is None or header.is_like(self.members[0].table.header)):
            places = self._by_position(header, names, own)
        elif self.members:
            places = match_names(self._names, names)
        new = sorted(set(range(len(names))).difference(places))
        places, aside = places + new, [len(places) + k for k, i in enumerate(new) if i in set_aside]
        self._names += [names[i] for i in new]
        self.profiles += [Profile() for _ in new]
        for column, place in enumerate(places):
            if place is not None:
                self.profiles[column] += found[place]
        self.members.append(Member(table, [None if place is None else sources[place] for place in places]))
        return aside

    def _by_position(self, header: Header, names: list[str], own: list[int]) -> list[int | None]:
        """For each catalog column, its index among a later file's columns, or None if the file lacks it.

        The file's own columns are matched by position, because their names may be absent or repeated. Only
        partition columns are matched by name.
        """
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

    def slices(self, width: int) -> list[Slice]:
        """The slices of all files in order, adapted to take and return the catalog's column positions."""
        return [
            replace(each, read=partial(_read, each.read, member.places))
            for member in self.members
            for each in member.table.slices(width)
        ]

    def sample_values(self, columns: Sequence[int]) -> None:
        """Reads the first rows of those `columns` whose Arrow type does not determine their kind.

        These are columns of text, of lists or of very large integers. Their value counts and vector sizes are
        stored in their profiles. Reading stops as soon as each such column has shown a value.
        """

        def needs_sample(profile: Profile) -> bool:
            is_unread = any(
                is_text(kind) or pa.types.is_nested(getattr(kind, "storage_type", kind))
                for kind in profile.types
            )
            return (is_unread or profile.long) and not profile.size and profile.texts.is_empty

        def parts() -> Parts:
            return (part for each in self.slices(len(waiting)) for part in each.read([], waiting))

        waiting = [i for i in dict.fromkeys(columns) if needs_sample(self.profiles[i])]
        for cells in (part() for part in (parts() if waiting else ())):
            for i in (i for i in waiting if needs_sample(self.profiles[i])):
                found = Profile.of(cells.columns[i], self.header.name(i), self.profiles[i].long or None)
                self.profiles[i].texts, self.profiles[i].size = found.texts, found.size
            if not any(needs_sample(self.profiles[i]) for i in waiting):
                break

    def settled(self, roles: Roles, request: Request) -> Roles:
        """Checks the roles against every file, and returns them with the final list of features.

        A file that lacks a needed target, weight, exposure, group or id column is refused. A feature that
        only some files have gives a warning, and has missing values in the rows of the other files.
        """
        for column in (i for role, columns in roles.others.items() if role != "drop" for i in columns):
            needed = request.labelled or request.like is None or column in roles.others["id"]
            if needed and (header := self._lacking(column)):
                raise DpolyError(
                    f"{header.file} lacks the {self.header.describe(column)}. {header.listing()}"
                )
        for member in self.members[1:]:
            if member.table.header.names is not self.members[0].table.header.names:
                for column in roles.features:
                    # `named` raises an error if this file has several columns with the feature's name.
                    member.table.header.named(self.header.name(column))
        # In a file where a struct is always null, it appears as one column without a type. That column is
        # dropped if other files have the struct's fields (`name.field`).
        names = {i: self.header.name(i) for i in roles.features}
        empty = [i for i in names if not self.profiles[i].types and self._lacking(i)]
        features = [
            i
            for i in names
            if i not in empty or not any(n.startswith(f"{names[i]}.") for n in names.values())
        ]
        null_structs = tuple(f"{names[i]}." for i in empty)
        if lacking := [i for i in features if not names[i].startswith(null_structs) and self._lacking(i)]:
            more = f" and {len(lacking) - 1} more that some files have" * (len(lacking) > 1)
            lack = f"{self._lacking(lacking[0]).file} lacks the {self.header.describe(lacking[0])}{more}."  # type: ignore[union-attr]
            if len(lacking) == len(features):
                raise DpolyError(f"{lack} The files have no feature in common.")
            warnings.warn(f"{lack} Its rows have gaps there.", stacklevel=1)
        return replace(roles, features=features)

    def _lacking(self, column: int) -> Header | None:
        """The header of the first file that lacks the column, or None if all files have it."""
        return next((member.table.header for member in self.members if member.places[column] is None), None)


def _partition_profile(value: str | pa.Scalar | None, categorical: bool) -> Profile:
    """The profile of a partition column in one file, where it has the single value from the folder's name."""
    if isinstance(value, pa.Scalar):
        return Profile({value.type} if value.is_valid else set(), has_nulls=not value.is_valid)
    return replace(
        Profile.of(pa.array([value or None], pa.string()), ""), categorical=categorical, separator="/"
    )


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
    """Calls one file's `read` for columns given by their catalog positions. `places` is as in `Member`."""
    own = ([place for i in columns if isinstance(place := places[i], int)] for columns in (numbers, texts))
    return (partial(_in_catalog_order, part, places, numbers + texts) for part in read(*own))


def _in_catalog_order(
    part: Callable[[], Cells], places: Sequence[int | pa.Scalar | None], wanted: list[int]
) -> Cells:
    """Parses one batch, and returns its columns by catalog position.

    A partition column is filled with its constant, and a column that the file lacks with nulls.
    """
    cells = part()

    def column(place: int | pa.Scalar | None) -> pa.Array:
        if isinstance(place, int):
            return cells.columns[place]
        return pa.nulls(cells.rows) if place is None else pa.repeat(place, cells.rows)

    return replace(cells, columns={i: column(places[i]) for i in wanted})
