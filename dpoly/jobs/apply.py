"""Run a model over a data set, a piece at a time."""

from collections.abc import Iterator
from functools import partial, reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dpoly.data.blocks import column_range, fetch, labels, numeric
from dpoly.data.outputs import Batch, Field
from dpoly.data.source import Source
from dpoly.data.store import Store
from dpoly.data.survey import checked_targets, checked_weights
from dpoly.encoding.alignment import alignment
from dpoly.engine.protocol import Backend
from dpoly.errors import DpolyError
from dpoly.losses.coding import class_codes
from dpoly.models.extrapolation import FarRows, far_rows
from dpoly.models.model import Model
from dpoly.scores import ClassScores, RegressionScores, Scores


def checked_features(
    model: Model, X: Any, start: int = 0, columns: NDArray[np.intp] | None = None
) -> tuple[Any, FarRows]:
    X = numeric(fetch(X))
    if columns is not None:
        X = X[:, np.maximum(columns, 0)]
        X = X if columns.min() >= 0 else numeric(X * (columns >= 0))
    return X, far_rows(model, X, *column_range(X, start, model.schema.names))


def apply(backend: Backend, model: Model, source: Source, method: str) -> Iterator[Any]:
    """`model.<method>(X)` for each piece of the rows, in order."""
    function = partial(predict_piece, method, alignment(model.schema, source.schema))
    shared = backend.share(model)
    pieces = Source(source.schema, source.X).pieces(backend)
    return _warning_at_the_end(backend.map(function, ((shared, piece.start, piece.X) for piece in pieces)))


def _warning_at_the_end(results: Iterator[tuple[Any, FarRows]]) -> Iterator[Any]:
    far = FarRows()
    for result, more in results:
        far += more
        yield result
    far.warn()


def prediction_batches(
    backend: Backend, model: Model, store: Store, probabilities: bool, id_column: str | None
) -> Iterator[Batch]:
    """The columns that `dpoly predict` writes, for each piece of the rows."""
    source, ids, start = store.source(need_y=False), None, 0
    if id_column is not None:
        id_column, ids = store.identifiers(id_column)
    for decision in apply(backend, model, source, "decision"):
        outputs = () if model.flat else model.schema.targets or range(decision.shape[1])
        batch = [Field("prediction", model.predictions_of(decision), outputs if len(outputs) > 1 else ())]
        if probabilities:
            batch.append(
                Field("probability", model.probabilities_of(decision), np.asarray(model.classes).tolist())
            )
        if ids is not None:
            batch.insert(0, Field(str(id_column), labels(ids.address.read(start, start + len(decision)))))
        start += len(decision)
        yield batch


def evaluate(backend: Backend, model: Model, source: Source) -> Scores:
    function = partial(score_piece, alignment(model.schema, source.schema))
    shared = backend.share(model)
    inputs = ((shared, p.start, p.X, p.y, p.weight) for p in source.pieces(backend))
    scores = reduce(lambda left, right: left + right, _warning_at_the_end(backend.map(function, inputs)))
    if not scores.weight:
        raise DpolyError("All sample weights are zero. At least one row needs a positive weight.")
    if isinstance(scores, ClassScores) and not scores.confusion.any():
        raise DpolyError(
            f"No label of the data is one of the model's classes, {np.asarray(model.classes).tolist()}."
        )
    return scores


def predict_rows(method: str, model: Model, start: int, X: Any) -> Any:
    """`model.<method>(X)` in this process, for rows that begin at row `start` of the user's data."""
    result, far = predict_piece(method, None, model, start, X)
    far.warn()
    return result


def predict_piece(method: str, columns: Any, model: Model, start: int, X: Any) -> tuple[Any, FarRows]:
    X, far = checked_features(model, X, start, columns)
    return getattr(model, method)(X), far


def score_piece(
    columns: Any, model: Model, start: int, X: Any, y: Any, weight: Any
) -> tuple[Scores, FarRows]:
    X, far = checked_features(model, X, start, columns)
    raw = model.function.raw(X)
    weight = checked_weights(fetch(weight), start, len(raw))
    y = np.zeros_like(raw) if model.task == "transform" else checked_targets(fetch(y), start)
    outputs = raw.shape[1] if model.classes is None else 1
    if y.shape[1] != outputs or model.classes is None and y.dtype.kind == "U":
        kind = "label" if model.classes is not None else "number(s)"
        raise DpolyError(
            f"The model predicts {outputs} {kind} a row, and y has {y.shape[1]} of type {y.dtype}."
        )
    if model.classes is None:
        return RegressionScores.of(model.predictions_of(raw), y, weight), far
    return ClassScores.of(raw, class_codes(model.classes, y[:, 0]), weight, model.has_probabilities), far
