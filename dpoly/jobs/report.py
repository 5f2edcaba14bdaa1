"""Write a fit's HTML report: sample rows to the driver, predict them, and pass the results to `dpoly.monitor`."""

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
from dpoly.jobs.prepared import Prepared
from dpoly.models.model import Model
from dpoly.monitor.evidence import Drawn, Evidence
from dpoly.monitor.report import write_page
from dpoly.sources.blocks import folds_of
from dpoly.sources.hashes import uniform
from dpoly.sources.pieces import Piece
from dpoly.sources.rows import fetch, labels, numeric, stacked
from dpoly.sources.source import Source

# The report's sample of rows has at most about this many feature values. Smaller data is used in full.
DRAWN_CELLS = 2**23
# When the report must read the data to sample it, it reads about this many feature values at most, from
# evenly spaced blocks.
READ_CELLS = 2**26
# These limit how many rows the report predicts: the total number of predicted values (rows times outputs),
# and the approximate number of multiplications needed to compute them.
CHECKED_OUTPUTS, CHECKED_PRODUCTS = 2**19, 2**33
# The limits on outputs and multiplications never reduce the report's predicted rows below this number.
FEWEST_CHECKED_ROWS = 1000


@one_blas_thread()
def write_report(location: Location, fit: Fit, overwrite: bool) -> None:
    holdout = fit.holdout
    found, validated = (holdout.breakdown, _validation_rows(holdout)) if holdout else (None, None)
    write_page(location, fit.run, fit.model, found, validated, _evidence(fit), overwrite)


def _validation_rows(holdout: Holdout) -> int:
    """Return the number of validation rows of the fit."""
    summary = holdout.data.problem.summary
    return round(summary.count(scored_rows(summary)))


def _evidence(fit: Fit) -> Evidence:
    """Return the sampled rows and predictions from which the report's figures are computed.

    The predictions are for validation rows if the fit has a model that was trained without them, and
    otherwise for training rows.
    """
    model, prepared, holdout = fit.model, fit.prepared, fit.holdout
    rows = _training_rows(prepared)
    training = _drawn(rows, model.result["rows"])
    most = min(
        CHECKED_OUTPUTS // model.function.n_outputs, CHECKED_PRODUCTS // _multiplications(model, prepared)
    )
    most = int(np.clip(most, FEWEST_CHECKED_ROWS, SCORED_ROWS))
    # A warm start's scores may come from a separate fit from scratch. That fit has its own columns and
    # validation folds, so its validation rows cannot be used here.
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
    """Undo the merging of a tiny table's identical rows.

    If the user gave no weights, a merged row's weight is its number of copies, and the row is repeated that
    often. With user weights the number of copies is unknown, so the rows stay merged.
    """
    if not has_weights:
        rows = rows.take(np.repeat(np.arange(len(rows)), rows.weight.astype(np.intp)))
        rows = replace(rows, weight=np.ones(len(rows)))
    return replace(rows, total=len(rows))


def _multiplications(model: Model, prepared: Prepared) -> int:
    """Return roughly how many multiplications it takes to predict one row, skipping the zeros of a sparse row."""
    layer = model.function.layer
    return max(round(model.function.size - layer.size + len(layer) * prepared.cells), 1)


def _training_rows(prepared: Prepared) -> dict[str, Any]:
    """Return a shuffled sample of the training rows.

    The fit's own sample is reused, which saves reading the data, if it has every row or if the data is too
    large for the report to take every row anyway.
    """
    source, sample = prepared.source, prepared.encoded.sample
    if sample and (len(sample.arrays["weight"]) >= prepared.survey.rows or _cells(source) > DRAWN_CELLS):
        rows = sample.arrays
    else:
        rows = _read_sample(prepared.backend, source)
    return _shuffled(prepared, rows, prepared.real_rows or math.inf)


def _held_rows(holdout: Holdout, training: dict[str, Any], most: int) -> Drawn | None:
    """Return up to about `most` validation rows, on which the model that gave the validation score was not trained."""
    prepared, total = holdout.data.prepared, _validation_rows(holdout)
    coding, rows = prepared.coding, training
    if prepared.validation is not None:
        rows = _shuffled(prepared, _read_sample(prepared.backend, prepared.validation))
        return _drawn(rows, total).take(slice(most))
    if coding.fold_by_content and coding.rounded and prepared.stored_in_bytes:
        # Each row's fold is a hash of its stored int8 bytes. The sampled rows hold decoded values, so their
        # folds cannot be recomputed.
        return None
    if total > most and len(rows["weight"]) >= prepared.survey.rows:
        # The validation score samples its rows by this same hash of the row position, so the report and the
        # score use the same rows and agree.
        chosen, most = uniform(rows["position"], 2 * coding.seed) < most / total, total
        rows = {name: array[chosen] for name, array in rows.items()}
    folds = folds_of(coding, rows["position"].astype(np.uint64), rows["X"], rows["y"], rows.get("group"))
    is_held = np.isin(folds, scored_rows(holdout.data.problem.summary).folds)
    return _drawn(rows, total).take(np.flatnonzero(is_held)[:most])


def _drawn(rows: dict[str, Any], total: int) -> Drawn:
    return Drawn(rows["X"], rows["y"], rows["weight"], total)


def _shuffled(prepared: Prepared, rows: dict[str, Any], real_rows: float = math.inf) -> dict[str, Any]:
    """Return the rows in a reproducible random order, leaving out those that the report must not show.

    Those are the rows of any class with weight 0, and a warm start's synthetic rows, which follow the first
    `real_rows`.
    """
    kept = rows["position"] < real_rows
    if getattr(prepared.targets, "class_weight", None) is not None:
        kept &= prepared.targets.encode(rows["y"], rows["weight"])[1] > 0
    order = np.random.default_rng(0).permutation(np.flatnonzero(kept))
    return {name: array[order] for name, array in rows.items()}


def _cells(source: Source) -> float:
    """Return the number of feature values that the source stores in total."""
    return source.rows * max(source.X.cells, 1)


def _read_sample(backend: Backend, source: Source) -> dict[str, Any]:
    """Read a random sample of about `DRAWN_CELLS` feature values from evenly spaced pieces of the source."""
    pieces, step = source.pieces(backend), math.ceil(_cells(source) / READ_CELLS)
    chosen = range(min(step // 2, len(pieces) - 1), len(pieces), step)
    draw = partial(draw_piece, DRAWN_CELLS * step / _cells(source))
    with source.unchanged():
        parts = list(backend.map(draw, ((pieces[i],) for i in chosen)))
    return {name: stacked([part[name] for part in parts]) for name in parts[0]}


def draw_piece(fraction: float, piece: Piece) -> dict[str, Any]:
    """Return a random `fraction` of the piece's rows with positive weight, in the form of `Sample.arrays`."""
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
