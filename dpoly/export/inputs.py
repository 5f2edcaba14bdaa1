"""Declares an ONNX graph's inputs for a model's raw columns, and adds the nodes that encode them."""

from dataclasses import dataclass
from typing import Any

from dpoly.export.graph import Graph
from dpoly.export.text import tidied
from dpoly.models.encoding import Encoding


@dataclass(frozen=True)
class Inputs:
    """The names of the tensors that hold the encoded columns.

    `numbers` is the matrix of all numeric features, or None if there are none. `levels` has an integer tensor
    for each categorical column. It holds the index, within that column's features, of each row's category or
    of each of its tags. The index equals the column's width where the value has no feature.
    """

    numbers: str | None
    levels: list[str]


def column_inputs(graph: Graph, encoding: Encoding) -> Inputs:
    """Add the graph's inputs for the model's columns, and the nodes that encode them.

    Numeric columns without names share the one input `X`. Otherwise each column has an input of its own.
    """
    schema = encoding.schema
    columns: list[Any] = [column for column in schema.all_columns if column.width or column.is_coded]
    if not schema.is_named and all(column.is_plain for column in columns):
        values = [graph.input("X", graph.dtype, schema.width - (schema.offset_place is not None))]
        if not any(getattr(column, "gap_numbers", ()) for column in columns):
            return Inputs(_adjusted(graph, values[0], encoding), [])
        values = graph.several("Split", len(columns), values[0], [column.slots for column in columns], axis=1)
    else:
        values = [column.onnx_input(graph) for column in columns]
    single = [j for j, column in enumerate(columns) if column.is_coded and not column.is_sparse]
    tags = [[j] for j, column in enumerate(columns) if column.is_coded and column.is_sparse]
    texts: dict[int, Any] = {}
    for group in filter(None, [single, *tags]):
        most_words = max(getattr(columns[j], "tag", columns[j]).most_words for j in group)
        texts.update(zip(group, tidied(graph, [values[j] for j in group], most_words), strict=True))
    features = [column.onnx_features(graph, texts.get(j, values[j])) for j, column in enumerate(columns)]
    numbers = [each for j, each in enumerate(features) if j not in texts]
    return Inputs(
        _adjusted(graph, graph.concat(numbers), encoding) if numbers else None,
        [features[j] for j in sorted(texts)],
    )


def _adjusted(graph: Graph, numbers: str, encoding: Encoding) -> str:
    """Add the nodes that fill missing numbers and clamp numbers to their limits, where the encoding does so."""
    if encoding.fills is not None:
        numbers = graph("Where", graph("IsNaN", numbers), encoding.fills, numbers)
    if encoding.limits is not None:
        numbers = graph("Min", graph("Max", numbers, encoding.limits[0]), encoding.limits[1])
    return numbers
