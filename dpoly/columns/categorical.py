"""Categorical columns, which are one-hot encoded.

A store keeps every distinct spelling as its own category. When a model is fitted, spellings that differ only
in letter case may be merged, and rare values may be put into the *pool*: one shared category, named
"(other)", which also takes the values that training never saw.
"""

import unicodedata
import warnings
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress, count, repeat
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dpoly.columns import counting
from dpoly.columns.base import Column, Hints
from dpoly.columns.coded import Coded
from dpoly.columns.identifier import ID_ROWS, Identifier, is_identifier
from dpoly.columns.profile import Profile
from dpoly.columns.text import among, by_value, matching, tidy
from dpoly.errors import DpolyError

POOL = "(other)"
# By default, a column with more distinct values than this gets sparse features, and its rare values are
# pooled.
FEW_CATEGORIES = 100
# `max_categories` replaces `FEW_CATEGORIES` as the limit for dense features only if it is at most this
# number.
MOST_DENSE = 10_000
# In a high-cardinality column, a value that occurs in fewer rows than this is pooled, unless `min_count` is
# set.
MIN_COUNT = 2
# An exported ONNX graph normalises white space by rejoining a value's words one at a time. It handles at most
# this many words.
MOST_WORDS = 12
# Patterns of text that should not be read as categories, each with its error message. A column is refused if
# its values are mostly unique and mostly match one pattern.
_REFUSED_TEXTS = {
    r"^[\[({]\s*[-+]?[.\d][-+.\deE]*[,;\s]+[-+.\d\[]": (
        "holds vectors written as text, such as {!r}. Save them as a list column in Parquet, or with a column for "
        "each entry."
    ),
    r"(\S+ ){6}": (
        "is free text, such as {!r}, which dpoly does not read. Embed it with a language model and give the vectors, "
        "or drop it. --tags with --tag-separator space counts its words, and --text reads it as categories."
    ),
}


@dataclass(frozen=True)
class Categorical(Coded):
    """A column whose stored value is the index of the cell's text in `categories`.

    A cell matches a category if they are equal after normalisation by `tidy`. Failing that, it matches one
    that differs only in the spelling of a number or time, or in letter case unless `keep_case` is true. A
    missing-value marker such as NA is a missing value unless it is itself a category.

    `numbered` means that the column's data was integers, so that its ONNX input takes numbers instead of
    strings.
    """

    kind = "category"

    categories: tuple[str, ...] = ()
    keep_case: bool = False
    numbered: bool = False

    @classmethod
    def recognises(cls, profile: Profile, hints: Hints) -> bool:
        return True

    @classmethod
    def of(cls, name: str, profile: Profile, hints: Hints) -> Column:
        texts, counts = profile.common(hints.markers)
        if not (hints.kind or profile.categorical) and 2 * np.sum(counts == 1) > max(counts.sum(), ID_ROWS):
            for pattern, problem in _REFUSED_TEXTS.items():
                if 2 * (found := matching(texts, pattern)).sum() > len(texts):
                    raise DpolyError(
                        f"The column {name!r} {problem.format(texts[int(found.argmax())].as_py()[:40])}"
                    )
        return super().of(name, profile, hints)

    def following(self, profile: Profile, hints: Hints) -> Column:
        """A copy whose categories are all the values in the profile, most frequent first.

        If there were too many values to count and nearly all are unique, an `Identifier` is returned instead.
        """
        column, found = super().following(profile, hints), profile.texts
        values, counts = found.most_frequent(2 * counting.MAX_VALUES)
        if found.forgotten and is_identifier(counts, found.forgotten):
            return Identifier(self.name)
        if found.forgotten and not hints.max_categories:
            raise DpolyError(
                f"The column {self.name!r} has more than {2 * counting.MAX_VALUES:,} different values. Hash it "
                "(--hash, hashed), or keep only its most frequent values (--max-categories, max_categories)."
            )
        values = values.filter(~among(values, column.missing or ()))
        return replace(
            column, categories=tuple(values.to_pylist()), pooled=bool(found.forgotten), keep_case=True
        )

    def extended(self, given: Column) -> Column:
        if not isinstance(given, Categorical):
            return self
        is_new = self.codes(pa.array(given.categories, pa.large_string())) == self.size
        return replace(self, categories=(*self.categories, *compress(given.categories, is_new)))

    def fitted(self, counts: Any, hints: Hints) -> Column:
        return self.with_vocabulary(counts, hints, many=False)

    def with_vocabulary(self, counts: Any, hints: Hints, many: bool, may_identify: bool = True) -> Column:
        """Chooses a model's categories from the training `counts`, which are laid out as in `Coded.counts`.

        A column with few values keeps all that occur, in alphabetical order. If it has many, or `many` is
        true, it keeps the frequent ones, most frequent first, and gets a pool for the rest. If `may_identify`
        is true, a column of nearly unique values becomes an `Identifier`.
        """
        values, (unknown, gaps), counts = (
            pa.array(self.categories, pa.large_string()),
            counts[-2:],
            counts[:-2],
        )
        # Tools such as pandas read markers like "NA" as missing. So a marker is kept as a category (NA for
        # Namibia) only if the column also has cells that are really empty.
        kept = (counts > 0) & (~among(values, self.markers) | bool(gaps))
        values, counts, keep_case = merged_spellings(
            self.name, values.filter(kept), counts[kept], hints.letter_case
        )
        limit = hints.max_categories or FEW_CATEGORIES
        if may_identify and is_identifier(counts) and not many and len(values) > (hints.max_categories or 0):
            return Identifier(self.name)
        few = len(values) <= (limit if limit <= MOST_DENSE else FEW_CATEGORIES)
        frequent = counts >= (hints.min_count or (1 if few else MIN_COUNT))
        categories = values.filter(frequent)[: hints.max_categories or counting.MAX_VALUES].to_pylist()
        pooled = many or not few or bool(unknown) or len(categories) < len(values)
        categories = categories if pooled else sorted(categories, key=str if keep_case else str.casefold)
        return replace(self, categories=tuple(categories), pooled=pooled, keep_case=keep_case)

    @property
    def size(self) -> int:
        return len(self.categories)

    @cached_property
    def most_words(self) -> int:
        return min(max((category.count(" ") for category in self.categories), default=0) + 1, MOST_WORDS)

    def names(self) -> list[str]:
        return [*self.categories, *[POOL] * self.pooled]

    def __str__(self) -> str:
        return f"{self.size:,} categories" + " and a pool of rare values" * self.pooled

    def codes(self, texts: pa.Array) -> Any:
        codes = _looked_up(self._exact, texts)
        rest = np.isnan(codes) & ~among(texts, self.markers)
        if rest.any():
            tidied = tidy(texts.filter(rest))
            found = _looked_up(self._exact, tidied)
            if (unmatched := np.isnan(found)).any():
                found[unmatched] = _looked_up(self._loose, self._loosened(tidied.filter(unmatched)))
            codes[rest] = np.nan_to_num(found, nan=self.size)
        return codes

    @cached_property
    def _exact(self) -> dict[str, int]:
        return dict(zip(self.categories, count()))

    @cached_property
    def _loose(self) -> dict[str, int]:
        """Maps each category's loose form (see `_loosened`) to its code. If several share one, the first is used."""
        keys = self._loosened(pa.array(self.categories, pa.large_string())).to_pylist()
        return dict(zip(reversed(keys), range(self.size - 1, -1, -1), strict=True))

    def _loosened(self, texts: pa.Array) -> pa.Array:
        """The texts with numbers, booleans and times in a canonical spelling, and in lower case unless `keep_case`."""
        numerals = matching(texts, r"(?i)^([-+]?\d|true$|false$)")
        texts = pc.replace_with_mask(texts, pa.array(numerals), by_value(texts.filter(numerals)))
        return texts if self.keep_case else pc.utf8_lower(texts)

    def needs_spellings(self, of_gaps: bool) -> bool:
        """Whether the categories could not be told apart in data that was stored as numbers.

        That is so if two categories are the same number, as "1.1" and "1.10" are. With `of_gaps`, it is also
        so if a category is a missing-value marker such as "NA".
        """
        texts = pa.array(self.categories, pa.large_string())
        numerals = by_value(texts.filter(matching(texts, r"^[-+]?\d")))
        return len(numerals.unique()) < len(numerals) or of_gaps and among(texts, self.markers).any()

    def recoding(self, wanted: Column) -> Any:
        values = pa.array([*self.categories, None, None], pa.large_string())
        table = np.array(wanted.read(values, lambda _: "In the store"))
        if isinstance(wanted, Coded):
            table[-2] = wanted.size
        return table

    def onnx_input(self, graph: Any) -> str:
        if not self.numbered:
            return super().onnx_input(graph)
        number = graph.input(self.name, np.float64, 1)
        digits = graph.cast(graph.cast(number, np.int64), object)
        return graph("Where", graph("IsNaN", number), np.array("", object), digits)

    def spellings(self) -> list[str]:
        """All the texts for the look-up table of an exported model.

        An exported model can lower the case of ASCII letters only, and cannot normalise Unicode. So a
        non-ASCII category is also listed in its usual letter cases and with decomposed accents.
        """
        spellings = [
            *self.markers,
            "",
            "true",
            "false",
            "True",
            "False",
            "TRUE",
            "FALSE",
            "0",
            "1",
            *self._loose,
        ]
        for category in self.categories:
            cases = (
                ()
                if self.keep_case or category.isascii()
                else (str.lower, str.upper, str.title, str.capitalize)
            )
            forms = [category, *(case(category) for case in cases)]
            spellings += forms + [unicodedata.normalize("NFD", form) for form in forms if not form.isascii()]
        return spellings

    def onnx_features(self, graph: Any, value: Any) -> str:
        texts = pa.array(spellings := self.spellings(), pa.large_string())
        levels = self.levels(self.codes(texts)[:, None]).tolist()
        exact = dict(zip(spellings, levels, strict=True))
        if self.keep_case:
            return graph.look_up(value.tidy, exact, self.size)
        lowered = dict(zip(pc.ascii_lower(texts).to_pylist(), levels, strict=True))
        # Missing-value markers are case-sensitive ("NA" is missing, but "na" may be a category). So the exact
        # text is looked up among the markers before its lower-case form is looked up among the categories.
        gaps = {marker: exact[marker] for marker in self.markers if exact[marker] != lowered[marker.lower()]}
        found = graph.look_up(value.lowered, lowered, self.size)
        if not gaps:
            return found
        first = graph.look_up(value.tidy, gaps, -1)
        return graph("Where", graph("Less", first, 0), found, first)


def merged_spellings(
    name: str, values: pa.Array, counts: Any, letter_case: str | None
) -> tuple[pa.Array, Any, bool]:
    """Merges values that differ only in letter case, such as "Red" and "red", under their most frequent spelling.

    Returns the values (most frequent first), their counts, and whether letter case is significant. Nothing is
    merged if `letter_case` is "keep", or if it is None and the colliding values look like codes, such as "a"
    and "A" or "x7K" and "X7k".
    """
    values, counts = counting.ValueCounts.of(values, counts).most_frequent(len(values) or 1)
    groups = pc.utf8_lower(values).dictionary_encode().indices.to_numpy()
    colliding = values.filter(np.bincount(groups, minlength=1)[groups] > 1)
    if letter_case is None and 2 * matching(colliding, r"^.{1,2}$|^\S*\d\S*$|^\p{Ll}+\p{Lu}").sum() > len(
        colliding
    ):
        letter_case, examples = "keep", sorted(colliding.to_pylist(), key=str.lower)[:2]
        warnings.warn(
            f"The column {name!r} has both {examples[0]!r} and {examples[1]!r}, which look like codes and are kept "
            "apart. If letter case means nothing there, give --letter-case merge, or letter_case='merge'.",
            stacklevel=1,
        )
    if letter_case != "keep" and len(colliding):
        spellings, totals = values.take(np.unique(groups, return_index=True)[1]), np.bincount(groups, counts)
        values, counts = counting.ValueCounts.of(spellings, totals.astype(np.int64)).most_frequent(
            len(spellings)
        )
    return values, counts, letter_case == "keep"


def _looked_up(codes: dict[str, int], texts: pa.Array) -> Any:
    words = texts.to_numpy(zero_copy_only=False)
    return np.fromiter(map(codes.get, words, repeat(np.nan)), np.float64, len(words))
