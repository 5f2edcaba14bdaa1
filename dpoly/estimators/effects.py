"""A model's explanations as pandas objects, with the user's names."""

from dataclasses import dataclass
from typing import Any

import dask
import numpy as np
import pandas as pd

from dpoly.models.axes import Axis
from dpoly.models.model import Model


@dataclass(frozen=True)
class Effects:
    """A model's raw prediction as a sum of terms, which an estimator's `effects` method returns.

    The raw prediction is the baseline, plus a curve for each column, plus a surface for each pair of columns. A
    model with cubes or product layers also has terms of three columns and more. The terms are the functional
    ANOVA under the columns' training distributions, taken as independent. So a curve averages to 0, and so does
    every row and column of a surface, when the values are weighted by their shares of the training rows.

    Attributes
    ----------
    baseline : float or pandas.Series
        The mean raw prediction. With several outputs it is a series with a value for each.
    curves : dict of str to pandas.DataFrame
        A frame for each column, and for each part of a date, with the most important first. Its index holds the
        column's values, with a null for a missing value. Its columns are `effect` (with several outputs,
        `effect_NAME` for each) and `share`, the fraction of the training rows at that value, or NaN if unknown.
    pairs : dict of (str, str) to pandas.DataFrame
        A frame for each of the strongest pairs. Its index holds the first column's values, and its columns the
        second's, or with several outputs pairs (output, value). A surface has at most the 500 most frequent
        categories of a column, or with product layers 24 values of each column.
    left_out : float
        The fraction of the raw prediction's variance that the curves and these pairs do not show.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from dpoly import GECORegressor
    >>> X, y = load_diabetes(return_X_y=True, as_frame=True)
    >>> effects = GECORegressor(layers=0).fit(X, y).effects(n_pairs=3)
    >>> list(effects.curves["bmi"].columns)
    ['effect', 'share']
    """

    baseline: float | pd.Series
    curves: dict[str, pd.DataFrame]
    pairs: dict[tuple[str, str], pd.DataFrame]
    left_out: float


def effects_of(model: Model, n_pairs: int) -> Effects:
    """Build the `Effects` of a model, with surfaces for its `n_pairs` strongest pairs."""
    parts, outputs = model.decomposition, model.output_names
    single, axes = len(outputs) == 1, parts.axes
    headings = ["effect"] if single else [f"effect_{output}" for output in outputs]
    curves, pairs = {}, {}
    for j in np.argsort(-parts.variances(), kind="stable"):
        curves[axes[j].name] = curve = pd.DataFrame(parts.curve(j), _index(axes[j]), headings)
        curve["share"] = np.nan if axes[j].shown_shares is None else axes[j].shown_shares
    for i, j, _ in (strongest := parts.strongest_pairs(n_pairs)):
        rows, columns = (axes[n].spaced(parts.pair_values) for n in (i, j))
        labels = _index(axes[i])[rows], _index(axes[j])[columns]
        frames = [pd.DataFrame(surface, *labels) for surface in parts.surface(i, j, rows, columns)]
        pairs[axes[i].name, axes[j].name] = frames[0] if single else pd.concat(frames, axis=1, keys=outputs)
    baseline = float(parts.baseline[0]) if single else pd.Series(parts.baseline, outputs)
    return Effects(baseline, curves, pairs, model.left_out(strongest))


def _index(axis: Axis) -> pd.Index:
    """Return the values at which an input's curve is shown, as a pandas index of dates, categories or numbers."""
    if axis.kind == "date":
        return pd.to_datetime(pd.Index(axis.values, float, name=axis.name), unit="D").round("s")
    return pd.Index(axis.values, object if axis.kind == "category" else float, name=axis.name)


def explanation_frame(model: Model, parts: Any, rows: Any) -> Any:
    """Turn `parts`, the result of `Model.explanations`, into a frame with named columns.

    The frame is a lazy dask frame if `parts` is a dask array. It takes the index of `rows` if that is a
    frame.
    """
    columns: Any = model.explanation_names
    if parts.ndim == 3:
        columns = pd.MultiIndex.from_product([model.output_names, columns])
    if not dask.is_dask_collection(parts):
        return _frame(parts, columns, rows.index if isinstance(rows, pd.DataFrame) else None)
    from dask.dataframe import from_delayed
    from dask.dataframe.utils import make_meta

    blocks, meta = parts.to_delayed().ravel(), pd.DataFrame(columns=columns, dtype=float)
    indexed = hasattr(rows, "divisions") and rows.npartitions == len(blocks)
    indices = rows.index.to_delayed() if indexed else [None] * len(blocks)
    frames = [
        dask.delayed(_frame)(block, columns, index) for block, index in zip(blocks, indices, strict=True)
    ]
    if indexed:
        return from_delayed(frames, meta.set_axis(make_meta(rows).index), rows.divisions, verify_meta=False)
    return from_delayed(frames, meta, verify_meta=False)


def _frame(parts: Any, columns: Any, index: Any) -> pd.DataFrame:
    return pd.DataFrame(np.moveaxis(parts, 1, -1).reshape(len(parts), len(columns)), index, columns)
