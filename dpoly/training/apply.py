"""Run a model over a data set, a piece at a time."""

from collections.abc import Iterator
from functools import partial, reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dpoly.data.blocks import class_codes, column_range, fetch, labels, numeric
from dpoly.data.outputs import Batch, Field
from dpoly.data.source import Source
from dpoly.data.store import Store
from dpoly.data.survey import checked_targets, checked_weights
from dpoly.engine.protocol import Backend
from dpoly.errors import DpolyError
from dpoly.models.model import Model
from dpoly.models.schema import Column, Schema, name_key
from dpoly.models.scores import ClassScores, RegressionScores, Scores


def alignment(wanted: Schema, given: Schema) -> NDArray[np.intp] | None:
    """For each of a model's features its column in the data, or -1 for zeros. None if they are in place.

    Features match by name, or by libsvm index. The data may lack categories and indices, but no column.
    """
    bases = [schema.reading.get("index_base") for schema in (wanted, given)]
    named = wanted.names is not None and given.names is not None
    if None not in bases:
        places = np.arange(wanted.width) + bases[0] - bases[1]  # type: ignore[operator]
        places[places >= given.width] = -1
    elif wanted.columns and given.columns and (named or len(wanted.columns) == len(given.columns)):
        places = _places(
            *(
                [(c.name if named else f"x{i}", c) for i, c in enumerate(s.columns or ())]
                for s in (wanted, given)
            )
        )
    elif wanted.width != given.width:
        raise DpolyError(f"The model takes {wanted.width} features, and the data has {given.width}.")
    else:
        return None
    return None if np.array_equal(places, np.arange(given.width)) else places


def _places(wanted: list[tuple[str, Column]], given: list[tuple[str, Column]]) -> NDArray[np.intp]:
    exact = {
        feature: i for i, feature in enumerate(f for name, column in given for f in column.features(name))
    }
    loose = {name_key(feature): i for feature, i in exact.items()}
    text = {name_key(name) for name, column in given if column.categories is not None}
    places, missing = [], []
    for name, column in wanted:
        for feature in column.features(name):
            places.append(exact.get(feature, loose.get(name_key(feature), -1)))
            if places[-1] < 0 and (column.categories is None or name_key(name) not in text):
                missing.append(feature)
    if missing:
        more = f" and {len(missing) - 1} more" if missing[1:] else ""
        raise DpolyError(f"The data lacks the column {missing[0]!r}{more}, which the model needs.")
    return np.array(places)


def checked_features(model: Model, X: Any, start: int = 0, columns: NDArray[np.intp] | None = None) -> Any:
    X = numeric(fetch(X))
    if columns is not None:
        X = X[:, np.maximum(columns, 0)]
        X = X if columns.min() >= 0 else numeric(X * (columns >= 0))
    column_range(X, start, model.schema.names)
    return X


def apply(backend: Backend, model: Model, source: Source, method: str) -> Iterator[Any]:
    """`model.<method>(X)` for each piece of the rows, in order."""
    function = partial(predict_piece, method, alignment(model.schema, source.schema))
    shared = backend.share(model)
    return backend.map(
        function, ((shared, p.start, p.X) for p in Source(source.schema, source.X).pieces(backend))
    )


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
    scores = reduce(lambda left, right: left + right, backend.map(function, inputs))
    if not scores.weight:
        raise DpolyError("All sample weights are zero. At least one row needs a positive weight.")
    if isinstance(scores, ClassScores) and not scores.confusion.any():
        raise DpolyError(
            f"No label of the data is one of the model's classes, {np.asarray(model.classes).tolist()}."
        )
    return scores


def predict_piece(method: str, columns: Any, model: Model, start: int, X: Any) -> Any:
    return getattr(model, method)(checked_features(model, X, start, columns))


def score_piece(columns: Any, model: Model, start: int, X: Any, y: Any, weight: Any) -> Scores:
    raw = model.function.raw(checked_features(model, X, start, columns))
    weight = checked_weights(fetch(weight), start, len(raw))
    y = np.zeros_like(raw) if model.task == "transform" else checked_targets(fetch(y), start)
    outputs = raw.shape[1] if model.classes is None else 1
    if y.shape[1] != outputs or model.classes is None and y.dtype.kind == "U":
        kind = "label" if model.classes is not None else "number(s)"
        raise DpolyError(
            f"The model predicts {outputs} {kind} a row, and y has {y.shape[1]} of type {y.dtype}."
        )
    if model.classes is None:
        return RegressionScores.of(raw, y, weight)
    return ClassScores.of(raw, class_codes(model.classes, y[:, 0]), weight, model.has_probabilities)
