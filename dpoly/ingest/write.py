"""Writes a stream of rows to a store, and optionally holds out a fraction of them in a test store."""

import itertools
import operator
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import numpy as np
import scipy.sparse

from dpoly.columns.date import Date
from dpoly.columns.number import Number
from dpoly.columns.vector import Vector
from dpoly.engine.local import LocalBackend
from dpoly.errors import DpolyError, Misjudged
from dpoly.files import Location
from dpoly.geco.plan import FLOAT64_CELLS
from dpoly.geco.steps.precision import harmed_columns
from dpoly.ingest.holdout import Splitter
from dpoly.ingest.segments import all_workers_pass, segments_of
from dpoly.ingest.sinks import PRECISION, Extent, Sink, Storing, Totals, write_parts
from dpoly.ingest.spread import segment_timeline, write_on_cluster
from dpoly.models.schema import MAX_WIDTH, Schema
from dpoly.prepass.copies import may_have_copies
from dpoly.readers.stream import Request, Rows, Stream
from dpoly.sources.rows import loses_digits, stacked
from dpoly.sources.timeline import Clock, Latest
from dpoly.store.drafts import Appender, Draft, create_stores
from dpoly.store.placing import is_open
from dpoly.store.rounded import round_features


@dataclass(frozen=True)
class Destination:
    """The destination of an import and its storage options. (This is not the prediction target.)

    With `dtype=None`, an array keeps the dtype that it has in its file, and the importer chooses float32 or
    float64 for parsed numbers. `time` names a column of times: the test rows are then the latest rows by that
    column, as are the validation rows of a later fit.
    """

    store: Location
    test: Location | None = None
    test_fraction: float = 0.2
    seed: int = 0
    time: str | None = None
    dtype: str | None = None
    overwrite: bool = False
    threads: int | None = None
    # If true, no target is stored, even if the files have one.
    no_target: bool = False


def write_stream(
    stream: Stream, request: Request, target: Destination, progress: Callable[[int], None]
) -> dict[str, Any]:
    """Writes the stream to `target.store` and any test store, and returns a summary of the import.

    `progress` is called with the number of rows that have been read so far.
    """
    schema, rounded, cluster = stream.schema, target.dtype == "int8", request.cluster
    if clock := None if target.time is None else Clock.of(schema, target.time):
        schema = replace(schema, reading=schema.reading | {"time": clock.name})
    storing = Storing(bool(request.options.impute), rounded, target.no_target)
    parts = (part for section in stream.sections for part in section.parts(stream.schema))
    with ExitStack() as stack:
        checked: Any = LocalBackend(target.threads).map(partial(storing.checked, schema), zip(parts))
        stack.callback(checked.close)
        head, is_whole = _first_rows(checked)
        storing = _with_dtype(
            storing,
            stream,
            head,
            is_whole or PRECISION in request.wrong_guesses,
            None if rounded else target.dtype,
        )
        latest = _latest(stream, request, storing, clock, target) if clock and target.test else None
        by_content = bool(target.test) and not latest and _has_copies(head, is_whole)
        splitter = Splitter(target.test_fraction, target.seed, by_content, latest)
        locations = [target.store, *filter(None, [target.test])]
        drafts = stack.enter_context(create_stores(locations, target.overwrite))
        for draft in drafts:
            draft.schema = schema
        segments = segments_of(stream.sections, cluster) if cluster else []
        if (
            cluster
            and len(segments) > 1
            and all_workers_pass(cluster, _cannot_write, [draft.url for draft in drafts])
        ):
            checked.close()
            totals = write_on_cluster(cluster, segments, schema, head[0], storing, drafts, splitter, progress)
        else:
            totals = _write_locally(itertools.chain(head, checked), storing, drafts, splitter, progress)
        if storing.guessed and not _float32_holds(schema, totals.low, totals.high):
            raise Misjudged("Some column loses digits in float32. Pass --dtype float64.", PRECISION)
        if not all(extent.rows for extent in totals.extents):
            raise DpolyError(
                "One side of the split has no rows: there are too few rows or groups. Change --test-fraction."
            )
        schema = _settled(schema, totals, storing.impute)
        for draft, extent in zip(drafts, totals.extents, strict=True):
            shift = 0 if stream.schema.width else schema.reading["index_base"]
            _finish(draft, schema, extent, shift)
        damages = [round_features(draft) for draft in drafts] if rounded else [None]
    if damages[0] and (harmed := harmed_columns(damages[0], lambda i: schema.column_at(i).name)):
        totals.warnings.append(f"{harmed} Import without --dtype int8 to keep their values.")
    for warning in totals.warnings:
        warnings.warn(warning, stacklevel=1)
    return _summary(schema, totals, storing.impute)


def _latest(stream: Stream, request: Request, storing: Storing, clock: Clock, target: Destination) -> Latest:
    """Determines the most recent rows (or groups), which form the test set. This takes an extra pass."""
    backend = request.cluster or LocalBackend(target.threads)
    schema = backend.share(stream.schema)
    inputs = ((schema, segment) for segment in segments_of(stream.sections, backend))
    timelines = itertools.chain.from_iterable(backend.map(partial(segment_timeline, storing, clock), inputs))
    return reduce(operator.add, timelines).latest(clock, target.test_fraction)


def _cannot_write(drafts: list[str]) -> str | None:
    """Runs on a worker. Returns a message if it cannot see one of the unfinished stores, and otherwise None."""
    return next(
        (f"cannot see {draft.rpartition('.partial-')[0]}." for draft in drafts if not is_open(draft)), None
    )


def _write_locally(
    parts: Iterator[Rows],
    storing: Storing,
    drafts: list[Draft],
    splitter: Splitter,
    progress: Callable[[int], None],
) -> Totals:
    """Appends all rows to the unfinished stores `drafts` in this process, without a cluster."""
    arrays: dict[tuple[Draft, str], Appender] = {}

    def sink(draft: Draft) -> Sink:
        return Sink(
            lambda name, values: arrays.setdefault((draft, name), Appender(draft, name)).append(values),
            storing.dtype,
        )

    totals = write_parts(parts, storing, list(map(sink, drafts)), splitter, progress)
    for array in arrays.values():
        array.close()
    return totals


def _first_rows(parts: Iterator[Rows]) -> tuple[list[Rows], bool]:
    """Reads batches until they hold more than `FLOAT64_CELLS` values, the size above which float32 may be used.

    Returns those batches, with empty ones moved to the end, and whether they are the whole data set.
    """
    head, cells = [], 0
    for rows in parts:
        head.append(rows)
        if (cells := cells + rows.X.size) > FLOAT64_CELLS:
            break
    if not any(rows.X.shape[0] for rows in head):
        raise DpolyError("The data has no rows.")
    return sorted(head, key=lambda rows: not rows.X.shape[0]), cells <= FLOAT64_CELLS


def _with_dtype(
    storing: Storing, stream: Stream, head: list[Rows], keeps_digits: bool, asked: str | None
) -> Storing:
    """Returns `storing` with the dtype in which the features will be stored.

    The dtype that the user `asked` for comes first. Sparse rows and a file's own arrays keep their dtype.
    Parsed numbers are float64 if `keeps_digits` is true. Otherwise they are float32 if that is precise enough
    for the first rows `head`; this is marked as a guess, to be checked against all rows.
    """
    if asked or stream.exact or scipy.sparse.issparse(head[0].X):
        return replace(storing, dtype=np.dtype(asked or head[0].X.dtype))
    if keeps_digits:
        return storing
    low, high = (
        extreme.reduce([extreme.reduce(r.X) for r in head if len(r.X)]) for extreme in (np.fmin, np.fmax)
    )
    return (
        replace(storing, dtype=np.dtype(np.float32), guessed=True)
        if _float32_holds(stream.schema, low, high)
        else storing
    )


def _float32_holds(schema: Schema, low: Any, high: Any) -> bool:
    """Whether float32 is precise enough for all columns, given the lowest and highest value of each.

    A numeric column fails if its magnitude is extreme, or is large compared with its range. Any column fails
    if it exceeds 2^24, beyond which float32 cannot hold every integer, such as a category code or a count of
    days.
    """
    is_measured = np.repeat([c.is_plain for c in schema.all_columns], [c.slots for c in schema.all_columns])
    return not (loses_digits(low, high) & (low < high) & is_measured | (np.maximum(-low, high) > 2**24)).any()


def _has_copies(head: list[Rows], is_whole: bool) -> bool:
    """Whether the first rows suggest duplicates, which must then stay on one side of the train/test split.

    It is false if the data has groups, because the groups then decide the split.
    """
    parts = [rows for rows in head if rows.X.shape[0]]
    if "group" in parts[0].values:
        return False
    width = max(rows.X.shape[1] for rows in parts)
    # A libsvm batch is only as wide as its highest index, so narrower batches are padded before stacking.
    for rows in (rows for rows in parts if rows.X.shape[1] < width):
        rows.X.resize(rows.X.shape[0], width)
    y = np.concatenate([rows.values["y"] for rows in parts]) if "y" in parts[0].values else None
    return may_have_copies(stacked([rows.X for rows in parts]), y, is_whole)


def _finish(draft: Draft, schema: Schema, extent: Extent, shift: int) -> None:
    """Completes a store with what is known only after all rows have been written.

    It saves the final schema and the shape of a sparse X, subtracts the index base `shift` from the sparse
    indices, and converts y, group and id from floats to int64 if they hold only whole numbers.
    """
    draft.schema = schema
    if "X/data" in draft.group:
        draft.group["X"].attrs.update(encoding="csr", shape=[extent.rows, schema.width])
        if shift:
            draft.rewrite("X/indices", lambda indices: indices - shift)
    for name in {"y", "group", "id"} - extent.fractional:
        if name in draft.group and draft.group[name].dtype.kind == "f":  # type: ignore[union-attr]
            draft.retype(name, np.int64)


def _summary(schema: Schema, totals: Totals, impute: bool) -> dict[str, Any]:
    columns, gaps = schema.columns or (), Counter[str]()
    for place, count in sorted(totals.gaps.items()):
        gaps |= {schema.column_at(place).name: count}
    return {
        "rows": totals.extents[0].rows,
        "test_rows": totals.extents[1].rows if totals.extents[1:] else None,
        "features": schema.n_features,
        "one_hot": {c.name: c.width for c in columns if c.is_coded} or None,
        "dates": [c.name for c in columns if isinstance(c, Date)] or None,
        "vectors": {c.name: c.size for c in columns if isinstance(c, Vector)} or None,
        "imputed_values": gaps.total() if impute and gaps else None,
        "gaps": None if impute else dict(gaps) or None,
        "unseen_values": dict(totals.unseen) or None,
        "skipped_rows": totals.skipped or None,
    }


def _settled(schema: Schema, totals: Totals, impute: bool) -> Schema:
    """The final schema, updated with what the whole data has shown.

    A numeric column in which every value was missing is marked as `empty`. For libsvm data of unknown width,
    the width follows from the highest index. Unless the index base was given, it is 1, or 0 if the index 0
    occurs.
    """
    schema = replace(schema, reading=schema.reading | {"impute": True}) if impute else schema
    if empty := {schema.column_at(place) for place, count in totals.gaps.items() if count == totals.rows}:
        columns = (
            replace(c, empty=True) if isinstance(c, Number) and c in empty else c for c in schema.all_columns
        )
        schema = schema.with_columns(list(columns)) if schema.columns else schema
    if schema.width:
        return schema
    base = schema.reading["index_base"]
    base = min(extent.lowest_index for extent in totals.extents) if base is None else base
    width = max(extent.highest_index for extent in totals.extents) + 1 - base
    if not 0 < width <= MAX_WIDTH:
        raise DpolyError(
            f"The indices give {max(width, 0):,} features, and dpoly takes from 1 to {MAX_WIDTH:,}. Renumber them."
        )
    return replace(schema, width=width, reading={**schema.reading, "index_base": base})
