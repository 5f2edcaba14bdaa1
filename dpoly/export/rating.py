"""A model of curves and pairs as one table, from which its predictions can be computed exactly."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from dpoly.columns.date import Date
from dpoly.errors import DpolyError
from dpoly.linalg.krylov import Floats
from dpoly.models.curves import Input, band_labels
from dpoly.models.model import Model
from dpoly.models.support import MOST_CELLS, cells_of, paired_inputs

PLACES = ["column", "kind", "value", "label", "column_2", "kind_2", "value_2", "label_2"]
HEADINGS = [*PLACES, "term", "bend", "factor", "rows", "weight"]


def check_readable(model: Model, form: str) -> None:
    """Refuses a model that is no sum of tables of one column and of two."""
    if model.kind != "polynomial" or model.function.network.n_cubes:
        raise DpolyError(
            f"{form} holds curves and pairs, and this model has terms of more columns. Train with --layers 0 or "
            "layers=0, at depth 2."
        )
    if model.function.n_outputs > 1:
        raise DpolyError(
            f"{form} is for one target or two classes, and this model has {model.function.n_outputs} outputs."
        )
    for column in model.schema.all_columns:
        if column.kind not in ("number", "category", "date", "time of day", "offset", "identifier"):
            raise DpolyError(
                f"{form} cannot hold the column {column.name!r} ({column}). Export to ONNX instead."
            )


def model_inputs(model: Model) -> Iterator[tuple[Any, int, str]]:
    """For each input: its column, its place among that column's inputs, and a name that no other column has."""
    taken = {column.name for column in model.schema.all_columns}
    for column in model.schema.all_columns:
        for part, name in enumerate([column.name] if column.is_coded else column.labels()):
            while name != column.name and name in taken:
                name += "_"
            yield column, part, name


def level_parts(model: Model) -> list[Floats]:
    """For each input of a model with curves, what each level adds to the projections, (levels, 1 + squares)."""
    assert model.curves is not None
    table, center = model.function.layer.T.copy(), model.function.center
    table[model.curves.common] = 0
    tables, centers = (np.split(each, model.curves.edges[1:-1]) for each in (table, center))
    return [own - mean @ own for own, mean in zip(tables, centers, strict=True)]


def rating_table(model: Model) -> pd.DataFrame:
    """The rows that docs/rating.md describes. Each column's terms average to 0, and so do a pair's along either
    column."""
    check_readable(model, "A rating table")
    if (curves := model.curves) is None:
        raise DpolyError(
            "A rating table needs curves, and this model has none. Train with --curves or curves=True."
        )
    network, parts, support = model.function.network, level_parts(model), model.support
    if (cells := cells_of(pairs := paired_inputs(network.layer, curves), curves)) > MOST_CELLS:
        raise DpolyError(
            f"The model's {len(pairs):,} pairs would take {cells:,} rows, and a table has up to {MOST_CELLS:,}. Train "
            "with fewer pairs (--pair, interaction_cst) or with bands, or export SQL."
        )
    weights, shares = (
        network.outputs[:, 0],
        np.split(curves.shares(model.function.center), curves.edges[1:-1]),
    )
    base, levels, frames = network.intercept[0], [], []
    for j, ((column, part, name), each, own) in enumerate(
        zip(model_inputs(model), curves.inputs, parts, strict=True)
    ):
        terms = own[:, 0] + own[:, 1:] ** 2 @ weights
        base += (mean := shares[j] @ terms)
        levels.append(_levels(model, column, part, name, each, j))
        # A square is a parabola between two knots.
        bends = np.zeros(len(own))
        bends[:-2] = (
            -(np.diff(own[:-1, 1:], axis=0) ** 2) @ weights * (each.knots is not None and not each.banded)
        )
        counts = support.levels[:, curves.edges[j] : curves.edges[j + 1]] if support else (np.nan, np.nan)
        frames.append(_rows(levels[j], terms - mean, counts, bend=bends + 0))
    counted = dict(zip(map(tuple, support.pairs), support.cells, strict=True)) if support else {}
    for i, j in pairs:
        both = levels[i].merge(levels[j], how="cross", suffixes=("", "_2"))
        terms = 2 * (parts[i][:, 1:] * weights) @ parts[j][:, 1:].T
        frames.append(
            _rows(
                both,
                terms.ravel(),
                [np.ravel(each) for each in counted[i, j]] if (i, j) in counted else (np.nan, np.nan),
            )
        )
    totals = support.levels[:, : curves.edges[1]].sum(axis=1) if support else (np.nan, np.nan)
    first = [_rows(pd.DataFrame({"kind": ["base"]}), base, totals)]
    if model.floor is not None and model.floor[0] == 0:
        first.append(pd.DataFrame({"kind": ["floor"], "term": 0.0}))
    if (place := model.schema.offset_place) is not None:
        first.append(pd.DataFrame({"kind": ["offset"], "column": model.schema.all_columns[place].name}))
    table = pd.concat([*first, *frames], ignore_index=True).reindex(columns=HEADINGS)
    loss = model.loss_function
    has_factors = loss is not None and (loss.has_log_link or loss.has_probabilities)
    return table.assign(factor=np.exp(table["term"])) if has_factors else table.drop(columns="factor")


def _rows(levels: pd.DataFrame, terms: Any, counts: Any, **more: Any) -> pd.DataFrame:
    return levels.assign(term=terms, **more, rows=np.round(counts[0], 1), weight=counts[1])


def _levels(model: Model, column: Any, part: int, name: str, each: Input, j: int) -> pd.DataFrame:
    """The kind, the value and a label of each level."""
    if each.knots is None:
        kinds, values = (
            ["category"] * column.size + ["other"] * column.pooled,
            [*column.categories, *[None] * column.pooled],
        )
        labels = column.names()
    else:
        kinds, values = ["band" if each.banded else "knot"] * len(each.knots), each.knots.tolist()
        labels = band_labels(each.knots) if each.banded else [f"{value:.6g}" for value in values]
        if isinstance(column, Date) and not part:
            labels = pd.to_datetime(each.knots, unit="D").round("s").astype(str).tolist()
    # Where gaps are filled, the value of the missing level is the number that stands in for them.
    numbers = sum(other.knots is not None for other in model.curves.inputs[:j])  # type: ignore[union-attr]
    fill = (
        None if each.knots is None or model.encoding.fills is None else float(model.encoding.fills[numbers])
    )
    gaps = "".join(f" or {number:g}" for number in getattr(column, "gap_numbers", ()))
    return pd.DataFrame(
        {
            "column": name,
            "kind": [*kinds, "missing"],
            "value": pd.Series([*values, fill], dtype=object),
            "label": [*labels, f"(missing{gaps})"],
        }
    )
