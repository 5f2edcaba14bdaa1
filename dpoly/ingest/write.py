"""Writing a stream of rows to a store, and perhaps a share of them to a test store."""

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
from dpoly.ingest.holdout import Dealer
from dpoly.ingest.segments import all_can, segments_of
from dpoly.ingest.sinks import PRECISION, Extent, Sink, Storing, Totals, pour
from dpoly.ingest.spread import pour_on_cluster, segment_timeline
from dpoly.models.schema import MAX_WIDTH, Schema
from dpoly.prepass.copies import may_have_copies
from dpoly.readers.stream import Request, Rows, Stream
from dpoly.sources.rows import loses_digits, stacked
from dpoly.sources.timeline import Clock, Latest
from dpoly.store.drafts import Appender, Draft, create_stores
from dpoly.store.placing import is_open
from dpoly.store.rounded import round_features


@dataclass(frozen=True)
class Target:
    """Where the rows go, and how. `dtype` None keeps a file's own type, and for text picks one."""

    store: Location
    test: Location | None = None
    test_fraction: float = 0.2
    seed: int = 0
    time: str | None = (
        None  # The test rows are the latest by this column, and so are a later fit's validation rows.
    )
    dtype: str | None = None
    overwrite: bool = False
    threads: int | None = None
    no_target: bool = False  # If true, a target that the files have is left out.


def write_stream(
    stream: Stream, request: Request, target: Target, progress: Callable[[int], None]
) -> dict[str, Any]:
    """Returns a summary. `progress` is told how many rows have been read."""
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
            storing, stream, head, is_whole or PRECISION in request.doubts, None if rounded else target.dtype
        )
        latest = _latest(stream, request, storing, clock, target) if clock and target.test else None
        by_content = bool(target.test) and not latest and _has_copies(head, is_whole)
        dealer = Dealer(target.test_fraction, target.seed, by_content, latest)
        locations = [target.store, *filter(None, [target.test])]
        drafts = stack.enter_context(create_stores(locations, target.overwrite))
        for draft in drafts:
            draft.schema = schema
        segments = segments_of(stream.sections, cluster) if cluster else []
        if cluster and len(segments) > 1 and all_can(cluster, _cannot_write, [draft.url for draft in drafts]):
            checked.close()
            totals = pour_on_cluster(cluster, segments, schema, head[0], storing, drafts, dealer, progress)
        else:
            totals = _pour_here(itertools.chain(head, checked), storing, drafts, dealer, progress)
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


def _latest(stream: Stream, request: Request, storing: Storing, clock: Clock, target: Target) -> Latest:
    """One more pass over the input, which finds the rows of the test store."""
    backend = request.cluster or LocalBackend(target.threads)
    schema = backend.share(stream.schema)
    inputs = ((schema, segment) for segment in segments_of(stream.sections, backend))
    timelines = itertools.chain.from_iterable(backend.map(partial(segment_timeline, storing, clock), inputs))
    return reduce(operator.add, timelines).latest(clock, target.test_fraction)


def _cannot_write(drafts: list[str]) -> str | None:
    return next(
        (f"cannot see {draft.rpartition('.partial-')[0]}." for draft in drafts if not is_open(draft)), None
    )


def _pour_here(
    parts: Iterator[Rows],
    storing: Storing,
    drafts: list[Draft],
    dealer: Dealer,
    progress: Callable[[int], None],
) -> Totals:
    arrays: dict[tuple[Draft, str], Appender] = {}

    def sink(draft: Draft) -> Sink:
        return Sink(
            lambda name, values: arrays.setdefault((draft, name), Appender(draft, name)).append(values),
            storing.dtype,
        )

    totals = pour(parts, storing, list(map(sink, drafts)), dealer, progress)
    for array in arrays.values():
        array.close()
    return totals


def _first_rows(parts: Iterator[Rows]) -> tuple[list[Rows], bool]:
    """The first parts, up to the size from which numbers may be stored as float32, and whether they are all."""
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
    """Unless it `keeps_digits`, parsed numbers are stored as float32 where a fit would round them to that."""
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
    """Codes, days and seconds are whole numbers, which it holds up to 2^24."""
    is_measured = np.repeat([c.is_plain for c in schema.all_columns], [c.slots for c in schema.all_columns])
    return not (loses_digits(low, high) & (low < high) & is_measured | (np.maximum(-low, high) > 2**24)).any()


def _has_copies(head: list[Rows], is_whole: bool) -> bool:
    parts = [rows for rows in head if rows.X.shape[0]]
    if "group" in parts[0].values:
        return False
    width = max(rows.X.shape[1] for rows in parts)
    for rows in (rows for rows in parts if rows.X.shape[1] < width):  # Sparse rows end at their last index.
        rows.X.resize(rows.X.shape[0], width)
    y = np.concatenate([rows.values["y"] for rows in parts]) if "y" in parts[0].values else None
    return may_have_copies(stacked([rows.X for rows in parts]), y, is_whole)


def _finish(draft: Draft, schema: Schema, extent: Extent, shift: int) -> None:
    """What could be known only at the end: the width, the index base, and whether labels are whole numbers."""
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
    """A column of nothing but gaps has shown no kind. Sparse indices start from 1, unless the files have a 0."""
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
