"""Match the columns named in a fit's constraints to the data's columns, and refuse constraints that cannot hold.

A constraint makes a column's effect monotone, cuts a column into bands with a constant effect in each, or
lists the groups of columns that may interact.
"""

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from dpoly.columns.base import Column
from dpoly.columns.number import Number
from dpoly.columns.offset import Offset
from dpoly.columns.time_of_day import TimeOfDay
from dpoly.errors import DpolyError
from dpoly.geco.settings import Settings
from dpoly.models.schema import Schema
from dpoly.sources.matching import named_column


def with_constraints(settings: Settings, schema: Schema) -> Settings:
    """Return the settings with each constraint's columns given by their names in the schema.

    Constraints also imply other settings: a constrained fit has curves, and no product layers.
    """
    if not settings.is_constrained and settings.monotonic_cst is None:
        return settings
    signs = _signs(settings, schema)
    if not settings.is_constrained:
        return replace(settings, monotonic_cst=None)
    bands, groups = _by_name(schema, settings.bands or {}, "banded column", Number), None
    free = [each for each in schema.all_columns if each.width and each.name not in signs]
    if (allowed := settings.allowed_groups) is not None:
        groups = [
            list(dict.fromkeys(_column(schema, each, "paired column").name for each in group))
            for group in allowed
        ]
        _check_groups(groups, allowed, signs)
    elif signs and sum(1 if each.is_coded else each.width for each in free) < 2:
        if settings.n_neurons not in ("auto", 0):
            raise DpolyError(
                "Monotone columns are in no pair, and no two other columns are left, so the model has no neurons. "
                "Leave their number out."
            )
        groups = []
    return replace(
        settings,
        monotonic_cst=signs or None,
        interaction_cst=groups and [group for group in groups if len(group) > 1],
        bands={name: list(map(float, edges)) for name, edges in bands.items()} or None,
        impute=settings.impute or settings.curves is not True and bool(schema.reading.get("impute")),
        curves=True,
        layers=0,
    )


def _column(schema: Schema, column: Any, role: str, kinds: Any = object) -> Column:
    """Return the column that an option gives by name or position, and refuse one that is not of the allowed `kinds`.

    An offset that is the last column is ignored when positions are counted. `role` is used in error messages.
    """
    is_appended = schema.offset_place == len(schema.all_columns) - 1
    if is_appended and isinstance(column, numbers.Integral):
        schema = schema.with_columns(schema.all_columns[:-1])
    own = schema.all_columns[named_column(schema, column, role)]
    if isinstance(own, Offset):
        raise DpolyError(f"{own.name!r} is the offset, so it cannot also be a {role}.")
    if not isinstance(own, kinds):
        raise DpolyError(f"The {role} {own.name!r} is read as {own}, and must hold numbers.")
    if kinds is not object and (sentinels := getattr(own, "sentinels", ())):
        raise DpolyError(
            f"The earlier model takes {sentinels[0]:g} in {own.name!r} for a gap, which a {role} does not. Fit afresh."
        )
    return own


def _by_name(schema: Schema, given: Mapping[Any, Any], role: str, kinds: Any) -> dict[str, Any]:
    """Return `given` with column names as its keys, and refuse a column that it names twice."""
    found = {_column(schema, column, role, kinds).name: value for column, value in given.items()}
    if len(found) < len(given):
        raise DpolyError(f"One {role} is named twice among {', '.join(map(repr, given))}. Name it once.")
    return found


def _signs(settings: Settings, schema: Schema) -> dict[str, int]:
    """Return the direction of each monotone column by name: 1 for increasing, and -1 for decreasing."""
    signs, count = settings.signs, len(schema.all_columns)
    if settings.monotonic_cst is not None and not hasattr(settings.monotonic_cst, "items"):
        counts = {count, count - (schema.offset_place == count - 1)}
        if len(signs) not in counts:
            raise DpolyError(f"monotonic_cst has {len(signs)} entries, and there are {min(counts)} columns.")
    else:
        for column in signs:
            named_column(schema, column, "monotone column")
    given = {column: sign for column, sign in signs.items() if sign}
    return _by_name(schema, given, "monotone column", Number | TimeOfDay)


def _check_groups(groups: list[list[str]], given: Sequence[Any], signs: Mapping[str, int]) -> None:
    """Refuse a group of interacting columns that repeats a column or contains a monotone column."""
    for group, own in zip(groups, given, strict=True):
        if len(group) < len(own):
            raise DpolyError(f"The pair {list(own)} names one column twice.")
        for name in (name for name in group if name in signs and len(group) > 1):
            raise DpolyError(
                f"{name!r} is monotone, and is also in the pair {group}. A monotone column stands alone, so that no "
                "other column can reverse its effect. Leave out one of the two."
            )
