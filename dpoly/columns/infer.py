"""Infers the kind of each column from its profile. This module also registers the kinds, and saves them as JSON."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from dpoly.columns.base import Column, Hints
from dpoly.columns.categorical import Categorical
from dpoly.columns.date import Date
from dpoly.columns.hashed import Hashed
from dpoly.columns.identifier import Identifier
from dpoly.columns.number import Number
from dpoly.columns.offset import Offset
from dpoly.columns.profile import Profile
from dpoly.columns.tags import Tags
from dpoly.columns.text import is_list
from dpoly.columns.time_of_day import TimeOfDay
from dpoly.columns.vector import Vector
from dpoly.errors import DpolyError

# A column gets the first kind in this list that recognises its profile. `Categorical` recognises every
# profile, so it must be last.
KINDS: list[type[Column]] = [Vector, Tags, Date, TimeOfDay, Number, Hashed, Identifier, Offset, Categorical]


def kind_of(profile: Profile, hints: Hints) -> type[Column]:
    """The column class for a profile: the kind that the hints give, or else the first that recognises it."""
    if hints.kind in (Categorical.kind, Hashed.kind) and any(map(is_list, profile.types)):
        return Tags
    return (
        _named(hints.kind) if hints.kind else next(kind for kind in KINDS if kind.recognises(profile, hints))
    )


def infer(
    names: Sequence[str],
    profiles: Sequence[Profile],
    hints: Sequence[Hints],
    like: Sequence[Column | None] = (),
) -> list[Column]:
    """Builds the `Column` for each name, profile and hints of a table.

    Where `like` has an earlier column, its kind is kept, and so are its conventions (such as the decimal
    mark) unless the new data shows others. A convention that some columns prove and none contradicts is
    offered to all columns.
    """
    earlier = like or [None] * len(names)
    kinds = [
        type(column) if column else kind_of(profile, own)
        for column, profile, own in zip(earlier, profiles, hints, strict=True)
    ]
    proven = {
        pair for i, kind in enumerate(kinds) for pair in kind.conventions(profiles[i], hints[i]).items()
    }
    shown = {key: value for key, value in proven if sum(key == other for other, _ in proven) == 1}
    return [
        column.following(profile, replace(own, shown=shown))
        if column
        else kind.of(name, profile, replace(own, shown=shown))
        for name, kind, column, profile, own in zip(names, kinds, earlier, profiles, hints, strict=True)
    ]


def to_json(column: Column) -> dict[str, Any]:
    saved = {
        key: to_json(value) if isinstance(value, Column) else value for key, value in column.saved().items()
    }
    return {"kind": column.kind, **saved}


def from_json(data: dict[str, Any]) -> Column:
    def restored(value: Any) -> Any:
        return (
            from_json(value)
            if isinstance(value, dict)
            else tuple(value)
            if isinstance(value, list)
            else value
        )

    return _named(data["kind"])(**{key: restored(value) for key, value in data.items() if key != "kind"})


def _named(name: str) -> type[Column]:
    for kind in (kind for kind in KINDS if kind.kind == name):
        return kind
    raise DpolyError(
        f"This dpoly has no kind of column named {name!r}. Register it in dpoly.columns.infer.KINDS."
    )
