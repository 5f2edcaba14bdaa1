"""The ONNX nodes that normalise text inputs in the same way as `columns.text`, for several inputs at once."""

from dataclasses import dataclass

import numpy as np

from dpoly.export.graph import Graph


@dataclass(frozen=True)
class Text:
    """The names of two tensors of one text input: its normalised text, and that text with ASCII letters lower-cased."""

    tidy: str
    lowered: str


def tidied(graph: Graph, inputs: list[str], most_words: int) -> list[Text]:
    """Add the nodes that normalise text inputs, and return a `Text` for each input.

    Spaces are trimmed, runs of spaces between the first `most_words` words are collapsed, and "17.0" becomes
    "17". If there are several inputs, each must have exactly one string in a row.
    """
    graph.opset, whole, most_words = 20, graph.concat(inputs), max(most_words, 2)
    # A dummy string of `most_words` words is put first. It ensures that the tensors are never empty, and that
    # splitting gives a column for every word. `by_input` removes it again.
    texts = graph(
        "Concat", np.array([" ".join("x" * most_words)], object), graph("Reshape", whole, [-1]), axis=0
    )
    words = graph.several("StringSplit", 2, texts, maxsplit=most_words - 1)[0]
    texts = graph("Gather", words, 0, axis=1)
    spaced = graph("StringConcat", np.array(" ", object), words)
    spaced = graph("Where", graph("Equal", words, np.array("", object)), words, spaced)
    for i in range(1, most_words):
        texts = graph("StringConcat", texts, graph("Gather", spaced, i, axis=1))
    digits = graph("Gather", graph.several("StringSplit", 2, texts, delimiter=".", maxsplit=1)[0], 0, axis=1)
    texts = graph("Where", graph("RegexFullMatch", texts, pattern=r"-?\d+\.0+"), digits, texts)
    lowered = graph("StringNormalizer", texts, case_change_action="LOWER", is_case_sensitive=1, locale="C")

    def by_input(flat: str) -> list[str]:
        shaped = graph("Reshape", graph("Slice", flat, [1], [2**62]), graph("Shape", whole), allowzero=1)
        return graph.several("Split", len(inputs), shaped, axis=1, num_outputs=len(inputs))

    return list(map(Text, by_input(texts), by_input(lowered)))
