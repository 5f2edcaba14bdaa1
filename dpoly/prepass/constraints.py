"""Matching the columns that the options of a fit name, and refusing what cannot hold for them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from dpoly.columns.number import Number
from dpoly.columns.offset import Offset
from dpoly.columns.time_of_day import TimeOfDay
from dpoly.columns.vector import Vector
from dpoly.errors import DpolyError
from dpoly.geco.settings import Settings
from dpoly.models.schema import Schema
from dpoly.prepass.columns import MOST_UNNAMED_NUMBERS
from dpoly.sources.joined import converted
from dpoly.sources.matching import named_column
from dpoly.sources.source import Source


def with_constraints(settings: Settings, schema: Schema) -> Settings:
    """The settings with the columns' own names, and with what constraints imply."""
    if not settings.is_constrained:
        return settings
    columns = [column for column in schema.all_columns if not isinstance(column, Offset)]

    def name_of(column: Any, role: str, kinds: Any = object) -> str:
        found = Schema.of(columns, None, schema.reading | {"header": schema.is_named})
        own = columns[named_column(found, column, role)]
        if not isinstance(own, kinds):
            raise DpolyError(f"The {role} {own.name!r} is read as {own}, and must hold numbers.")
        return own.name

    def by_name(given: Mapping[Any, Any], role: str, kinds: Any) -> dict[str, Any]:
        found = {name_of(column, role, kinds): value for column, value in given.items()}
        if len(found) < len(given):
            raise DpolyError(f"One {role} is named twice among {', '.join(map(repr, given))}. Name it once.")
        return found

    signs = settings.monotonic_cst if settings.monotonic_cst is not None else {}
    if not isinstance(signs, Mapping) and len(signs := dict(enumerate(signs))) != len(columns):
        raise DpolyError(f"monotonic_cst has {len(signs)} entries, and there are {len(columns)} columns.")
    signs = by_name(
        {key: int(sign) for key, sign in signs.items() if sign}, "monotone column", Number | TimeOfDay
    )
    bands = by_name(settings.bands or {}, "banded column", Number)
    groups = None
    if (allowed := settings.allowed_groups) is not None:
        groups = [list(dict.fromkeys(name_of(each, "paired column") for each in group)) for group in allowed]
        _check_groups(groups, allowed, signs)
    elif len(signs) >= len(columns) - 1 and signs and settings.n_neurons == "auto":
        groups = []
    return replace(
        settings,
        monotonic_cst=signs or None,
        interaction_cst=groups and [group for group in groups if len(group) > 1],
        bands={name: list(map(float, edges)) for name, edges in bands.items()} or None,
        curves=True,
        layers=0,
    )


def _check_groups(groups: list[list[str]], given: Sequence[Any], signs: Mapping[str, int]) -> None:
    for group, own in zip(groups, given, strict=True):
        if len(group) < len(own):
            raise DpolyError(f"The pair {list(own)} names one column twice.")
        for name in (name for name in group if name in signs and len(group) > 1):
            raise DpolyError(
                f"{name!r} is monotone, and is also in the pair {group}. A monotone column stands alone, so that no "
                "other column can reverse its effect. Leave out one of the two."
            )


def with_offset(source: Source, column: str | int) -> tuple[Source, str]:
    """The source in which that column is the offset, and the column's own name."""
    schema, place = source.schema, named_column(source.schema, column, "offset")
    if not isinstance(
        own := schema.column_at(place) if schema.columns is None else schema.columns[place], Number
    ):
        raise DpolyError(f"The offset {own.name!r} is read as {own}, and must hold numbers.")
    offset = Offset(own.name, own.missing, own.decimal)
    if (
        schema.columns is None
        and place == schema.width - 1
        and (source.sparse or place > MOST_UNNAMED_NUMBERS)
    ):
        columns: list[Any] = [Vector("X", size=place, sparse=source.sparse), offset]
    else:
        columns = [offset if j == place else each for j, each in enumerate(schema.all_columns)]
    if sum(isinstance(each, Offset) for each in columns) > 1:
        raise DpolyError(
            f"The earlier model has another offset than {own.name!r}. Give the same one, or fit afresh."
        )
    return converted(source, schema.with_columns(columns)), own.name
