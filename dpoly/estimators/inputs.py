"""Converts an estimator's arguments (arrays of any kind, and frames of raw rows) to a `Source` or to arrays."""

from dataclasses import dataclass, replace
from datetime import date
from numbers import Real
from typing import Any

import dask
import numpy as np
import pandas as pd
import scipy.sparse
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import _check_sample_weight, column_or_1d, validate_data

from dpoly.columns.base import FIT_HINTS, Column, Hints
from dpoly.columns.counting import MAX_VALUES
from dpoly.columns.hashed import Hashed
from dpoly.columns.number import Number as NumberColumn
from dpoly.errors import DpolyError
from dpoly.estimators.arrays import as_array, is_from
from dpoly.estimators.containers import (
    Labelled,
    paired,
    plain_features,
    plain_values,
    row_axis_of,
    targets_in_order,
)
from dpoly.models.schema import MAX_WIDTH, Schema
from dpoly.options import ByName, Number, OneOf, Options, option
from dpoly.readers.frames import column_names, frame_schema, frame_values, is_all_numbers, is_frame
from dpoly.sources.matching import label_texts, labelled_schema, places_of
from dpoly.sources.source import Source

# The options for scikit-learn's input checks. Its test for NaN and infinity is off, because dpoly handles
# those values itself, and its errors name the row and the column.
CHECKS: dict[str, Any] = {"accept_sparse": "csr", "dtype": "numeric", "ensure_all_finite": False}


@dataclass(frozen=True)
class TextOptions(Options):
    """The estimators' parameters that decide how the text columns of a frame become features."""

    min_count: int | None = option(
        None,
        Number(1, whole=True, words=(None,)),
        "Categories that occur in fewer rows than this are pooled into one. By default, those that occur once "
        "are pooled, in columns of over 100 categories.",
    )
    max_categories: int | None = option(
        None,
        Number(1, MAX_VALUES, whole=True, words=(None,)),
        "The largest number of categories of a column that keep a feature of their own. The rarer ones are "
        "pooled into one.",
    )
    hashed: Any = option(
        None,
        ByName(Number(2, MAX_WIDTH, whole=True)),
        "The text columns to hash, each with its number of buckets, such as `{'user': 65536}`.",
    )
    letter_case: str | None = option(
        None,
        OneOf(None, "merge", "keep"),
        "`'merge'` makes `Red` and `red` one category, and `'keep'` makes them two. By default they are merged, "
        "unless the column's values look like codes.",
    )


def is_distributed(value: Any) -> bool:
    """Whether the value is dask or zarr data, which is processed on the current client if there is one."""
    value = value.X if is_from("anndata", value) else value
    return dask.is_dask_collection(value) or is_from("zarr", value)


def values_for(schema: Schema, X: Any) -> tuple[Any, Schema]:
    """Prepare X for a model with this `schema`. Return its values and the schema that describes them.

    A frame's columns are put in the model's order. Raw rows with text or dates are parsed by the model's
    columns, and then the returned schema is the model's own.
    """
    X = _as_frame(plain_features(X, schema.reading.get("row_axis")), raw=not schema.is_plain)
    if isinstance(X, Labelled):
        return X.array, labelled_schema(len(X.labels), X.labels, None, {})
    if not is_frame(X):
        shape = X.shape if hasattr(X, "shape") else np.asarray(X).shape
        return X, Schema(shape[-1] if shape else 0)
    places = places_of(schema, label_texts(list(X.columns)), column_names(X) is not None)
    X = X if places is None or places == list(range(len(X.columns))) else X.iloc[:, places]
    if schema.is_plain and is_all_numbers(X):
        return X, Schema(len(X.columns))
    if places is None and schema.is_plain and len(X.columns) != schema.width:
        # The frame has another number of columns than the model. Some of them may hold vectors, whose entries
        # together make up the model's numeric features.
        schema = replace(frame_schema(X, None, {}, Hints()), reading={"header": False})
    if len(X.columns) != len(schema.all_columns):
        raise DpolyError(
            f"The model takes {len(schema.all_columns)} columns, and the data has {len(X.columns)}."
        )
    return frame_values(X, schema), schema


def _as_frame(X: Any, raw: bool) -> Any:
    """Convert a list of rows or an array of objects to a pandas frame if it holds text or other non-numbers.

    With `raw`, which means that the model has columns that need parsing, it is converted whatever it holds.
    """
    if isinstance(X, list | tuple) and X and isinstance(X[0], list | tuple | dict):
        is_raw = raw or isinstance(X[0], dict) or not all(isinstance(cell, Real) for row in X for cell in row)
        return pd.DataFrame(X) if is_raw else X
    if (
        raw
        and not is_frame(X)
        and len(getattr(X, "shape", np.shape(X) if isinstance(X, list) else (0, 0))) == 1
    ):
        raise DpolyError(
            "X has one dimension, and must be a frame of rows. One row of a frame is X.iloc[[i]]."
        )
    if isinstance(X, np.ndarray) and X.ndim == 2 and X.dtype.kind in "OU":
        return pd.DataFrame(X) if raw or any(isinstance(value, str | date) for value in X.flat) else X
    return X


def training_source(
    estimator: Any,
    X: Any,
    y: Any,
    weight: Any,
    groups: Any,
    task: str,
    like: Schema | None = None,
    text: TextOptions | None = None,
) -> Source:
    """Build the `Source` of training rows from the arguments of `fit`.

    Numeric arrays in memory go through scikit-learn's input checks. For a warm start, `like` is the schema of
    the earlier model.
    """
    targets = None if is_distributed(y) and not hasattr(y, "to_dask_array") else _target_names(y)
    row_axis = row_axis_of(X, y, weight, groups)
    X, y, weight, groups = paired(X, y, weight, groups, row_axis=row_axis)
    X, text = _as_frame(X, raw=like is not None and not like.is_plain), text or TextOptions()
    if like is not None:
        _check_same_choices(like, text)
    known = _known_columns(like, X) if like and is_frame(X) else None
    if known is None and like is not None and (like.columns is not None or "column_labels" in like.reading):
        X, schema = values_for(like, X)
    elif is_frame(X) and (known or text.hashed or not is_all_numbers(X)):
        usual = Hints(max_categories=text.max_categories, letter_case=text.letter_case)
        hashed = {
            name: replace(usual, kind=Hashed.kind, buckets=n) for name, n in (text.hashed or {}).items()
        }
        schema = frame_schema(X, targets, hashed, usual, known or ())
        choices = {name: getattr(text, name) for name in FIT_HINTS}
        X, schema = frame_values(X, schema), replace(schema, reading=schema.reading | choices)
    else:
        for name in (name for name, value in text.parameters().items() if value is not None):
            raise DpolyError(f"{name} is for the text columns of a frame, and X has none. Leave it out.")
        names, labels = (
            column_names(X),
            X.labels if isinstance(X, Labelled) else list(X.columns) if is_frame(X) else None,
        )
        X = X.array if isinstance(X, Labelled) else X
        X = X if is_distributed(X) else validate_data(estimator, X, **CHECKS)
        schema = (
            Schema(0, tuple(map(NumberColumn, names)), targets)
            if names
            else labelled_schema(0, labels, targets, {})
        )
    features = as_array(X)
    if y is None and estimator.__sklearn_tags__().target_tags.required:
        raise DpolyError(f"{type(estimator).__name__} requires y to be passed, but the target y is None.")
    if y is not None and not is_distributed(y):
        y = y.toarray() if scipy.sparse.issparse(y) and task == "multilabel" else y
        y = column_or_1d(y, warn=True) if task == "classify" else as_amounts(y)
        if task == "classify" and y.dtype.kind == "f" and np.isfinite(y).all():
            check_classification_targets(y)
    if weight is not None and not is_distributed(weight) and not is_distributed(X):
        weight = _check_sample_weight(weight, np.empty((features.shape[0], 0)))
    rest = (None if value is None else as_array(value) for value in (y, weight, groups))
    if schema.columns is None and features.cells < features.shape[-1]:
        schema = replace(schema, reading={**schema.reading, "sparse": True})
    if isinstance(row_axis, str):
        schema = replace(schema, reading={**schema.reading, "row_axis": row_axis})
    return Source(replace(schema, width=features.shape[-1]), features, *rest)


def _check_same_choices(like: Schema, text: TextOptions) -> None:
    """Refuse a warm start whose text options differ from the earlier fit's, since they would change the features."""
    changed = [
        name
        for name in FIT_HINTS
        if name in like.reading and getattr(text, name) not in (None, like.reading[name])
    ]
    buckets = {column.name: getattr(column, "buckets", None) for column in like.columns or ()}
    if any(buckets.get(name, count) != count for name, count in (text.hashed or {}).items()):
        changed.append("hashed")
    if changed:
        raise DpolyError(
            f"A warm start reads text columns as the earlier fit did, and {changed[0]} has changed since. Give it its "
            "earlier value, or fit afresh with warm_start=False."
        )


def _known_columns(like: Schema, X: Any) -> list[Column | None] | None:
    """For a warm start, return the earlier model's column for each column of the frame X, or None for a new one.

    A column that was empty in the earlier fit counts as new. The result is None instead of a list if the
    earlier schema can be used for X unchanged, or if the columns cannot be matched.
    """
    names, labels = column_names(X), label_texts(list(X.columns))
    places = places_of(like, labels, names is not None)
    if like.is_named and names and places is not None:
        is_same = (
            like.is_plain
            and len(names) == len(places)
            and not any(getattr(c, "empty", False) for c in like.all_columns)
        )
        known = dict(zip(places, like.all_columns, strict=True))
        return (
            None
            if is_same
            else [None if getattr(known.get(j), "empty", False) else known.get(j) for j in range(len(names))]
        )
    return (
        list(like.all_columns)
        if not like.is_plain and places is None and len(labels) == len(like.all_columns)
        else None
    )


def labelled_source(schema: Schema, X: Any, y: Any, weight: Any) -> Source:
    """Build a `Source` of rows with targets, on which to validate or score a model that has this schema."""
    X, y, weight = paired(
        X, targets_in_order(y, schema.targets), weight, row_axis=schema.reading.get("row_axis")
    )
    X, given = values_for(schema, X)
    y = y.toarray() if scipy.sparse.issparse(y) else y
    return Source(given, as_array(X), *(None if value is None else as_array(value) for value in (y, weight)))


def as_amounts(y: Any) -> Any:
    """Convert regression targets in memory to an array. Text such as "$5" is parsed as it would be in a file."""
    if (values := np.asarray(y)).dtype.kind not in "OU" or values.ndim not in (1, 2):
        return values
    frame = pd.DataFrame(values, columns=_target_names(y) or ["y"] * (values.ndim == 1) or None)
    schema = frame_schema(frame, None, {}, Hints())
    if not all(isinstance(column, NumberColumn) for column in schema.all_columns):
        return values
    return frame_values(frame, schema).reshape(values.shape)


def has_several_columns(y: Any) -> bool:
    """Whether y is two-dimensional with more than one column, which makes a classifier's task multilabel."""
    y = plain_values(y)
    shape = y.shape if hasattr(y, "shape") else np.asarray(y, dtype=object).shape
    return len(shape) == 2 and shape[1] > 1


def _target_names(y: Any) -> tuple[str, ...] | None:
    """Return the names of y's columns, or the name of a series, or None unless all are non-empty strings."""
    names: list[Any] = column_names(plain_values(y)) or [getattr(y, "name", None)]
    return tuple(names) if all(isinstance(name, str) and name for name in names) else None
