"""The report of a fit: draw some of its rows to the driver, predict them, and write the page."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from dpoly.engine.protocol import Backend
from dpoly.engine.share import one_blas_thread
from dpoly.files import Location
from dpoly.geco.validation import scored_rows
from dpoly.jobs.finish import twin_model
from dpoly.jobs.fit import Fit
from dpoly.jobs.holdout import SCORED_ROWS, Holdout
from dpoly.jobs.prepare import Prepared
from dpoly.models.model import Model
from dpoly.monitor.evidence import Drawn, Evidence
from dpoly.monitor.report import write_page
from dpoly.sources.blocks import folds_of
from dpoly.sources.hashes import uniform
from dpoly.sources.pieces import Piece
from dpoly.sources.rows import fetch, labels, numeric, stacked
from dpoly.sources.source import Source

DRAWN_CELLS = 2**23  # The drawn rows have about this many values at most. Smaller data is drawn whole.
READ_CELLS = 2**26  # Of larger data that the fit has no sample of, only evenly spaced blocks are read.
# The rows that are checked have at most this many outputs in all, and take about this many multiplications.
CHECKED_OUTPUTS, CHECKED_PRODUCTS = 2**19, 2**33
FEWEST_CHECKED_ROWS = 1000


@one_blas_thread()
def write_report(location: Location, fit: Fit, overwrite: bool) -> None:
    holdout = fit.holdout
    found, validated = (holdout.breakdown, _validation_rows(holdout)) if holdout else (None, None)
    write_page(location, fit.run, fit.model, found, validated, _evidence(fit), overwrite)


def _validation_rows(holdout: Holdout) -> int:
    summary = holdout.data.problem.summary
    return round(summary.count(scored_rows(summary)))


def _evidence(fit: Fit) -> Evidence:
    """It checks validation rows if the fit has a model that has not seen them, and otherwise training rows."""
    model, prepared, holdout = fit.model, fit.prepared, fit.holdout
    rows = _training_rows(prepared)
    training = _drawn(rows, model.result["rows"])
    most = min(CHECKED_OUTPUTS // model.function.n_outputs, CHECKED_PRODUCTS // _products(model, prepared))
    most = int(np.clip(most, FEWEST_CHECKED_ROWS, SCORED_ROWS))
    # A fresh fit that stands in for a warm start has columns and folds of its own.
    held = _held_rows(holdout, rows, most) if holdout and holdout.data.prepared is prepared else None
    if prepared.survey.rows < prepared.rows:
        training = _with_repeats(training, prepared.has_weights)
    evidence = partial(Evidence, prepared.targets, training, prepared.has_weights)
    if holdout is None or not held:
        checked = training.take(slice(most))
        return evidence(checked, "training", model.raw(checked.X))
    network, layers = holdout.twins.networks[0], holdout.twins.mixed(0)
    alone = twin_model(holdout.data, model, network, None).raw(held.X) if layers else None
    return evidence(held, "validation", twin_model(holdout.data, model, network, layers).raw(held.X), alone)


def _with_repeats(rows: Drawn, has_weights: bool) -> Drawn:
    """A tiny table has its equal rows as one. Unless the user has weighed them, that one's weight is their number."""
    if not has_weights:
        rows = rows.take(np.repeat(np.arange(len(rows)), rows.weight.astype(np.intp)))
        rows = replace(rows, weight=np.ones(len(rows)))
    return replace(rows, total=len(rows))


def _products(model: Model, prepared: Prepared) -> int:
    """About how many multiplications predict one row. Those with a sparse row's zeros are not done."""
    layer = model.function.layer
    return max(round(model.function.size - layer.size + len(layer) * prepared.cells), 1)


def _training_rows(prepared: Prepared) -> dict[str, Any]:
    """The fit's own sample spares a pass, and serves if it is whole or a pass could not draw all rows either."""
    source, sample = prepared.source, prepared.encoded.sample
    if sample and (len(sample.arrays["weight"]) >= prepared.survey.rows or _cells(source) > DRAWN_CELLS):
        rows = sample.arrays
    else:
        rows = _read(prepared.backend, source)
    return _shuffled(prepared, rows, prepared.real_rows or math.inf)


def _held_rows(holdout: Holdout, training: dict[str, Any], most: int) -> Drawn | None:
    """Up to about `most` of the rows that the fit's first twin has not seen."""
    prepared, total = holdout.data.prepared, _validation_rows(holdout)
    coding, rows = prepared.coding, training
    if prepared.validation is not None:
        rows = _shuffled(prepared, _read(prepared.backend, prepared.validation))
        return _drawn(rows, total).take(slice(most))
    if coding.fold_by_content and coding.rounded and prepared.stored_in_bytes:
        return None  # The folds are hashes of the stored bytes, which the drawn rows do not have.
    if total > most and len(rows["weight"]) >= prepared.survey.rows:
        # The validation score chooses its rows by the same keys, so both give the same figures.
        chosen, most = uniform(rows["position"], 2 * coding.seed) < most / total, total
        rows = {name: array[chosen] for name, array in rows.items()}
    folds = folds_of(coding, rows["position"].astype(np.uint64), rows["X"], rows["y"], rows.get("group"))
    is_held = np.isin(folds, scored_rows(holdout.data.problem.summary).folds)
    return _drawn(rows, total).take(np.flatnonzero(is_held)[:most])


def _drawn(rows: dict[str, Any], total: int) -> Drawn:
    return Drawn(rows["X"], rows["y"], rows["weight"], total)


def _shuffled(prepared: Prepared, rows: dict[str, Any], real_rows: float = math.inf) -> dict[str, Any]:
    """Without the rows of a class whose weight is 0, and the made-up ones that follow the first `real_rows`."""
    kept = rows["position"] < real_rows
    if getattr(prepared.targets, "class_weight", None) is not None:
        kept &= prepared.targets.encode(rows["y"], rows["weight"])[1] > 0
    order = np.random.default_rng(0).permutation(np.flatnonzero(kept))
    return {name: array[order] for name, array in rows.items()}


def _cells(source: Source) -> float:
    return source.rows * max(source.X.cells, 1)


def _read(backend: Backend, source: Source) -> dict[str, Any]:
    pieces, step = source.pieces(backend), math.ceil(_cells(source) / READ_CELLS)
    chosen = range(min(step // 2, len(pieces) - 1), len(pieces), step)
    draw = partial(draw_piece, DRAWN_CELLS * step / _cells(source))
    with source.unchanged():
        parts = list(backend.map(draw, ((pieces[i],) for i in chosen)))
    return {name: stacked([part[name] for part in parts]) for name in parts[0]}


def draw_piece(fraction: float, piece: Piece) -> dict[str, Any]:
    """That share of the piece's rows with a positive weight, in the form of `Sample.arrays`."""
    weight = (
        np.ones(piece.rows) if piece.weight is None else np.asarray(fetch(piece.weight), np.float64).ravel()
    )
    position = np.arange(piece.start, piece.start + piece.rows, dtype=np.uint64)
    arrays = {"X": numeric(fetch(piece.X)), "weight": weight, "position": position}
    for name, values in (("y", fetch(piece.y)), ("group", fetch(piece.group))):
        if values is not None:
            arrays[name] = labels(values).reshape(np.shape(values))
    chosen = (weight > 0) & (uniform(position, 0) < fraction)
    return {name: array[chosen] for name, array in arrays.items()}
