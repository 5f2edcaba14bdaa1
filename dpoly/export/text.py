"""The part of a raw ONNX graph that tidies text as `columns.text` does, for several inputs at once."""

from dataclasses import dataclass

import numpy as np

from dpoly.export.graph import Graph


@dataclass(frozen=True)
class Text:
    """A text input, `tidy`, and also `lowered` in the letters of ASCII."""

    tidy: str
    lowered: str


def tidied(graph: Graph, inputs: list[str], most_words: int) -> list[Text]:
    """Spaces are trimmed, and collapsed between the first `most_words` words. 17.0 becomes 17.

    Several inputs must each have one text a row.
    """
    graph.opset, whole, most_words = 20, graph.concat(inputs), max(most_words, 2)
    # A first text of the graph's own keeps the tensors from being empty, and gives them a column for every word.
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
