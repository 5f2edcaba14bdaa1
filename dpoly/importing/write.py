"""Writing a stream of rows to a store, and perhaps a share of them to a test store."""

import itertools
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.sparse

from dpoly.data.blocks import loses_digits
from dpoly.data.drafts import Appender, Draft, create_store
from dpoly.data.placing import is_open
from dpoly.data.rounded import round_features
from dpoly.encoding.vocabulary import MAX_WIDTH
from dpoly.engine.local import LocalBackend
from dpoly.errors import DpolyError
from dpoly.files import Location
from dpoly.geco.plan import FLOAT64_CELLS
from dpoly.geco.steps.precision import harmed_columns
from dpoly.importing.holdout import Dealer
from dpoly.importing.segments import all_can, segments_of
from dpoly.importing.sinks import PRECISION, Extent, Sink, Storing, Totals, pour
from dpoly.importing.spread import pour_on_cluster
from dpoly.importing.stream import Misjudged, Request, Rows, Stream
from dpoly.models.schema import Schema


@dataclass(frozen=True)
class Target:
    """Where the rows go, and how. `dtype` None keeps a file's own type, and for text picks one."""

    store: Location
    test: Location | None = None
    test_fraction: float = 0.2
    seed: int = 0
    dtype: str | None = None
    overwrite: bool = False
    threads: int | None = None
    no_target: bool = False  # If true, a target that the files have is left out.


def write_stream(
    stream: Stream, request: Request, target: Target, progress: Callable[[int], None]
) -> dict[str, Any]:
    """Returns a summary. `progress` is told how many rows have been read."""
    schema, rounded, cluster = stream.schema, target.dtype == "int8", request.cluster
    storing = Storing(bool(request.options.impute), request.keep_gaps, rounded, target.no_target)
    parts = (part for section in stream.sections for part in section.parts(stream.schema))
    dealer = Dealer(target.test_fraction, target.seed)
    with ExitStack() as stack:
        checked: Any = LocalBackend(target.threads).map(storing.checker(schema), zip(parts))
        stack.callback(checked.close)
        storing, head = _with_dtype(
            storing, checked, stream.exact, None if rounded else target.dtype, request
        )
        drafts = [
            stack.enter_context(create_store(each, target.overwrite))
            for each in filter(None, (target.store, target.test))
        ]
        segments = segments_of(stream.sections, cluster) if cluster else []
        if cluster and len(segments) > 1 and all_can(cluster, _cannot_write, [draft.url for draft in drafts]):
            checked.close()
            example = next(rows for rows in head if rows.X.shape[0])
            totals = pour_on_cluster(cluster, segments, schema, example, storing, drafts, dealer, progress)
        else:
            totals = _pour_here(itertools.chain(head, checked), storing, drafts, dealer, progress)
        if storing.guessed and not _float32_holds(totals.low, totals.high):
            raise Misjudged("Some column loses digits in float32. Pass --dtype float64.", PRECISION)
        if not all(extent.rows for extent in totals.extents):
            raise DpolyError(
                "One side of the split has no rows: there are too few rows or groups. Change --test-fraction."
            )
        schema = _with_fills(_settled(schema, totals.extents), totals, storing.impute)
        for draft, extent in zip(drafts, totals.extents, strict=True):
            shift = 0 if stream.schema.width else schema.reading["index_base"]
            _finish(draft, schema, extent, np.any(totals.gaps), shift)
        damages = [round_features(draft) for draft in drafts] if rounded else [None]
    if damages[0] and (harmed := harmed_columns(damages[0], schema)):
        totals.warnings.append(f"{harmed} Import without --dtype int8 to keep their values.")
    for warning in totals.warnings:
        warnings.warn(warning, stacklevel=1)
    return _summary(schema, stream.schema, totals, storing.impute)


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


def _with_dtype(
    storing: Storing, parts: Iterator[Rows], exact: bool, asked: str | None, request: Request
) -> tuple[Storing, list[Rows]]:
    """Also returns the parts that it has taken. Parsed numbers are float32 where a fit would round them to that."""
    head, cells, first = [], 0, None
    for rows in parts:
        head.append(rows)
        cells += rows.X.size
        first = rows.X if first is None and rows.X.shape[0] else first
        if first is not None and (asked or exact or scipy.sparse.issparse(first)):
            return replace(storing, dtype=np.dtype(asked or first.dtype)), head
        if cells > FLOAT64_CELLS:
            break
    if first is None:
        raise DpolyError("The data has no rows.")
    if cells <= FLOAT64_CELLS or PRECISION in request.doubts:
        return storing, head
    low, high = (
        extreme.reduce([extreme.reduce(rows.X) for rows in head if len(rows.X)])
        for extreme in (np.fmin, np.fmax)
    )
    return replace(storing, dtype=np.dtype(np.float32), guessed=True) if _float32_holds(
        low, high
    ) else storing, head


def _float32_holds(low: Any, high: Any) -> bool:
    return not loses_digits(low, high)[(low < high) | (np.abs(low) > 2**24)].any()


def _with_fills(schema: Schema, totals: Totals, impute: bool) -> Schema:
    if impute:
        return schema.filled(totals.sums[0] / np.maximum(totals.sums[1], 1))
    if schema.columns and totals.missing_text:  # Later rows may have gaps where these have.
        return replace(
            schema,
            columns=tuple(
                replace(c, fill=0.0) if c.name in totals.missing_text else c for c in schema.columns
            ),
        )
    return schema


def _finish(draft: Draft, schema: Schema, extent: Extent, has_gaps: Any, shift: int) -> None:
    """What could be known only at the end: the means to fill in, the index base, whole labels."""
    draft.schema, fills = schema, schema.fills
    sparse = "X/data" in draft.group
    if has_gaps and not all(np.isnan(fills[start]) for start, _, kind in schema.inputs() if kind == "number"):
        if sparse:
            draft.rewrite("X/data", lambda X, indices: np.where(np.isnan(X), fills[indices], X), "X/indices")
        else:
            draft.rewrite("X", lambda X: np.where(np.isnan(X), fills, X))
    if sparse:
        draft.group["X"].attrs.update(encoding="csr", shape=[extent.rows, schema.width])
        if shift:
            draft.rewrite("X/indices", lambda indices: indices - shift)
    for name in {"y", "group", "id"} - extent.fractional:
        if name in draft.group and draft.group[name].dtype.kind == "f":  # type: ignore[union-attr]
            draft.retype(name, np.int64)


def _summary(schema: Schema, before: Schema, totals: Totals, impute: bool) -> dict[str, Any]:
    """`before` is the schema without the fills that this import has set."""

    def gaps(among: Any) -> Counter[str]:
        """The missing numbers, dates and vectors by column, among the features where the mask is true."""
        placed = schema.placed() if np.any(totals.gaps) else ()
        return +Counter(
            {c.name: int((totals.gaps[i : i + c.width] * among[i]).max(initial=0)) for i, c in placed}
        )

    unfilled = {c.name for c in before.columns or () if c.fill is None and not impute}
    kept_text = Counter({name: count for name, count in totals.missing_text.items() if name in unfilled})
    return {
        "rows": totals.extents[0].rows,
        "test_rows": totals.extents[1].rows if totals.extents[1:] else None,
        "features": schema.width,
        "one_hot": {c.name: c.width for c in schema.columns or () if c.categories is not None} or None,
        "dates": [c.name for c in schema.columns or () if c.date] or None,
        "vectors": {c.name: c.size for c in schema.columns or () if c.size} or None,
        "imputed_values": gaps(among=~np.isnan(schema.fills)).total() or None,
        "gaps": dict(gaps(among=np.isnan(schema.fills)) + kept_text) or None,
        "unseen_values": dict(totals.unseen) or None,
        "skipped_rows": totals.skipped or None,
    }


def _settled(schema: Schema, extents: list[Extent]) -> Schema:
    """Sparse indices start from 1, unless the files have a 0."""
    if schema.width:
        return schema
    base = schema.reading["index_base"]
    base = min(extent.lowest_index for extent in extents) if base is None else base
    width = max(extent.highest_index for extent in extents) + 1 - base
    if not 0 < width <= MAX_WIDTH:
        raise DpolyError(
            f"The indices give {max(width, 0):,} features, and dpoly takes from 1 to "
            f"{MAX_WIDTH:,}. Renumber them."
        )
    return replace(schema, width=width, reading={**schema.reading, "index_base": base})
