"""The inputs of a raw ONNX graph, and its numeric features: gaps, their fills and the parts of dates."""

from dataclasses import dataclass

import numpy as np

from dpoly.encoding.dates import DAY, date_parts
from dpoly.encoding.numerals import parse
from dpoly.export.graph import Graph
from dpoly.models.schema import Schema

CALENDAR_DAYS = 146_097  # Months, days and weekdays repeat after this many days, which are 400 years.


@dataclass(frozen=True)
class Inputs:
    """`numbers` is the matrix of the numeric `features`. `texts` has each text input by its first feature."""

    numbers: str | None
    features: list[int]
    texts: dict[int, str]


def column_inputs(graph: Graph, schema: Schema) -> Inputs:
    numbers, dates, texts = dict[int, str](), dict[int, str](), dict[int, str]()
    if not schema.is_named and not schema.is_encoded:
        numbers[0], features = graph.input("X", graph.dtype, schema.width), list(range(schema.width))
    else:
        for start, column in schema.placed():
            kind, inputs = (
                (np.float64, dates)
                if column.date
                else (graph.dtype, numbers)
                if column.categories is None
                else (object, texts)
            )
            inputs[start] = graph.input(
                column.name or f"x{start}",
                kind,
                f"{column.name} tags" if column.separator else column.size or 1,
            )
        widths = {start: column.width for start, column in schema.placed()}
        features = [start + part for start in (*numbers, *dates) for part in range(widths[start])]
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
    return Inputs(matrix, features, texts)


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
