"""Exports a whole model as one ONNX graph, from raw columns to labels and probabilities or to the prediction.

Running a node takes about a microsecond however small its tensors are, so all columns of one kind share their
nodes.
"""

from typing import Any

import numpy as np

from dpoly.columns.date import Date
from dpoly.errors import DpolyError
from dpoly.export.graph import Graph
from dpoly.export.inputs import Inputs, column_inputs
from dpoly.files import Location, check_target
from dpoly.linalg.krylov import Floats
from dpoly.models.curves import Curves
from dpoly.models.model import Model
from dpoly.models.schema import Schema

# Export in float32 is refused if it would round a column's values by more than this fraction of their range.
LOST_SHARE = 1e-3
# A model without curves that was fitted on more sparse features than this takes the inputs `indices` and
# `values`, instead of a dense matrix.
SPARSE_WIDTH = 2048


def export_raw(
    model: Model, path: Location, dtype: str, overwrite: bool, interval: float | None = None
) -> dict[str, Any]:
    """Write the model's ONNX graph, and return the names and types of its inputs and outputs.

    If `interval` is given, the graph also outputs the ends of a prediction interval with that coverage.
    """
    factors, of_spread = None if interval is None else model.interval_factors(interval), []
    graph, schema, polynomial = Graph(dtype), model.schema, model.function
    check_target(path, overwrite)
    _check_precision(graph, model)
    graph.check_size(polynomial.size)
    sparse = "index_base" in schema.reading or schema.reading.get("sparse")

    def project_with_spread(layer: Floats) -> str:
        """Like `project`, and also compute the features' part of the log spread, which is left in `of_spread`."""
        weights = model.spread.weights  # type: ignore[union-attr]
        own, other = graph.several(
            "Split", 2, project(np.vstack([layer, weights])), [len(layer), len(weights)], axis=1
        )
        of_spread.append(other)
        return own

    def project(layer: Floats) -> str:
        """Add the graph's inputs, and the nodes that multiply the centred features by `layer.T`."""
        # `table` has a row of weights for each feature, and a last row of zeros for values that have no
        # feature.
        table, center = np.pad(layer.T, ((0, 1), (0, 0))), np.append(polynomial.center, 0)
        if model.curves is not None:
            return _curved(graph, column_inputs(graph, model.encoding), table, center, model.curves)
        if sparse and schema.width > SPARSE_WIDTH:
            return _indexed(graph, table, center, schema.reading.get("index_base") or 0)
        return _plain(graph, column_inputs(graph, model.encoding), table, center, schema)

    # A model of two classes has one raw prediction r. `mixing` turns it into the two scores (-r/2, r/2), so
    # that ArgMax and Softmax apply as they do to more classes.
    binary = model.classes is not None and len(model.classes) == 2
    mixing = np.array([[-0.5, 0.5]]) if binary else np.eye(polynomial.n_outputs)
    raw = polynomial.onnx_raw(graph, project if factors is None else project_with_spread, mixing)
    if (place := schema.offset_place) is not None:
        raw = graph("Gemm", graph.input(schema.all_columns[place].name, graph.dtype, 1), mixing, raw)
    if model.task != "regress":
        _class_outputs(graph, model, raw, mixing.shape[1])
    else:
        raw, prediction = _amounts(graph, model, raw)
        ends = [] if factors is None else _interval(graph, model, raw, prediction, of_spread[0], factors)
        _output(graph, prediction, "prediction", polynomial.n_outputs, model.flat)
        for name, end in zip(("lower", "upper"), ends, strict=False):
            _output(graph, end, name, model.n_targets, model.n_targets == 1)
    classes = None if model.classes is None else model.classes.tolist()
    dates = [column for column in schema.columns or () if isinstance(column, Date)]
    graph.save(
        path,
        {
            "task": model.task,
            "loss": model.loss,
            "classes": classes,
            "targets": schema.targets,
            "quantiles": model.quantiles or None,
            "interval": interval,
            "dates": [column.name for column in dates],
            "zones": {column.name: column.zone for column in dates if column.zone},
        },
        overwrite,
    )
    return graph.signature()


def _check_precision(graph: Graph, model: Model) -> None:
    """Refuse float32 if a numeric column's range is too small, relative to its values, to survive the rounding."""
    if model.ranges is None or graph.dtype == np.float64:
        return
    low, high = model.ranges
    lost = (high > low) & (np.spacing(np.maximum(-low, high).astype(np.float32)) > LOST_SHARE * (high - low))
    for j in np.flatnonzero(lost)[:1]:
        name = [
            name for column in model.schema.all_columns if not column.is_coded for name in column.labels()
        ][j]
        raise DpolyError(
            f"float32 has too little precision to tell the values of {name!r} apart. Export in float64."
        )


def _indexed(graph: Graph, table: Floats, center: Floats, base: int) -> str:
    """Add the sparse inputs `indices` and `values`, and the nodes that compute the projections from them.

    Indices count from `base`. An index outside the model's features selects the last row of `table`, which is
    0.
    """
    indices, values = (
        graph.input("indices", np.int64, "entries"),
        graph.input("values", graph.dtype, "entries"),
    )
    rows = graph("Clip", graph("Sub", indices, base), -1, len(table) - 1)
    weighted = graph("Mul", graph("Gather", table, rows), graph("Unsqueeze", values, [2]))
    return graph("Sub", graph("ReduceSum", weighted, [1], keepdims=0), center @ table)


def _plain(graph: Graph, inputs: Inputs, table: Floats, center: Floats, schema: Schema) -> str:
    """Add the nodes that compute the projections of a model without curves.

    Numeric features are multiplied by their rows of `table`, and categories look up their rows.
    """
    columns, numbers = schema.columns or (), inputs.numbers
    widths = [column.width for column in columns]
    coded = (
        np.repeat([column.is_coded for column in columns], widths)
        if columns
        else np.zeros(schema.width, bool)
    )
    features = np.flatnonzero(~coded)
    subtracted = np.zeros_like(center)
    subtracted[features] = center[features].astype(graph.dtype)
    projections = graph.constant((subtracted - center) @ table)
    if numbers:
        projections = graph("Gemm", graph("Sub", numbers, subtracted[features]), table[features], projections)
    if inputs.levels:
        spans = np.split(np.arange(len(coded)), np.cumsum(widths))
        # In the look-up table, each column's rows are followed by a row of zeros, which is selected by values
        # that have no feature, such as missing ones.
        rows = [np.append(span, -1) for span, column in zip(spans, columns, strict=False) if column.is_coded]
        looked_up = graph(
            "Gather", table[np.concatenate(rows)], _rows(graph, inputs.levels, [0, *map(len, rows)])
        )
        projections = graph("Add", projections, graph("ReduceSum", looked_up, [1], keepdims=0))
    return projections


def _rows(graph: Graph, levels: list[str], sizes: list[int]) -> str:
    """Turn each column's level indices into row numbers of one table that holds all columns' levels in turn.

    `sizes` holds the row at which the first column starts, followed by each column's number of levels.
    """
    return graph.concat(
        [graph("Add", own, first) for own, first in zip(levels, np.cumsum(sizes), strict=False)]
    )


def _curved(graph: Graph, given: Inputs, table: Floats, center: Floats, curves: Curves) -> str:
    """Add the nodes that compute the projections of a model with curves.

    Each input adds the row of the table `starts` for its category, or for the segment between knots in which
    its number lies. A number also adds its distance from the segment's lower knot, times that segment's row
    of `slopes`.
    """
    numbers, features = given.numbers, [j for j, each in enumerate(curves.inputs) if each.knots is not None]
    texts = [j for j, each in enumerate(curves.inputs) if each.knots is None]
    table[curves.common] = 0
    offset = center @ table
    # Every row has exactly one level of the first input, so the constant that centres the features can be
    # folded into that input's weights.
    if not curves.inputs[0].tags:
        table[: curves.edges[1]] -= offset
    inputs, levels = curves.inputs, np.split(table[:-1], curves.edges[1:-1])
    knots = [np.asarray(inputs[feature].knots) for feature in features]
    for i, feature in enumerate(features):
        if inputs[feature].banded:
            knots[i], bands = inputs[feature].steps()
            levels[feature] = levels[feature][[*bands, -1]]
    # A numeric input has one segment below its first knot, one that starts at each knot, and a last one for
    # missing values.
    starts = [np.vstack([levels[feature][:1], levels[feature]]) for feature in features] + [
        levels[j] for j in texts
    ]
    firsts = np.cumsum([0, *map(len, starts)])
    rows, parts = [], []
    if numbers:
        lower = np.concatenate([np.pad(each, 1) for each in knots])
        slopes = [
            np.diff(levels[f][:-1], axis=0) / np.diff(each)[:, None] * (not inputs[f].banded)
            for f, each in zip(features, knots, strict=True)
        ]
        rows.append(segment := _segments(graph, numbers, knots, firsts))
        distance = graph(
            "Sub", graph("Where", graph("IsNaN", numbers), 0.0, numbers), graph("Gather", lower, segment)
        )
        slope = graph("Gather", np.vstack([np.pad(each, ((1, 2), (0, 0))) for each in slopes]), segment)
        parts.append(graph("Mul", graph("Unsqueeze", distance, [2]), slope))
    if texts:
        rows.append(_rows(graph, given.levels, [firsts[len(features)], *(len(levels[j]) for j in texts)]))
    parts.append(graph("Gather", np.vstack(starts), graph.concat(rows)))
    total = graph("ReduceSum", graph.concat(parts), [1], keepdims=0)
    return graph("Sub", total, offset) if curves.inputs[0].tags else total


def _segments(graph: Graph, numbers: str, knots: list[Floats], firsts: Any) -> str:
    """Add the nodes that find the segment between knots in which each number lies.

    The segments of input j are numbered from `firsts[j]`. ONNX has no binary search, so each input gets a
    decision tree that performs one.
    """
    nodes: list[dict[str, Any]] = []
    leaves: list[tuple[int, int, int]] = []

    def grow(tree: int, bounds: Floats, low: int, high: int) -> int:
        """Add the subtree that decides among the segments `low` to `high`, and return the id of its root node."""
        number, middle = len(nodes), (low + high) // 2
        nodes.append(
            node := {
                "treeids": tree,
                "featureids": tree,
                "nodeids": number,
                "modes": "LEAF",
                "values": 0.0,
                "truenodeids": 0,
                "falsenodeids": 0,
            }
        )
        if low == high:
            leaves.append((tree, number, int(firsts[tree]) + low))
        else:
            node |= {
                "modes": "BRANCH_LT",
                "values": bounds[middle],
                "truenodeids": grow(tree, bounds, low, middle),
                "falsenodeids": grow(tree, bounds, middle + 1, high),
            }
        return number

    for tree, each in enumerate(knots):
        # NaN fails every "less than" test, even against infinity, so it alone reaches the last segment.
        grow(tree, np.append(each, np.inf), 0, len(each) + 1)
    attributes = {f"nodes_{key}": [node[key] for node in nodes] for key in nodes[0]}
    trees, numbers_of_leaves, segments = map(list, zip(*leaves, strict=True))
    found = graph(
        "TreeEnsembleRegressor",
        numbers,
        domain="ai.onnx.ml",
        nodes_values_as_tensor=graph.tensor(attributes.pop("nodes_values")),
        **attributes,
        n_targets=len(knots),
        target_ids=trees,
        target_treeids=trees,
        target_nodeids=numbers_of_leaves,
        target_weights=list(map(float, segments)),
    )
    return graph.cast(found, np.int64)


def _amounts(graph: Graph, model: Model, outputs: str) -> tuple[str, str]:
    """Add a regression's final nodes, and return the raw prediction and the prediction after the inverse link.

    As in `Model.within_bounds`, the raw prediction is raised to any floor, and quantiles are sorted.
    """
    raw = outputs if model.floor is None else graph("Max", outputs, model.floor)
    if len(model.quantiles) > 1:
        raw = graph.several("TopK", 2, raw, [len(model.quantiles)], largest=0)[0]
    return raw, graph("Exp", raw) if model.has_log_link("A graph") else raw


def _interval(
    graph: Graph, model: Model, raw: str, prediction: str, projections: str, factors: Floats
) -> list[str]:
    """Add the nodes for the lower and the upper end of the prediction interval, as in `Model.raw_and_interval`."""
    centres, guides, lowest = prediction, raw, model.lowest_targets
    if (count := len(model.quantiles)) > 1:
        centres, guides = (graph("MatMul", raw, each) for each in model.centre_and_guide(np.eye(count)))
    spread = model.spread.onnx_spread(graph, projections, guides)  # type: ignore[union-attr]
    ends = [graph("Add", centres, graph("Mul", spread, each)) for each in factors.T]
    return ends if lowest is None else [graph("Max", end, lowest) for end in ends]


def _output(graph: Graph, value: str, name: str, count: int, is_flat: bool) -> None:
    """Declare an output of shape (rows,) if `is_flat`, and otherwise of shape (rows, count)."""
    graph.output(
        graph("Squeeze", value, [1]) if is_flat else value, name, graph.dtype, *[count] * (not is_flat)
    )


def _class_outputs(graph: Graph, model: Model, raw: str, count: int) -> None:
    """Declare a classifier's outputs: `label`, and either `probabilities` or `scores`."""
    if model.classes is None:
        graph.output(graph.cast(graph("Greater", raw, 0.0), np.int64), "label", np.int64, count)
        scores = graph("Sigmoid", raw) if model.has_probabilities else raw
    else:
        classes = model.classes.astype(
            {"U": object, "f": np.float64, "b": bool}.get(model.classes.dtype.kind, np.int64)
        )
        label = graph(
            "Gather", graph.constant(classes, classes.dtype), graph("ArgMax", raw, axis=1, keepdims=0)
        )
        graph.output(label, "label", classes.dtype)
        scores = graph("Softmax", raw) if model.has_probabilities else raw
    graph.output(scores, "probabilities" if model.has_probabilities else "scores", graph.dtype, count)
