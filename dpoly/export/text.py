"""The part of a raw ONNX graph that turns text inputs into rows of a table of weights."""

from typing import Any

import numpy as np
import pyarrow as pa

from dpoly.encoding.categories import Lookup
from dpoly.encoding.numerals import MISSING, parse
from dpoly.encoding.vocabulary import feature_codes
from dpoly.export.graph import Graph
from dpoly.models.schema import Column, Schema


def category_rows(graph: Graph, texts: dict[int, str], schema: Schema, rows: dict[int, Any]) -> str:
    """For each text input, and each of its tags, a row of the table. `rows` has that of each feature, and last that
    of a gap. Both are by the column's first feature."""
    columns = {start: column for start, column in schema.placed() if start in texts}
    few = {start: column for start, column in columns.items() if not column.has_many_values}
    found = [_few_values(graph, texts, few, schema, rows)] if few else []
    found += [_many_values(graph, texts[s], c, schema, rows[s]) for s, c in columns.items() if s not in few]
    return graph.concat(found)


def _few_values(
    graph: Graph, texts: dict[int, str], columns: dict[int, Column], schema: Schema, rows: dict[int, Any]
) -> str:
    """These columns share one list of words."""
    words = sorted({"", *schema.reading.get("spellings", ())}.union(*map(_spellings, columns.values())))
    lookups = {
        start: Lookup(c.categories or (), schema.reading.get("letter_case")) for start, c in columns.items()
    }
    by_word = [rows[start][[*map(lookup, words), -1]] for start, lookup in lookups.items()]
    word = _look_up(
        graph,
        graph.concat([texts[start] for start in columns]),
        dict(zip(words, range(len(words)), strict=True)),
        len(words),
    )
    return graph("GatherElements", np.column_stack(by_word), word, axis=0)


def _many_values(graph: Graph, text: str, column: Column, schema: Schema, rows: Any) -> str:
    gaps = dict.fromkeys(["", *(schema.reading.get("missing") or MISSING)], int(rows[-1]))
    if column.buckets:
        hashes = graph("MurmurHash3", text, domain="com.microsoft", positive=1, seed=0)
        row = graph("Add", graph("Mod", graph.cast(hashes, np.int64), column.buckets), rows[0])
        gap = _look_up(graph, text, gaps, -1)
        return graph("Where", graph("Less", gap, 0), row, gap)
    spellings = schema.reading.get("spellings", [])
    codes = feature_codes(column, pa.array(spellings, pa.string()), schema.reading.get("letter_case"))
    known = {word: int(rows[code]) for word, code in zip(spellings, codes, strict=True) if code >= 0}
    return _look_up(
        graph,
        text,
        gaps | known | dict(zip(column.categories or (), rows.tolist(), strict=False)),
        int(rows[-2]),
    )


def _look_up(graph: Graph, text: str, numbers: dict[str, int], default: int) -> str:
    keys = {"keys_strings": list(numbers), "values_int64s": list(numbers.values())}
    return graph("LabelEncoder", text, domain="ai.onnx.ml", default_int64=default, **keys)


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
