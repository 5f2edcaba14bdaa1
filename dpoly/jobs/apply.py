"""Run a model over a data set, a piece at a time."""

from collections import Counter
from collections.abc import Iterator
from functools import partial, reduce
from typing import Any

import numpy as np

from dpoly.data.blocks import column_range, fetch, filled, labels, numeric
from dpoly.data.frames import InFrame
from dpoly.data.ids import id_type
from dpoly.data.outputs import Batch, Field
from dpoly.data.pieces import Piece
from dpoly.data.source import BLOCK_CELLS, Source
from dpoly.data.store import Store
from dpoly.data.survey import check_range, checked_targets, checked_weights
from dpoly.encoding.alignment import aligned, alignment, warn_of_other_pools
from dpoly.encoding.encoder import warn_of_unseen
from dpoly.engine.local import LocalBackend
from dpoly.engine.protocol import Backend
from dpoly.errors import DpolyError
from dpoly.losses.coding import class_codes
from dpoly.models.extrapolation import FarRows, far_rows
from dpoly.models.model import Model
from dpoly.scores.totals import ClassScores, LabelScores, RegressionScores, Scores


def checked_features(model: Model, X: Any, start: int = 0, columns: Any = None) -> tuple[Any, FarRows]:
    X = aligned(numeric(fetch(X)), columns)
    X = X if np.isnan(model.schema.fills).all() else filled(X, model.schema.fills)
    return X, far_rows(model, X, *column_range(X, start, model.schema, gaps=model.curves is not None))


def apply(backend: Backend, model: Model, source: Source, method: str) -> Iterator[Any]:
    """`model.<method>(X)` for each piece of the rows, in order."""
    function = partial(predict_piece, method, alignment(model.schema, source.schema))
    shared = backend.share(model)
    warn_of_other_pools(model.schema, source.schema)
    # An explanation has a value for each column, however few of them a row stores.
    most = max(BLOCK_CELLS // model.schema.input_count, 1) if method == "explanations" else None
    pieces = Source(source.schema, source.X).pieces(backend, most)
    return _verified(source, backend.map(function, ((shared, piece.start, piece.X) for piece in pieces)))


def _verified(source: Source, results: Iterator[tuple[Any, FarRows]]) -> Iterator[Any]:
    with source.unchanged():
        yield from _warning_at_the_end(results)


def _warning_at_the_end(results: Iterator[tuple[Any, FarRows]]) -> Iterator[Any]:
    far = FarRows()
    for result, more in results:
        far += more
        yield result
    far.warn()


def prediction_batches(
    backend: Backend, model: Model, source: Source, probabilities: bool, threshold: float | None
) -> Iterator[Batch]:
    """The columns that `dpoly predict` writes, for each piece of the rows."""
    for decision in apply(backend, model, source, "decision"):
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


def explanation_batches(backend: Backend, model: Model, source: Source) -> Iterator[Batch]:
    """The columns that `dpoly explain` writes. With several outputs, their headings are OUTPUT:COLUMN."""
    names, outputs = model.explanation_names, model.output_names
    names = names if len(outputs) == 1 else [f"{output}:{name}" for output in outputs for name in names]
    for parts in apply(backend, model, source, "explanations"):
        yield [Field("attribution", np.moveaxis(parts, 1, -1).reshape(len(parts), -1), names, prefixed=False)]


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


def evaluate(backend: Backend, model: Model, source: Source, threshold: float | None = None) -> Scores:
    if model.schema.has_exposure and "layout" in source.schema.reading and not source.schema.has_exposure:
        raise DpolyError(
            "The model predicts a rate, and the data was imported without --exposure. Import it with --like."
        )
    warn_of_other_pools(model.schema, source.schema)
    function = partial(score_piece, alignment(model.schema, source.schema), model.cut(threshold))
    shared = backend.share(model)
    inputs = ((shared, p.start, p.X, p.y, p.weight) for p in source.pieces(backend))
    scores = reduce(lambda left, right: left + right, _verified(source, backend.map(function, inputs)))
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


def predict_frame(method: str, model: Model, frame: InFrame) -> Any:
    """`model.<method>` of raw rows in this process, which are encoded a piece at a time."""
    rows, step = frame.shape[0], max(int(2**22 / max(frame.cells, 1)), 1)
    if not rows:
        raise DpolyError("The data has no rows.")
    unseen = Counter[str]()

    def pieces() -> Iterator[tuple[Any, FarRows]]:
        for start in range(0, rows, step):
            encoded = frame.encode(start, start + step)
            unseen.update(encoded.unseen)
            yield predict_piece(method, None, model, start, encoded.X)

    result = np.concatenate(list(_warning_at_the_end(pieces())))
    warn_of_unseen(unseen)
    return result


def predict_piece(method: str, columns: Any, model: Model, start: int, X: Any) -> tuple[Any, FarRows]:
    X, far = checked_features(model, X, start, columns)
    return getattr(model, method)(X), far


def score_piece(
    columns: Any, cut: float, model: Model, start: int, X: Any, y: Any, weight: Any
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
    if model.loss_function is not None:
        check_range(model.loss_function, model.schema.targets, Piece(start, len(y), y=y, weight=weight))
    if model.task == "multilabel":
        return LabelScores.of(raw, y, weight, model.has_probabilities, cut), far
    if model.classes is None:
        return RegressionScores.of(raw, y, weight, model.loss_function), far
    return ClassScores.of(raw, class_codes(model.classes, y[:, 0]), weight, model.has_probabilities, cut), far
