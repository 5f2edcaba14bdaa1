"""A whole model as one ONNX graph: raw columns in, and labels and probabilities or the prediction out.

A node costs about a microsecond however small its tensors are, so all columns of a kind share their nodes.
"""

from typing import Any

import numpy as np

from dpoly.encoding.categories import Lookup
from dpoly.encoding.dates import DAY, date_parts
from dpoly.encoding.numerals import parse
from dpoly.export.graph import Graph
from dpoly.files import Location, check_target
from dpoly.linalg.krylov import Floats
from dpoly.models.curves import Curves
from dpoly.models.model import Model
from dpoly.models.network import Network
from dpoly.models.schema import Column, Schema

CALENDAR_DAYS = 146_097  # Months, days and weekdays repeat after this many days, which are 400 years.


def export_raw(model: Model, path: Location, dtype: str, overwrite: bool) -> dict[str, Any]:
    """Returns the names and types of the graph's inputs and outputs."""
    graph, schema, polynomial = Graph(dtype), model.schema, model.polynomial
    check_target(path, overwrite)
    graph.check_size(polynomial.network.layer.size)
    numbers, features, texts = _inputs(graph, schema)
    # The table has a row for each feature of the polynomial, and a last row of zeros.
    table, center = np.pad(polynomial.network.layer.T, ((0, 1), (0, 0))), np.append(polynomial.center, 0)
    if model.curves is None:
        projections = _plain(graph, numbers, features, texts, table, center, schema)
    else:
        projections = _curved(graph, numbers, features, texts, table, center, schema, model.curves)
    # Two classes have one raw prediction, which is shared out so that each class has a score.
    binary = model.classes is not None and len(model.classes) == 2
    mixing = np.array([[-0.5, 0.5]]) if binary else np.eye(polynomial.n_outputs)
    _outputs(graph, model, _network(graph, projections, polynomial.network, mixing), mixing.shape[1])
    classes = None if model.classes is None else model.classes.tolist()
    dates = [column.name for column in schema.columns or () if column.date]
    graph.save(
        path,
        {
            "task": model.task,
            "loss": model.loss,
            "classes": classes,
            "targets": schema.targets,
            "dates": dates,
        },
    )
    return graph.signature()


def _inputs(graph: Graph, schema: Schema) -> tuple[str | None, list[int], dict[int, str]]:
    """The matrix of the numeric features and their indices, and each text input by its first feature."""
    numbers, dates, texts = dict[int, str](), dict[int, str](), dict[int, str]()
    if schema.names is None and not schema.is_encoded:
        numbers[0], features = graph.input("X", graph.dtype, schema.width), list(range(schema.width))
    else:
        for start, column in schema.placed():
            kind, inputs = (
                (np.float64, dates)
                if column.date
                else (graph.dtype, numbers)
                if column.is_number
                else (object, texts)
            )
            inputs[start] = graph.input(column.name or f"x{start}", kind, 1)
        features = [
            *numbers,
            *(start + part for start in dates for part in range(schema.column_of(start).width)),
        ]
    parts = []
    if numbers:
        parts.append(graph.concat(list(numbers.values())))
        for marker in filter(
            lambda number: number is not None,
            (parse(text, None) for text in schema.reading.get("missing") or ()),
        ):
            parts[0] = graph("Where", graph("Equal", parts[0], marker), np.nan, parts[0])
    if dates:
        parts.append(_date_parts(graph, graph.concat(list(dates.values()))))
    matrix = graph.concat(parts) if parts else None
    if matrix and not np.isnan(schema.fills[features]).all():
        matrix = graph("Where", graph("IsNaN", matrix), schema.fills[features], matrix)
    return matrix, features, texts


def _date_parts(graph: Graph, seconds: str) -> str:
    """The parts of each date in turn, from a matrix of seconds since 1970."""
    seconds = graph("Unsqueeze", seconds, [2])
    trend, zero = graph("Div", seconds, graph.constant(DAY, np.float64)), graph.constant(0, np.float64)
    days = graph("Floor", graph("Where", graph("IsNaN", trend), zero, trend))
    within = graph("Sub", seconds, graph("Mul", days, graph.constant(DAY, np.float64)))
    hour = graph("Div", within, graph.constant(3600, np.float64))
    calendar = date_parts(DAY * np.arange(float(CALENDAR_DAYS)))[:, 1:4].astype(np.uint8)
    place = graph("Mod", graph.cast(graph("Squeeze", days, [2]), np.int64), CALENDAR_DAYS)
    # Adding 0 times the trend carries a gap into the parts that were looked up.
    looked_up = graph(
        "Add", graph.cast(graph("Gather", calendar, place), np.float64), graph("Mul", trend, zero)
    )
    return graph.cast(graph("Flatten", graph("Concat", trend, looked_up, hour, axis=2)), graph.dtype)


def _category_rows(graph: Graph, texts: dict[int, str], schema: Schema, rows: dict[int, Any]) -> str:
    """For each text input, a row of the table. `rows` has that of each category, and last that of any other text."""
    columns = [schema.column_of(start) for start in texts]
    words = sorted({"", *schema.reading.get("spellings", ())}.union(*map(_spellings, columns)))
    lookups = (Lookup(column.categories or (), schema.reading.get("letter_case")) for column in columns)
    by_word = [rows[start][[*map(lookup, words), -1]] for start, lookup in zip(texts, lookups, strict=True)]
    word = graph(
        "LabelEncoder",
        graph.concat(list(texts.values())),
        domain="ai.onnx.ml",
        keys_strings=words,
        values_int64s=list(range(len(words))),
        default_int64=len(words),
    )
    return graph("GatherElements", np.column_stack(by_word), word, axis=0)


def _spellings(column: Column) -> set[str]:
    """ONNX matches text exactly, so each category is listed in its usual letter cases and forms of number, and
    after the space that follows a comma in some files."""
    found = set()
    for category in column.categories or ():
        found |= {
            category,
            f" {category}",
            category.lower(),
            category.upper(),
            category.title(),
            category.capitalize(),
        }
        if (number := parse(category, None)) is not None:
            found |= {repr(number), f"{number:.15g}"}
    return found


def _plain(
    graph: Graph,
    numbers: str | None,
    features: list[int],
    texts: dict[int, str],
    table: Floats,
    center: Floats,
    schema: Schema,
) -> str:
    subtracted = np.zeros_like(center)
    subtracted[features] = center[features].astype(graph.dtype)
    projections = graph.constant((subtracted - center) @ table)
    if numbers:
        projections = graph("Gemm", graph("Sub", numbers, subtracted[features]), table[features], projections)
    if texts:
        rows = {
            start: np.append(start + np.arange(schema.column_of(start).width), len(table) - 1)
            for start in texts
        }
        looked_up = graph("Gather", table, _category_rows(graph, texts, schema, rows))
        projections = graph("Add", projections, graph("ReduceSum", looked_up, [1], keepdims=0))
    return projections


def _curved(
    graph: Graph,
    numbers: str | None,
    features: list[int],
    texts: dict[int, str],
    table: Floats,
    center: Floats,
    schema: Schema,
    curves: Curves,
) -> str:
    """Each input adds a row of `starts`. Between two knots, a number also adds its distance from the lower one
    times a row of `slopes`."""
    table[curves.common] = 0
    table[: curves.edges[1]] -= (
        center @ table
    )  # Every row has the first input, so its levels carry the offset.
    inputs = {each.start: each for each in curves.inputs}
    levels = dict(zip(inputs, np.split(table[:-1], curves.edges[1:-1]), strict=True))
    knots = [np.asarray(inputs[feature].knots) for feature in features]
    # A number has a segment below its knots, one from each knot on, and one for a gap.
    starts = [np.vstack([levels[feature][:1], levels[feature]]) for feature in features] + [
        levels[start] for start in texts
    ]
    firsts = np.cumsum([0, *map(len, starts)])
    rows, parts = [], []
    if numbers:
        lower = np.concatenate([np.pad(each, 1) for each in knots])
        slopes = [
            np.diff(levels[f][:-1], axis=0) / np.diff(each)[:, None]
            for f, each in zip(features, knots, strict=True)
        ]
        rows.append(segment := _segments(graph, numbers, knots, firsts))
        distance = graph(
            "Sub", graph("Where", graph("IsNaN", numbers), 0.0, numbers), graph("Gather", lower, segment)
        )
        slope = graph("Gather", np.vstack([np.pad(each, ((1, 2), (0, 0))) for each in slopes]), segment)
        parts.append(graph("Mul", graph("Unsqueeze", distance, [2]), slope))
    if texts:
        own = {start: np.arange(*firsts[j : j + 2]) for j, start in enumerate(texts, len(features))}
        rows.append(_category_rows(graph, texts, schema, own))
    parts.append(graph("Gather", np.vstack(starts), graph.concat(rows)))
    return graph("ReduceSum", graph.concat(parts), [1], keepdims=0)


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
        grow(
            tree, np.append(each, np.inf), 0, len(each) + 1
        )  # NaN is below nothing, and so ends in the last segment.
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


def _network(graph: Graph, projections: str, network: Network, mixing: Floats) -> str:
    """The raw prediction times the matrix `mixing`."""
    places, k = network.split(np.arange(len(network.layer))), network.n_squares
    linear, squares = np.zeros((2, len(network.layer), mixing.shape[1]))
    linear[places[0]], squares[places[1]] = mixing, network.outputs[:k] @ mixing
    raw = graph("Gemm", projections, linear, network.intercept @ mixing)
    if k:
        raw = graph("Gemm", graph("Mul", projections, projections), squares, raw)
    if network.n_cubes:
        first, second, third = (graph("Gather", projections, rows, axis=1) for rows in places[2])
        raw = graph(
            "Gemm", graph("Mul", graph("Mul", first, second), third), network.outputs[k:] @ mixing, raw
        )
    return raw


def _outputs(graph: Graph, model: Model, raw: str, count: int) -> None:
    loss = model.loss_function
    if model.task == "regress":
        prediction = graph("Exp", raw) if loss and loss.has_log_link else raw
        graph.output(
            graph("Squeeze", prediction, [1]) if model.flat else prediction,
            "prediction",
            graph.dtype,
            *[count] * (not model.flat),
        )
        return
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
