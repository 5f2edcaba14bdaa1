"""Run a model over a data set, a piece at a time."""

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


def apply(backend: Backend, model: Model, source: Source, method: str, novelty: Novelty) -> Iterator[Any]:
    """`model.<method>(X)` for each piece of the rows, in order. `novelty` gets the counts of the rows."""
    shared = _shared(backend, model, source)
    # An explanation has a value for each column, however few of them a row stores.
    most = max(BLOCK_CELLS // (model.schema.n_numbers + 1), 1) if method == "explanations" else source.rows
    pieces = Source(source.schema, source.X).pieces(backend, min(most, source.block_rows()))
    results = backend.map(
        partial(predict_piece, method), ((shared, piece.start, piece.X) for piece in pieces)
    )
    return _verified(source, results, novelty)


def _shared(backend: Backend, model: Model, source: Source) -> Any:
    """The model, and what converts the source's values for it."""
    refuse_lost_values(model.schema, source.schema)
    return backend.share((model, conversion(model.schema, source.schema)))


def _verified(source: Source, results: Iterator[tuple[Any, Novelty]], novelty: Novelty) -> Iterator[Any]:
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
) -> Iterator[Batch]:
    """The columns that `dpoly predict` writes, for each piece of the rows."""
    for decision in apply(backend, model, source, "decision", novelty):
        outputs = () if model.flat else model.schema.targets or range(decision.shape[1])
        batch = [
            Field(
                "prediction", model.predictions_of(decision, threshold), outputs if len(outputs) > 1 else ()
            )
        ]
        if probabilities:
            parts = outputs if model.classes is None else model.classes.tolist()
            batch.append(Field("probability", model.probabilities_of(decision), parts))
        yield batch


def explanation_batches(backend: Backend, model: Model, source: Source, novelty: Novelty) -> Iterator[Batch]:
    """The columns that `dpoly explain` writes. With several outputs, their headings are OUTPUT:COLUMN.

    An identifier has no part in a prediction, and leaves its heading to `with_ids`.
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
    """Each batch after its rows' values of that column, if one is named."""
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
) -> Scores:
    if model.schema.has_exposure and "layout" in source.schema.reading and not source.schema.has_exposure:
        raise DpolyError(
            "The model predicts a rate, and the data was imported without --exposure. Import it with --like."
        )
    source, function = with_targets_of(model.schema, source), partial(score_piece, model.cut(threshold))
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


def predict_rows(method: str, model: Model, convert: Conversion | None, start: int, X: Any) -> Any:
    """`model.<method>(X)` in this process, for rows that begin at row `start` of the user's data."""
    result, novelty = predict_piece(method, (model, convert), start, X)
    novelty.warn()
    return result


def predict_piece(
    method: str, shared: tuple[Model, Conversion | None], start: int, X: Any
) -> tuple[Any, Novelty]:
    (model, convert), X = shared, numeric(fetch(X))
    X = convert(X, start) if convert else X
    refuse_infinity(X, start, model.schema)
    return getattr(model, method)(X), Novelty.of(model, X)


def score_piece(
    cut: float, shared: tuple[Model, Conversion | None], start: int, X: Any, y: Any, weight: Any
) -> tuple[Scores, Novelty]:
    model, (raw, novelty) = shared[0], predict_piece("raw", shared, start, X)
    weight = checked_weights(fetch(weight), start, len(raw))
    y = np.zeros_like(raw) if model.task == "transform" else checked_targets(fetch(y), start)
    outputs = raw.shape[1] if model.classes is None else 1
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
        return RegressionScores.of(raw, y, weight, model.loss_function), novelty
    return ClassScores.of(
        raw, class_codes(model.classes, y[:, 0]), weight, model.has_probabilities, cut
    ), novelty
