"""Apply a trained model to a data set, one piece (a range of rows) at a time.

This gives predictions, explanations, scores and drift. Along the way a `Novelty` counts how the rows differ
from the training rows, for example by unseen categories or values out of range.
"""

import itertools
from collections.abc import Iterator
from functools import partial, reduce
from typing import Any

import numpy as np

from dpoly.columns.identifier import Identifier
from dpoly.engine.local import LocalBackend
from dpoly.engine.protocol import Backend
from dpoly.errors import DpolyError
from dpoly.jobs.outputs import Batch, Field
from dpoly.losses.coding import class_codes
from dpoly.models.model import Model
from dpoly.models.novelty import Novelty
from dpoly.prepass.survey import check_range, checked_targets, checked_weights
from dpoly.scores.totals import ClassScores, LabelScores, RegressionScores, Scores
from dpoly.sources.joined import with_targets_of
from dpoly.sources.matching import Conversion, conversion, refuse_lost_values
from dpoly.sources.pieces import Piece
from dpoly.sources.rows import fetch, labels, numeric, refuse_infinity
from dpoly.sources.source import BLOCK_CELLS, Source
from dpoly.store.ids import id_type
from dpoly.store.opening import Store

# The default probability with which a prediction interval should contain the target.
USUAL_COVERAGE = 0.9


def apply(
    backend: Backend, model: Model, source: Source, method: str, novelty: Novelty, *arguments: Any
) -> Iterator[Any]:
    """Yield `model.<method>(X, *arguments)` for each piece of the rows, in order.

    `novelty` is updated in place with counts of how the rows differ from the training rows.
    """
    shared = _shared(backend, model, source)
    # Explanations are dense, with a value for every column even if the input is sparse, so their pieces have
    # fewer rows.
    most = max(BLOCK_CELLS // (model.schema.n_numbers + 1), 1) if method == "explanations" else source.rows
    pieces = Source(source.schema, source.X).pieces(backend, min(most, source.block_rows()))
    results = backend.map(
        partial(predict_piece, method, arguments), ((shared, piece.start, piece.X) for piece in pieces)
    )
    return _verified(source, results, novelty)


def _shared(backend: Backend, model: Model, source: Source) -> Any:
    """Share with the workers the model and the conversion from the source's columns to the model's columns."""
    refuse_lost_values(model.schema, source.schema)
    return backend.share((model, conversion(model.schema, source.schema)))


def _verified(source: Source, results: Iterator[tuple[Any, Novelty]], novelty: Novelty) -> Iterator[Any]:
    """Yield each piece's result and add its counts to `novelty`. Raise an error if the source changes meanwhile."""
    with source.unchanged():
        for result, more in results:
            novelty += more
            yield result
    novelty.warn()


def prediction_batches(
    backend: Backend,
    model: Model,
    source: Source,
    novelty: Novelty,
    probabilities: bool,
    threshold: float | None,
    interval: float | None,
) -> Iterator[Batch]:
    """Yield the columns that `dpoly predict` writes, for each piece of the rows."""
    outputs = None if model.task == "transform" or model.classes is not None else model.output_names
    for found in apply(
        backend, model, source, "raw_and_interval" if interval else "raw", novelty, *filter(None, [interval])
    ):
        count = found.shape[1] - 2 * (model.n_targets if interval else 0)
        decision = model.decision_of(found[:, :count])
        parts = () if decision.ndim == 1 or model.classes is not None else outputs or range(decision.shape[1])
        batch = [
            Field("prediction", model.predictions_of(decision, threshold), parts if len(parts) > 1 else ())
        ]
        if probabilities:
            parts = parts if model.classes is None else model.classes.tolist()
            batch.append(Field("probability", model.probabilities_of(decision), parts))
        for side, name in enumerate(("lower", "upper") if interval else ()):
            ends = found[:, count + side :: 2]
            batch.append(Field(name, ends, parts) if model.n_targets > 1 else Field(name, ends[:, 0]))
        yield batch


def explanation_batches(backend: Backend, model: Model, source: Source, novelty: Novelty) -> Iterator[Batch]:
    """Yield the columns that `dpoly explain` writes. With several model outputs, their headings are OUTPUT:COLUMN.

    Identifier columns are omitted. They do not affect predictions, and `with_ids` may need their names as
    headings.
    """
    used = [not isinstance(column, Identifier) for column in model.schema.all_columns] + [True]
    names, outputs = list(itertools.compress(model.explanation_names, used)), model.output_names
    names = names if len(outputs) == 1 else [f"{output}:{name}" for output in outputs for name in names]
    for parts in apply(backend, model, source, "explanations", novelty):
        yield [
            Field(
                "attribution",
                np.moveaxis(parts[:, used], 1, -1).reshape(len(parts), -1),
                names,
                prefixed=False,
            )
        ]


def with_ids(batches: Iterator[Batch], store: Store, id_column: str | None) -> Iterator[Batch]:
    """Yield each batch with its rows' values of the store's `id_column` as the first field, if a column is named."""
    if id_column is None:
        yield from batches
        return
    (name, ids), start = store.identifiers(id_column), 0
    handle = ids.handles(LocalBackend())
    kind = id_type(store.schema.reading) if store.schema and name == store.schema.reading.get("id") else None
    for batch in batches:
        if any(name in field.headings for field in batch):
            raise DpolyError(f"The output has a column {name!r} of its own. Leave --id out, or name another.")
        stop = start + len(batch[0].values)
        yield [Field(name, labels(fetch(handle(start, stop))), arrow_type=kind), *batch]
        start = stop
    ids.verify()


def evaluate(
    backend: Backend,
    model: Model,
    source: Source,
    threshold: float | None = None,
    novelty: Novelty | None = None,
    interval: float | None = None,
) -> Scores:
    """Return the model's scores on a labelled data set.

    If `interval` is given, such as 0.9, the prediction intervals with that coverage are scored too.
    """
    if model.schema.has_exposure and "layout" in source.schema.reading and not source.schema.has_exposure:
        raise DpolyError(
            "The model predicts a rate, and the data was imported without --exposure. Import it with --like."
        )
    source, function = (
        with_targets_of(model.schema, source),
        partial(score_piece, model.cut(threshold), interval),
    )
    shared = _shared(backend, model, source)
    inputs = ((shared, p.start, p.X, p.y, p.weight) for p in source.pieces(backend))
    scores = reduce(
        lambda left, right: left + right,
        _verified(source, backend.map(function, inputs), novelty or Novelty()),
    )
    if not scores.weight:
        raise DpolyError("All sample weights are zero. At least one row needs a positive weight.")
    if isinstance(scores, ClassScores) and not scores.confusion.any():
        raise DpolyError(
            f"No label of the data is one of the model's classes, {np.asarray(model.classes).tolist()}."
        )
    return scores


def drift(backend: Backend, model: Model, source: Source) -> list[dict[str, Any]]:
    """Return, for each column, how its distribution in `source` differs from that in the model's training rows."""
    if model.profile is None:
        raise DpolyError(
            "This model has no profile of its training columns, since it is no model of a table, or is a checkpoint or "
            "comes from an earlier dpoly."
        )
    shared, novelty = _shared(backend, model, source), Novelty()
    pieces = Source(source.schema, source.X).pieces(backend)
    with source.unchanged():
        for more in backend.map(compare_piece, ((shared, piece.start, piece.X) for piece in pieces)):
            novelty += more
    return novelty.columns(model)


def compare_piece(shared: tuple[Model, Conversion | None], start: int, X: Any) -> Novelty:
    """Return the counts from which drift is computed, for one piece of the rows."""
    return Novelty.of(shared[0], _values(shared, start, X), binned=True)


def predict_rows(
    method: str, arguments: tuple[Any, ...], model: Model, convert: Conversion | None, start: int, X: Any
) -> Any:
    """Return `model.<method>(X, *arguments)`, computed in this process.

    `start` is the position of the first row of `X` in the user's data, and is used in error messages.
    """
    X = _values((model, convert), start, X)
    Novelty.of(model, X, binned=False).warn()
    return getattr(model, method)(X, *arguments)


def predict_piece(
    method: str, arguments: tuple[Any, ...], shared: tuple[Model, Conversion | None], start: int, X: Any
) -> tuple[Any, Novelty]:
    """Return `model.<method>(X, *arguments)` for one piece, and counts of how its rows differ from the
    training rows.
    """
    X = _values(shared, start, X)
    return getattr(shared[0], method)(X, *arguments), Novelty.of(shared[0], X, binned=True)


def _values(shared: tuple[Model, Conversion | None], start: int, X: Any) -> Any:
    """Read a piece's values, convert them to the model's columns, and refuse infinite values and missing offsets."""
    (model, convert), X = shared, numeric(fetch(X))
    X = convert(X, start) if convert else X
    refuse_infinity(X, start, model.schema)
    # This call is made only for its check: it raises an error if a row's offset is missing.
    model.schema.offsets(X, start)
    return X


def score_piece(
    cut: float,
    interval: float | None,
    shared: tuple[Model, Conversion | None],
    start: int,
    X: Any,
    y: Any,
    weight: Any,
) -> tuple[Scores, Novelty]:
    """Return one piece's scores, and counts of how its rows differ from the training rows.

    `cut` is the decision threshold on the scale of the raw prediction.
    """
    model, (method, arguments) = shared[0], ("raw_and_interval", (interval,)) if interval else ("raw", ())
    found, novelty = predict_piece(method, arguments, shared, start, X)
    raw, ends = np.split(found, [found.shape[1] - 2 * (model.n_targets if interval else 0)], axis=1)
    weight = checked_weights(fetch(weight), start, len(raw))
    y = np.zeros_like(raw) if model.task == "transform" else checked_targets(fetch(y), start)
    outputs = raw.shape[1] if model.classes is None and len(model.quantiles) < 2 else 1
    if y.shape[1] != outputs or model.classes is None and y.dtype.kind == "U":
        kind = "label" if model.classes is not None else "number(s)"
        raise DpolyError(
            f"The model predicts {outputs} {kind} a row, and y has {y.shape[1]} of type {y.dtype}."
        )
    if model.loss_function is not None:
        check_range(model.loss_function, model.schema.targets, Piece(start, len(y), y=y, weight=weight))
    if model.task == "multilabel":
        return LabelScores.of(raw, y, weight, model.has_probabilities, cut), novelty
    if model.classes is None:
        scores = RegressionScores.of(raw, y, weight, model.loss_function)
        return scores.with_intervals(
            ends.reshape(*y.shape, 2), y, weight, interval
        ) if interval else scores, novelty
    return ClassScores.of(
        raw, class_codes(model.classes, y[:, 0]), weight, model.has_probabilities, cut
    ), novelty
