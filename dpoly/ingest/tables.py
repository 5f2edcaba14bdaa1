"""Turns the files of a table into a `Stream` of numeric rows.

First every file is opened and sampled, to infer the kind of each column. If some columns are categorical, one
pass over all rows then counts their values. The rows themselves are parsed later, when the stream is read.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

from dpoly.columns.base import FIT_HINTS, Column, Hints
from dpoly.columns.categorical import Categorical
from dpoly.columns.date import Date
from dpoly.columns.hashed import BUCKETS, Hashed
from dpoly.columns.infer import infer, kind_of
from dpoly.columns.number import Number
from dpoly.columns.profile import Profile, added
from dpoly.columns.tags import SEPARATOR, Tags
from dpoly.columns.vector import Vector, is_float32_vector
from dpoly.engine.local import LocalBackend
from dpoly.engine.share import count_progress
from dpoly.errors import DpolyError
from dpoly.ingest.catalog import Catalog
from dpoly.ingest.cells import RowPlan
from dpoly.ingest.labels import holds_labels, labels_of
from dpoly.ingest.segments import segments_of
from dpoly.models.schema import Schema
from dpoly.readers.roles import Roles, assign
from dpoly.readers.stream import Request, Section, Stream
from dpoly.readers.table import Cells, Slice, Tables
from dpoly.store.ids import id_reading

# The columns whose values must be counted: position -> (name, separator between tags, or None if not tags).
Counted = dict[int, tuple[str, str | None]]


def read_tables(request: Request, tables: Tables) -> Stream:
    """Assigns the columns' roles, infers their kinds, and returns the stream that reads the rows."""
    catalog, options = Catalog(tables), request.options
    roles, header, profiles = (
        catalog.settled(assign(catalog.header, request), request),
        catalog.header,
        catalog.profiles,
    )
    others = {role: places for role, places in roles.others.items() if places and role != "drop"}
    if request.like is not None and not request.labelled:
        others = {role: places for role, places in others.items() if role == "id"}
    catalog.sample_values([*roles.features, *(i for places in others.values() for i in places)])
    hints, like = _hints(catalog, roles, request), _earlier_columns(catalog, roles, request)
    texts = {role for role, places in others.items() if holds_labels(catalog, role, places, request)}
    amounts = [i for role in others.keys() - texts for i in others[role] if i not in hints]
    for i in amounts:
        hints[i] = request.hints()
        like[i] = Number(
            header.name(i),
            hints[i].missing,
            decimal=request.like.reading.get("decimal") if request.like else None,
        )

    counted = {i: (header.name(i), _separator(profiles[i], hints[i], like[i])) for i in hints}
    counted = {
        i: each
        for i, each in counted.items()
        if _needs_counts(each[0], profiles[i], hints[i], like[i], request)
    }
    if finds_labels := "target" in texts and request.like is None:
        counted[others["target"][0]] = header.name(others["target"][0]), None
    _count(catalog, counted, request, others["target"][0] if finds_labels else None)

    inferred = [i for i in hints if not (request.for_model and like[i] and like[i].is_coded)]  # type: ignore[union-attr]
    arguments: Any = ([each[i] for i in inferred] for each in (profiles, hints, like))
    columns: dict[int, Any] = like | dict(
        zip(inferred, infer(list(map(header.name, inferred)), *arguments), strict=True)
    )
    schema = _schema(catalog, roles, request, [columns[i] for i in roles.features], tables.reading)
    reading: dict[str, Any] = (
        {"labels": labels_of(catalog, others["target"][0], request)} if finds_labels else {}
    )
    if amounts and columns[amounts[0]].decimal:
        reading["decimal"] = columns[amounts[0]].decimal
    schema = replace(schema, reading=schema.reading | reading)

    plan = RowPlan.of(catalog, roles.features, others, texts, columns, request)
    width = sum(1 if column.is_sparse else column.slots for column in schema.all_columns)
    sections = [
        Section(partial(plan.parts, each), None if options.skip_missing_target else each.rows, each.nbytes)
        for each in catalog.slices(width)
    ]
    exact = all(
        not columns[i].width or columns[i].is_coded or is_float32_vector(profiles[i]) for i in roles.features
    )
    return Stream(schema, sections, exact)


def _hints(catalog: Catalog, roles: Roles, request: Request) -> dict[int, Hints]:
    """The parsing options of each feature column, including any kind set by --text, --date, --tags or --hash."""
    options = request.options
    text, dates, tags, hashed = (
        set(map(catalog.header.find, names))
        for names in (options.text, options.date, options.tags, options.hash)
    )
    if (dates | tags | hashed) - set(roles.features) or dates & (text | tags | hashed):
        raise DpolyError("A column that --date, --tags or --hash names has another role too. Give it one.")
    if options.tag_separator and not tags or options.hash_buckets and not hashed:
        raise DpolyError("--tag-separator needs columns in --tags, and --hash-buckets needs them in --hash.")
    named = ((tags, Tags), (hashed, Hashed), (dates, Date), (text, Categorical))
    return {
        i: replace(
            request.hints(),
            kind=next((kind.kind for places, kind in named if i in places), None),
            buckets=options.hash_buckets or BUCKETS if i in hashed else None,
        )
        for i in roles.features
    }


def _earlier_columns(catalog: Catalog, roles: Roles, request: Request) -> dict[int, Column | None]:
    """Maps each feature's position to its column in the schema `request.like`, or to None to infer it afresh.

    For a model that was trained on a plain matrix, vector columns may supply several of its inputs each,
    provided that the total width matches.
    """
    like, found = request.like, dict[int, Any].fromkeys(roles.features)
    if like is None:
        return found
    sizes = [catalog.profiles[i].size or 1 for i in roles.features]
    if (
        like.is_plain
        and not like.is_named
        and sum(sizes) == like.width
        and max(sizes) > 1
        and not like.has_vectors
    ):
        return {
            i: None if size > 1 else Number(catalog.header.name(i))
            for i, size in zip(found, sizes, strict=True)
        }
    if len(found) != len(like.all_columns) and not (
        request.extends and like.is_named and catalog.header.names
    ):
        raise DpolyError(
            f"The model takes {len(like.all_columns)} columns, and {catalog.header.file} has {sum(sizes)} beside any "
            "target. They cannot be matched by name. Leave out others with --drop, or name them in --features."
        )
    return found | {
        i: None
        if not request.for_model and _has_changed(column, catalog.profiles[i], request.hints())
        else column
        for i, column in zip(found, like.all_columns, strict=False)
    }


def _has_changed(column: Column, profile: Profile, hints: Hints) -> bool:
    """Whether a formerly numeric column must be inferred again, so that a new store does not lose its values.

    That is the case if all its earlier values were missing, or if the new values look categorical.
    """
    return isinstance(column, Number) and (column.empty or kind_of(profile, hints) is Categorical)


def _separator(profile: Profile, hints: Hints, like: Column | None) -> str | None:
    """The separator between a column's tags, or None if it is not a column of tags."""
    if like is not None:
        return like.separator if isinstance(like, Tags) else None
    return hints.separator or SEPARATOR if hints.kind == Tags.kind else None


def _needs_counts(name: str, profile: Profile, hints: Hints, like: Column | None, request: Request) -> bool:
    """Whether the column's values must be counted over all rows.

    They must if it needs a vocabulary of categories, or if an earlier attempt at the import found that its
    first rows were not representative (its name is then in `request.wrong_guesses`).
    """
    if like is not None:
        has_vocabulary = isinstance(getattr(like, "tag", like), Categorical) and not request.for_model
        return has_vocabulary or like.name in request.wrong_guesses
    kind = kind_of(profile, hints)
    return (
        kind in (Categorical, Tags)
        and not hints.buckets
        or name in request.wrong_guesses
        and kind is not Vector
    )


def _count(catalog: Catalog, counted: Counted, request: Request, target: int | None) -> None:
    """Reads all rows once, and stores the value counts of the `counted` columns in the catalog's profiles.

    `target` is the position of a text target, if there is one. The pass stops with an error as soon as that
    column has too many classes.
    """
    if not counted:
        return
    slices, totals = catalog.slices(len(counted)), {i: Profile() for i in counted}
    if request.cluster is not None and len(segments := segments_of(slices, request.cluster)) > 1:
        results = request.cluster.map(partial(_count_segment, counted), zip(segments))
    else:
        results = LocalBackend().map(partial(_count_part, counted), zip(_parts(slices, counted)))
    for found in results:
        for i, more in zip(counted, found, strict=True):
            # Counting stops for a column that has exceeded the limit on distinct values, because it will
            # become an identifier or be refused. With --max-categories it continues, to find the most
            # frequent values.
            if not totals[i].texts.forgotten or request.options.max_categories:
                totals[i] += more
            catalog.profiles[i].texts = totals[i].texts
        if target is not None:
            labels_of(catalog, target, request, only_check=True)


def _parts(slices: Sequence[Slice], counted: Counted) -> Iterator[Callable[[], Cells]]:
    return (part for each in slices for part in each.read([], list(counted)))


def _count_segment(counted: Counted, slices: list[Slice]) -> list[Profile]:
    return reduce(
        added, map(partial(_count_part, counted), _parts(slices, counted)), [Profile() for _ in counted]
    )


def _count_part(counted: Counted, part: Callable[[], Cells]) -> list[Profile]:
    arrays = part().columns
    count_progress()
    return [Profile.of(arrays[i], name, True, separator) for i, (name, separator) in counted.items()]


def _schema(
    catalog: Catalog, roles: Roles, request: Request, columns: list[Column], more: dict[str, Any]
) -> Schema:
    """Builds the schema of the feature `columns`.

    Its `reading` records how to find each role's columns in later files, the options that a later fit applies
    (such as --min-count), and the reader's extra facts `more`.
    """
    header, like, targets = catalog.header, request.like, roles.others["target"]
    if like is None:
        choices = {name: getattr(request.options, name) for name in ("missing", *FIT_HINTS)}
        if choices["min_count"] and not any(column.is_coded for column in columns):
            raise DpolyError("--min-count is for text columns, and the data has none. Name them in --text.")
        reading = roles.layout(header) | choices
        reading |= (
            {"categorical_target": True}
            if len(targets) == 1 and catalog.profiles[targets[0]].categorical
            else {}
        )
        schema = Schema.of(columns, tuple(map(header.name, targets)) or None, reading)
    else:
        schema = like.with_columns(columns)
        if request.extends and like.is_named and header.names:
            schema = replace(schema, reading=schema.reading | roles.layout(header))
    reading = {key: value for key, value in schema.reading.items() if key != "id_type"} | roles.id(header)
    names = {column.name for column in columns}
    reading |= {
        key: {name: each for name, each in by_name.items() if name in names} for key, by_name in more.items()
    }
    for profile in (catalog.profiles[i] for i in roles.others["id"]):
        reading |= {} if profile.separator else id_reading(profile.types)
    return replace(schema, reading=reading)
