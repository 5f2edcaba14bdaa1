"""A whole model as one ONNX graph: raw columns in, and labels and probabilities or the prediction out.

A node costs about a microsecond however small its tensors are, so all columns of a kind share their nodes.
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

LOST_SHARE = 1e-3  # Rounding may move a number by this share of its range.
SPARSE_WIDTH = 2048  # A model that was fitted on more sparse features takes indices and values.


def export_raw(
    model: Model, path: Location, dtype: str, overwrite: bool, interval: float | None = None
) -> dict[str, Any]:
    """Returns the names and types of the graph's inputs and outputs. `interval` is the coverage of any intervals."""
    factors, of_spread = None if interval is None else model.interval_factors(interval), []
    graph, schema, polynomial = Graph(dtype), model.schema, model.function
    check_target(path, overwrite)
    _check_precision(graph, model)
    graph.check_size(polynomial.size)
    sparse = "index_base" in schema.reading or schema.reading.get("sparse")

    def project_with_spread(layer: Floats) -> str:
        weights = model.spread.weights  # type: ignore[union-attr]
        own, other = graph.several(
            "Split", 2, project(np.vstack([layer, weights])), [len(layer), len(weights)], axis=1
        )
        of_spread.append(other)
        return own

    def project(layer: Floats) -> str:
        # The table has a row for each feature of the polynomial, and a last row of zeros.
        table, center = np.pad(layer.T, ((0, 1), (0, 0))), np.append(polynomial.center, 0)
        if model.curves is not None:
            return _curved(graph, column_inputs(graph, model.encoding), table, center, model.curves)
        if sparse and schema.width > SPARSE_WIDTH:
            return _indexed(graph, table, center, schema.reading.get("index_base") or 0)
        return _plain(graph, column_inputs(graph, model.encoding), table, center, schema)

    # Two classes have one raw prediction, which is shared out so that each class has a score.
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
    """Refuses float32 for a number that varies by too little of its size."""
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
    """An index that the model lacks gets the table's last row."""
    indices, values = (
        graph.input("indices", np.int64, "entries"),
        graph.input("values", graph.dtype, "entries"),
    )
    rows = graph("Clip", graph("Sub", indices, base), -1, len(table) - 1)
    weighted = graph("Mul", graph("Gather", table, rows), graph("Unsqueeze", values, [2]))
    return graph("Sub", graph("ReduceSum", weighted, [1], keepdims=0), center @ table)


def _plain(graph: Graph, inputs: Inputs, table: Floats, center: Floats, schema: Schema) -> str:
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
        # Each column's features are followed by the table's row of zeros, for the level that has none.
        rows = [np.append(span, -1) for span, column in zip(spans, columns, strict=False) if column.is_coded]
        looked_up = graph(
            "Gather", table[np.concatenate(rows)], _rows(graph, inputs.levels, [0, *map(len, rows)])
        )
        projections = graph("Add", projections, graph("ReduceSum", looked_up, [1], keepdims=0))
    return projections


def _rows(graph: Graph, levels: list[str], sizes: list[int]) -> str:
    """The rows of a table in which the levels of each column follow those before. `sizes` starts with an offset."""
    return graph.concat(
        [graph("Add", own, first) for own, first in zip(levels, np.cumsum(sizes), strict=False)]
    )


def _curved(graph: Graph, given: Inputs, table: Floats, center: Floats, curves: Curves) -> str:
    """Each input adds a row of `starts`. Between two knots, a number also adds its distance from the lower one
    times a row of `slopes`."""
    numbers, features = given.numbers, [j for j, each in enumerate(curves.inputs) if each.knots is not None]
    texts = [j for j, each in enumerate(curves.inputs) if each.knots is None]
    table[curves.common] = 0
    offset = center @ table
    if not curves.inputs[0].tags:  # Every row has the first input once, so its levels can carry the offset.
        table[: curves.edges[1]] -= offset
    inputs, levels = curves.inputs, np.split(table[:-1], curves.edges[1:-1])
    knots = [np.asarray(inputs[feature].knots) for feature in features]
    for i, feature in enumerate(features):
        if inputs[feature].banded:
            knots[i], bands = inputs[feature].steps()
            levels[feature] = levels[feature][[*bands, -1]]
    # A number has a segment below its knots, one from each knot on, and one for a gap.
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
    """The segment of each number, counted on from its input's first. ONNX's only binary search is a decision tree."""
    nodes: list[dict[str, Any]] = []
    leaves: list[tuple[int, int, int]] = []

    def grow(tree: int, bounds: Floats, low: int, high: int) -> int:
        """Adds the subtree for the segments from `low` to `high`, and returns the number of its root."""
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
        # NaN is below nothing, and so ends in the last segment.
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
    """The raw prediction as `Model.within_bounds` gives it, and the prediction."""
    raw = outputs if model.floor is None else graph("Max", outputs, model.floor)
    if len(model.quantiles) > 1:
        raw = graph.several("TopK", 2, raw, [len(model.quantiles)], largest=0)[0]
    return raw, graph("Exp", raw) if model.has_log_link("A graph") else raw


def _interval(
    graph: Graph, model: Model, raw: str, prediction: str, projections: str, factors: Floats
) -> list[str]:
    """Its lower and its upper ends, as `Model.raw_and_interval` gives them."""
    centres, guides, lowest = prediction, raw, model.lowest_targets
    if (count := len(model.quantiles)) > 1:
        centres, guides = (graph("MatMul", raw, each) for each in model.centre_and_guide(np.eye(count)))
    spread = model.spread.onnx_spread(graph, projections, guides)  # type: ignore[union-attr]
    ends = [graph("Add", centres, graph("Mul", spread, each)) for each in factors.T]
    return ends if lowest is None else [graph("Max", end, lowest) for end in ends]


def _output(graph: Graph, value: str, name: str, count: int, is_flat: bool) -> None:
    graph.output(
        graph("Squeeze", value, [1]) if is_flat else value, name, graph.dtype, *[count] * (not is_flat)
    )


def _class_outputs(graph: Graph, model: Model, raw: str, count: int) -> None:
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
