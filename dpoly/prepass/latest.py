"""Which rows a fit with a time column validates on."""

from dataclasses import replace
from functools import partial

import numpy as np

from dpoly.blocks.block import FOLDS, LAST_FOLD
from dpoly.engine.protocol import Backend
from dpoly.geco.plan import VALIDATION_ROWS
from dpoly.prepass.sample import Sample
from dpoly.sources.pieces import Piece
from dpoly.sources.rows import fetch, numeric
from dpoly.sources.source import Source
from dpoly.sources.timeline import Clock, Latest, Timeline


def latest_rows(backend: Backend, source: Source, sample: Sample, time: str | int, real_rows: int) -> Latest:
    """Among the first `real_rows`. The sample shows where they begin, but groups take a pass over all rows."""
    clock, is_real = Clock.of(source.schema, time), sample.arrays["position"] < real_rows
    X, group = sample.arrays["X"][is_real], source.group and sample.arrays["group"][is_real]
    if source.group is None:
        timeline = Timeline.of(clock(X), None)
    else:
        pieces = source.pieces(backend).only("X", "weight", "group")
        timeline = pieces.reduce(backend, partial(timeline_of, clock, real_rows))
    latest = timeline.latest(clock, 1 / FOLDS)
    times = np.sort(clock(X)[latest.holds(X, group)])
    count = int(np.clip(len(times) // VALIDATION_ROWS, 1, LAST_FOLD))
    return replace(latest, edges=tuple(times[np.arange(1, count) * len(times) // count].tolist()))


def timeline_of(clock: Clock, real_rows: int, piece: Piece) -> Timeline:
    kept = np.arange(piece.start, piece.start + piece.rows) < real_rows
    kept &= True if piece.weight is None else np.ravel(fetch(piece.weight)) > 0
    return Timeline.of(clock(numeric(fetch(piece.X)))[kept], np.ravel(fetch(piece.group))[kept])
