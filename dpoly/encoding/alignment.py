"""Matching the features of new data to those of a model."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dpoly.errors import DpolyError
from dpoly.models.schema import Column, Schema, match_names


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


def aligned(X: Any, places: NDArray[np.intp] | None) -> Any:
    """The dense or CSR features of the data, in the places that `alignment` gave."""
    if places is None:
        return X
    X = X[:, np.maximum(places, 0)]
    if hasattr(X, "indptr"):
        return X if places.min() >= 0 else (X * (places >= 0)).tocsr()
    X[:, places < 0] = 0
    return X


def lacking(names: Sequence[str]) -> DpolyError:
    more = f" and {len(names) - 1} more" if names[1:] else ""
    return DpolyError(f"The data lacks the column {names[0]!r}{more}, which the model needs.")


def _places(wanted: list[tuple[str, Column]], given: list[tuple[str, Column]]) -> NDArray[np.intp]:
    """Columns of one name and kind are matched directly. Any other is looked for by its features' names."""
    starts = np.cumsum([0, *(column.width for _, column in given)])
    partners = match_names([name for name, _ in wanted], [name for name, _ in given])
    places: list[Any] = []
    missing, features = [], None
    for (name, column), partner in zip(wanted, partners, strict=True):
        if partner is not None and (other := given[partner][1]).kind == column.kind:
            own = range(column.width)
            found = own if column.categories == other.categories else match_names(*_categories(column, other))
            places += [-1 if place is None else starts[partner] + place for place in found]
            continue
        if features is None:
            labels = ([f for name, column in side for f in column.features(name)] for side in (wanted, given))
            features = match_names(*labels)
        own_features = features[len(places) : len(places) + column.width]
        if None in own_features and partner is not None:
            raise DpolyError(
                f"The column {name!r} is {other.kind} in the data, and {column.kind} in the model. Import the data "
                "with --like."
            )
        missing += [name] * (None in own_features)
        places += own_features
    if missing:
        raise lacking(missing)
    return np.array(places)


def _categories(*columns: Column) -> list[Sequence[str]]:
    return [column.categories or () for column in columns]
