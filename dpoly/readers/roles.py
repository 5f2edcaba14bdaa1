"""Assigns each column of a file its role: feature, target, weight, exposure, group, id or dropped."""

import copy
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from dpoly.columns.text import name_key, tidy_name
from dpoly.errors import DpolyError
from dpoly.readers.stream import Request
from dpoly.sources.matching import places_of

ROLES = ("target", "weight", "exposure", "group", "id", "drop")


class Header:
    """The names and positions of a file's columns.

    `count` is the number of columns, and `names` is None if the file has no header. `categorical` holds the
    names of the columns that the file's writer marked as categorical. These attributes are lists of
    positions:

    - `blank`: columns with neither a name nor values.
    - `aside`: columns, such as a pandas index, that are features only if an option names them.
    - `used`: the columns that are neither blank nor aside.
    - `counted`: the columns that a numeric position in an option, such as `--target 3`, indexes.
    - `keys`: the counted columns that come from partition folders (`name=value`).
    """

    def __init__(
        self,
        file: str,
        count: int,
        names: Sequence[str] | None,
        blank: Sequence[int] = (),
        aside: Sequence[int] = (),
        categorical: Collection[str] = (),
    ) -> None:
        self.file, self.count, self.blank, self.aside = file, count, list(blank), list(aside)
        self.names, self.categorical = (
            None if names is None else [tidy_name(name) for name in names],
            categorical,
        )
        self.counted = self.used = sorted(set(range(count)).difference(blank, aside))
        self.keys: list[int] = []
        self._places = defaultdict(list)
        for i, name in enumerate(self.names or ()):
            self._places[name_key(name)].append(i)

    def is_like(self, other: "Header") -> bool:
        """Whether another file's header describes exactly the same columns."""
        own, theirs = ((h.count, h.names, h.blank, h.aside, h.categorical) for h in (self, other))
        return own == theirs

    def for_file(self, file: str) -> "Header":
        """A shallow copy for another file with the same columns, which shares this header's lists."""
        header = copy.copy(self)
        header.file = file
        return header

    def name(self, i: int) -> str:
        return f"x{i}" if self.names is None else self.names[i]

    def describe(self, i: int) -> str:
        return f"column {self.names[i]!r}" if self.names and self.names[i] else f"column {i}"

    def named(self, name: str) -> int | None:
        """The position of the column with this name, or None. An ambiguous name raises an error.

        An exact match is preferred to one that differs in letter case.
        """
        places = self._places.get(name_key(name), [])
        exact = [i for i in places if self.name(i) == tidy_name(name)]
        if len(exact or places) > 1:
            raise DpolyError(f"{self.file} has {len(places)} columns named {name!r}. Rename all but one.")
        return next(iter(exact or places), None)

    def find(self, column: str) -> int:
        """The position of the column that an option gives, by name or else as a number (0 is first, -1 is last)."""
        if (place := self.named(column)) is not None:
            return place
        if re.fullmatch(r"-?\d{1,9}", column.strip()) and -len(self.counted) <= int(column) < len(
            self.counted
        ):
            if int(column) < 0 and self.keys:
                raise DpolyError(
                    f"The position {column} is ambiguous, since the folders of {self.file} add columns after its own "
                    f"{len(self.counted) - len(self.keys)}. Give a name, or a position from 0."
                )
            return self.counted[int(column)]
        raise DpolyError(f"{self.file} has no column {column!r}. {self.listing()}")

    def listing(self) -> str:
        """A sentence for error messages that lists the file's columns."""
        if self.names is None:
            return f"Its columns have no names: give a position from 0 to {len(self.used) - 1}, or -1 for the last."
        more = f" and {self.count - 12} more" if self.count > 12 else ""
        return f"Its columns are {', '.join(map(repr, self.names[:12]))}{more}."


@dataclass(frozen=True)
class Roles:
    """The positions of a file's feature columns, and in `others` the positions for each role in `ROLES`."""

    features: list[int]
    others: dict[str, list[int]]

    def layout(self, header: Header) -> dict[str, Any]:
        """The entries for `Schema.reading` that record the name and position of each non-feature column.

        They let a later file be read with the same roles without repeating the options.
        """
        place = {column: i for i, column in enumerate(header.used)}
        found = {
            role: [{"position": place.get(i), "name": header.names and header.names[i]} for i in columns]
            for role, columns in self.others.items()
        }
        return {
            "layout": {"count": len(place), **found},
            "header": header.names is not None,
            **self.id(header),
        }

    def id(self, header: Header) -> dict[str, str]:
        """The entry for `Schema.reading` that names the id column, or an empty dict if there is no id column."""
        if not self.others["id"]:
            return {}
        return {"id": header.names and header.names[self.others["id"][0]] or "id"}


def assign(header: Header, request: Request) -> Roles:
    """Gives each column a role from the options, or else from the earlier schema `request.like`.

    Without an earlier schema, the remaining columns are features. With one, the features are that schema's
    columns.
    """
    like, options, others = request.like, request.options, {}
    for role in ROLES:
        value = getattr(options, role)
        others[role] = [
            header.find(column) for column in ([value] if isinstance(value, str) else value or ())
        ]
    given = [(role, i) for role in ("target", "weight", "exposure", "drop") for i in others[role]]
    if len({i for _, i in given}) < len(given):
        raise DpolyError(
            "A column is named twice among --target, --weight, --exposure and --drop. Give it one role."
        )
    by_name = like is not None and like.is_named and header.names is not None
    if like is not None:
        for role, columns in _inherit(header, request, by_name).items():
            others[role] = others[role] or columns
    for role in ["target", *["exposure"] * bool(like and like.has_exposure)] if request.labelled else ():
        if not others[role]:
            remedy = " (`dpoly import --no-target` takes a file with none)" * (role == "target")
            raise DpolyError(
                f"Which column of {header.file} is the {role}? Give --{role}{remedy}. {header.listing()}"
            )

    taken = {i for columns in others.values() for i in columns}
    declared = set(map(header.find, (*options.text, *options.date, *options.tags, *options.hash)))
    features = [i for i in sorted(declared.intersection(header.aside).union(header.used)) if i not in taken]
    if options.features:
        if by_name:
            raise DpolyError("--features is settled by the data that was trained on. Leave it out.")
        chosen = list(dict.fromkeys(map(header.find, options.features)))
        for role, i in (pair for pair in given if pair[1] in chosen):
            raise DpolyError(
                f"The {header.describe(i)} is in both --features and --{role}. Give it one role."
            )
        features, others["drop"] = chosen, others["drop"] + sorted(set(features).difference(chosen))
    if like is None:
        _check_names(header, features)
        return Roles(features, others)
    met = (name for role in ROLES for name in like.names_in_role(role))
    earlier = {header.named(name) for name in met if name} if by_name else set()
    new = [i for i in features if i not in earlier and header.name(i)] if request.extends and by_name else []
    others["drop"] += [i for i in features if i in earlier] * request.extends
    try:
        features = places_of(like, header.names, True) or features
    except DpolyError as error:
        raise DpolyError(f"{str(error).replace('The data', header.file, 1)} {header.listing()}") from None
    for role, i in (pair for pair in given if pair[1] in features):
        raise DpolyError(f"The {header.describe(i)} is a feature of the model, so it cannot go to --{role}.")
    return Roles(features + [i for i in new if i not in features], others)


def _inherit(header: Header, request: Request, by_name: bool) -> dict[str, list[int]]:
    """Finds the columns that had a role, such as target or weight, in the files that `request.like` came from.

    Returns their positions by role. They are matched by name if `by_name` is true. Otherwise they are matched
    by position, which requires the same number of columns as before, with or without the target.
    """
    assert request.like is not None
    layout = request.like.reading.get("layout") or {
        "target": [{"name": n} for n in request.like.targets or ()]
    }
    roles = {role: layout.get(role, []) for role in ROLES}
    if by_name:
        found = {role: [header.named(c["name"] or "") for c in columns] for role, columns in roles.items()}
        return {
            role: [i for i in places if i is not None] for role, places in found.items() if None not in places
        }
    roles = {role: [c for c in columns if c.get("position") is not None] for role, columns in roles.items()}
    absent = [column["position"] for column in roles["target"]] if "count" in layout else []
    if request.options.drop or request.options.features or "count" not in layout:
        return {}
    counts = {layout["count"], layout["count"] - len(absent)}
    used, own = header.used, [i for i in header.used if i not in header.keys]
    if header.keys and len(own) in counts:
        if len(used) not in counts or request.labelled and len(own) == layout["count"]:
            used = own
        elif not (request.labelled or request.options.target):
            raise DpolyError(
                f"The columns are matched by position, and {header.file} may either have a target, or have a folder "
                f"that is no feature. Give --target, or --drop {len(own)} to leave the folder's column out."
            )
    if len(used) not in counts:
        return {}
    if layout["count"] == len(used):
        absent = []
    else:
        del roles["target"]
    placed = {
        role: [used[c["position"] - sum(p < c["position"] for p in absent)] for c in columns]
        for role, columns in roles.items()
    }
    return placed | {"drop": placed["drop"] + header.keys * (used is own)}


def _check_names(header: Header, features: list[int]) -> None:
    """Refuses a file without features, and a feature whose name is empty or repeated."""
    if not features:
        raise DpolyError(
            f"{header.file} has no column left for features. {header.listing()} If they should be more, "
            "give --separator."
        )
    for i in features if header.names else ():
        if not header.name(i):
            raise DpolyError(
                f"Column {i} of {header.file} has no name. If it only numbers the rows, pass "
                f"--drop {header.used.index(i)}; if not, name it. If that line is a title, give --skip-lines."
            )
        header.named(header.name(i))
