"""Exports a model of curves and pairs as one rating table, from which its predictions can be computed exactly."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from dpoly.columns.date import Date
from dpoly.errors import DpolyError
from dpoly.linalg.krylov import Floats
from dpoly.models.curves import Input, band_labels
from dpoly.models.model import Model
from dpoly.models.support import MOST_CELLS, cells_of, paired_inputs

# The table's columns that say which values of the data a row applies to.
PLACES = ["column", "kind", "level", "value", "column_2", "kind_2", "level_2", "value_2"]
TEXTS = [name for name in PLACES if not name.startswith("value")]
HEADINGS = [*PLACES, "term", "bend", "factor", "rows", "weight"]
# The `weight` column is rounded to this many digits after the leading digit of the total weight.
WEIGHT_DIGITS = 8
# The `bend` column is dropped as rounding error if no bend exceeds this fraction of the largest term.
ROUNDING = 1e-10


def check_curves_and_pairs(model: Model, form: str) -> None:
    """Refuse a model that is not a sum of terms in one or two simple columns, with a single output.

    `form` names the export format in the error messages.
    """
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
    """Yield (column, index within that column, unique name) for each of the model's inputs.

    An input is one number or one categorical column, so a date has several.
    """
    taken = {column.name for column in model.schema.all_columns}
    for column in model.schema.all_columns:
        for part, name in enumerate([column.name] if column.is_coded else column.labels()):
            while name != column.name and name in taken:
                name += "_"
            yield column, part, name


def level_parts(model: Model) -> list[Floats]:
    """For each input of a model with curves, return what each of its levels adds to the network's projections.

    A level is a knot, a category or the missing value. Each array has the shape (levels, 1 + squares): column
    0 is the linear term, and the others are the neurons' projections. The values are centred on their
    training means.
    """
    assert model.curves is not None
    table, center = model.function.layer.T.copy(), model.function.center
    table[model.curves.common] = 0
    tables, centers = (np.split(each, model.curves.edges[1:-1]) for each in (table, center))
    return [own - mean @ own for own, mean in zip(tables, centers, strict=True)]


@dataclass(frozen=True)
class _Levels:
    """The rows of the rating table that belong to one input.

    `frame` has their labels, and `parts` what each row adds to the network's projections. `sources` has, for
    each row, the index of the model's level whose training counts it shows, or -1 if it has no training rows.
    """

    frame: pd.DataFrame
    parts: Floats
    sources: Any


def rating_table(model: Model) -> pd.DataFrame:
    """Return the model's rating table, whose columns the estimators' `to_table` method describes.

    The terms are centred: a column's terms average to 0, and a pair's terms average to 0 along either column.
    """
    check_curves_and_pairs(model, "A rating table")
    if (curves := model.curves) is None:
        raise DpolyError(
            "A rating table needs curves, and this model has none. Train with --curves or curves=True."
        )
    network, support = model.function.network, model.support
    if (cells := cells_of(pairs := paired_inputs(network.layer, curves), curves)) > MOST_CELLS:
        raise DpolyError(
            f"The model's {len(pairs):,} pairs would take {cells:,} rows, and a table has up to {MOST_CELLS:,}. Train "
            "with fewer pairs (--pair, interaction_cst) or with bands, or export SQL."
        )
    weights, base, frames = network.outputs[:, 0], network.intercept[0], []
    shares = np.split(curves.shares(model.function.center), curves.edges[1:-1])
    totals = support.levels if support else np.full((2, curves.width), np.nan)
    counts, levels = np.split(totals, curves.edges[1:-1], axis=1), []
    fills = iter(() if model.encoding.fills is None else model.encoding.fills.tolist())
    for j, ((column, part, name), parts) in enumerate(
        zip(model_inputs(model), level_parts(model), strict=True)
    ):
        if column.is_coded:
            own = _categories(column, name, parts)
        else:
            own = _numbers(column, part, name, curves.inputs[j], parts, next(fills, None))
        mean = shares[j] @ (parts[:, 0] + parts[:, 1:] ** 2 @ weights)
        terms = own.parts[:, 0] + own.parts[:, 1:] ** 2 @ weights - mean
        # A neuron squares a piecewise-linear function, so a curve is a parabola between two knots. At the
        # fraction s of the way to the next knot, it differs from the straight line by bend * s * (1 - s).
        is_knot = (own.frame["kind"] == "knot").to_numpy()
        bends = np.append(
            -(np.diff(own.parts[:, 1:], axis=0) ** 2) @ weights * (is_knot[:-1] & is_knot[1:]), 0
        )
        frames.append(_rows(own.frame, terms, _counted(counts[j], own)).assign(bend=bends + 0))
        frames += [
            _marker(name, "counts as missing", number) for number in getattr(column, "gap_numbers", ())
        ]
        frames += [_marker(name, text, np.nan) for text in _gap_texts(column)]
        levels.append(own)
        base += mean
    counted = dict(zip(map(tuple, support.pairs), support.cells, strict=True)) if support else {}
    for i, j in pairs:
        both = levels[i].frame.merge(levels[j].frame, how="cross", suffixes=("", "_2"))
        terms = 2 * (levels[i].parts[:, 1:] * weights) @ levels[j].parts[:, 1:].T
        joint = _counted(counted[i, j], levels[i], levels[j]) if (i, j) in counted else (np.nan, np.nan)
        frames.append(_rows(both, terms.ravel(), joint))
    table = pd.concat([*_head(model, base, counts[0].sum(axis=1)), *frames], ignore_index=True)
    table = table.reindex(columns=HEADINGS).assign(factor=np.exp(table["term"].clip(upper=700)))
    table = table.astype(dict.fromkeys(TEXTS, object))
    loss = model.loss_function
    unused = ["factor"] * (loss is None or not (loss.has_log_link or loss.has_probabilities))
    unused += ["bend"] * int(table["bend"].abs().max() <= ROUNDING * table["term"].abs().max())
    # The fit may have held the row weights in float32, so their later digits are noise and are rounded off.
    decimals = WEIGHT_DIGITS - int(np.log10(np.nan_to_num(table["weight"][0]) or 1))
    return table.drop(columns=unused).round({"weight": decimals})


def _head(model: Model, base: float, totals: Floats) -> Iterator[pd.DataFrame]:
    """Yield the table's first rows: the base, whose text says what the terms add up to, and any floor and offset."""
    if model.task == "regress":
        meaning = "log of the prediction" if model.has_log_link("A rating table") else "prediction"
    else:
        meaning = f"{'log odds' if model.has_probabilities else 'score'} of {model.output_names[0]}"
    yield _rows(pd.DataFrame({"kind": ["base"], "level": meaning}), base, totals)
    if model.floor is not None and model.floor[0] == 0:
        yield pd.DataFrame({"kind": ["floor"], "level": "lowest prediction", "value": 0.0})
    if (place := model.schema.offset_place) is not None:
        name = model.schema.all_columns[place].name
        yield pd.DataFrame({"column": [name], "kind": "offset", "level": "added to the terms"})


def _marker(name: str, level: str, value: float) -> pd.DataFrame:
    """Return a table row which says that a number or a text counts as a missing value in the column `name`."""
    return pd.DataFrame({"column": [name], "kind": "marker", "level": level, "value": value})


def _gap_texts(column: Any) -> list[str]:
    """Return the texts, such as "NA", that count as missing values in a categorical column.

    They are listed only if the column pools rare categories. Otherwise a missing value and an unlisted
    category have the same term, so the table need not tell them apart.
    """
    if not (column.is_coded and column.pooled):
        return []
    return [text for text in column.markers if text and text not in column.categories]


def _rows(levels: pd.DataFrame, terms: Any, counts: Any) -> pd.DataFrame:
    return levels.assign(term=terms, rows=np.round(counts[0], 1), weight=counts[1])


def _counted(counts: Floats, *levels: _Levels) -> Floats:
    """Map the training counts of the model's levels to the rows of the table, for one input or for a pair.

    The result has the shape (2, table rows): the number of training rows, and then their total weight.
    """
    padded = np.pad(counts, [(0, 0), *[(0, 1)] * len(levels)])
    return padded[np.ix_([0, 1], *(each.sources for each in levels))].reshape(2, -1)


def _categories(column: Any, name: str, parts: Floats) -> _Levels:
    """Return the table rows of a categorical column: one for each category, then "(other)" and "(missing)".

    If the column does not pool rare categories, the model treats an unknown category as a missing value.
    """
    kinds, texts = (
        ["category"] * column.size + ["other", "missing"],
        [*column.categories, "(other)", "(missing)"],
    )
    places = np.append(np.arange(column.size + 1), column.width)
    sources = np.where((np.arange(len(places)) == column.size) & (not column.pooled), -1, places)
    return _Levels(
        pd.DataFrame({"column": name, "kind": kinds, "level": texts, "value": np.nan}), parts[places], sources
    )


def _numbers(column: Any, part: int, name: str, each: Input, parts: Floats, fill: float | None) -> _Levels:
    """Return the table rows of a numeric input: one for each knot or band, and then one for a missing value.

    If the model replaces missing values by the number `fill`, the last row has that number's terms.
    """
    knots, parts, gap = np.array(each.knots, np.float64), parts.copy(), "(missing)"
    if each.banded:
        texts, knots[0] = band_labels(knots), np.nan
    elif isinstance(column, Date) and not part:
        texts = pd.to_datetime(knots, unit="D").round("s").astype(str).tolist()
    else:
        texts = [f"{value:.12g}" for value in knots]
    if fill is not None:
        (level,), share = each.locate(np.array([fill]))
        step = 0.0 if share is None or not share[0] else share[0] * (parts[level + 1] - parts[level])
        parts[-1], gap = parts[level] + step, f"(missing, taken as {fill:.6g})"
    # The column had no values in training, so the model treats every value in it as missing.
    if getattr(column, "empty", False):
        parts[:] = parts[-1]
    kinds = ["band" if each.banded else "knot"] * len(knots) + ["missing"]
    frame = pd.DataFrame({"column": name, "kind": kinds, "level": [*texts, gap], "value": [*knots, np.nan]})
    return _Levels(frame, parts, np.arange(len(parts)))
