"""Matching the features of new data to those of a model."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from dpoly.errors import DpolyError
from dpoly.models.schema import Column, Schema, name_key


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
