"""Choose the validation rows of a fit with a time column, which are its latest rows."""

from dataclasses import replace
from functools import partial

import numpy as np

from dpoly.blocks.block import EARLIER_FOLD, FOLDS
from dpoly.engine.protocol import Backend
from dpoly.geco.plan import FEWEST_VALIDATED_ROWS, VALIDATION_ROWS
from dpoly.linalg.krylov import Floats
from dpoly.prepass.sample import Sample
from dpoly.sources.pieces import Piece
from dpoly.sources.rows import fetch, numeric
from dpoly.sources.source import Source
from dpoly.sources.timeline import Clock, Latest, Timeline


def latest_rows(
    backend: Backend, source: Source, sample: Sample, time: str | int, real_rows: int, is_optional: bool
) -> Latest | None:
    """Return the rule that selects the latest fifth of the rows for validation.

    Only the first `real_rows` rows count, since later ones are synthetic. The cut-off time is estimated from
    the sample. With groups, finding each group's last time takes a pass over all rows.

    If the rows cannot be split because they all have the same time, return None if `is_optional`, or else
    raise an error.
    """
    clock, is_real = Clock.of(source.schema, time), sample.arrays["position"] < real_rows
    X, group = sample.arrays["X"][is_real], source.group and sample.arrays["group"][is_real]
    if source.group is None:
        timeline = Timeline.of(clock(X), None)
    else:
        pieces = source.pieces(backend).only("X", "weight", "group")
        timeline = pieces.reduce(backend, partial(timeline_of, clock, real_rows))
    if is_optional and not timeline.can_split:
        return None
    latest = timeline.latest(clock, 1 / FOLDS)
    times = np.sort(clock(X)[latest.holds(X, group)])
    return replace(
        latest,
        edges=tuple(_period_edges(times, clock.is_date).tolist()),
        checks_earlier=(timeline.n_keys if timeline.grouped else X.shape[0]) >= VALIDATION_ROWS,
    )


def _period_edges(times: Floats, are_days: bool) -> Floats:
    """Return the boundaries that cut the ascending `times` into periods with about equal numbers of rows.

    For dates, boundaries are moved to the first day of a month where possible, because a model's effect of
    the month, and so its error, changes abruptly there.
    """
    count = int(np.clip(len(times) // FEWEST_VALIDATED_ROWS, 1, EARLIER_FOLD))
    edges = times[np.arange(1, count) * len(times) // count]
    days = (
        np.floor(times[np.isfinite(times)]).astype(np.int64).astype("M8[D]")
        if are_days
        else np.zeros(0, "M8[D]")
    )
    firsts = np.unique(days.astype("M8[M]"))[1:].astype("M8[D]").astype(np.float64)
    if len(firsts) <= len(edges):
        return np.sort(np.append(firsts, edges[len(firsts) :]))
    return firsts[np.abs(firsts - edges[:, None]).argmin(axis=1)]


def timeline_of(clock: Clock, real_rows: int, piece: Piece) -> Timeline:
    """Return the timeline of the groups in one piece, from its real rows with a positive weight."""
    kept = np.arange(piece.start, piece.start + piece.rows) < real_rows
    kept &= True if piece.weight is None else np.ravel(fetch(piece.weight)) > 0
    return Timeline.of(clock(numeric(fetch(piece.X)))[kept], np.ravel(fetch(piece.group))[kept])
