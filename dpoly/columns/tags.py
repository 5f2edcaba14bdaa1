"""Columns whose cells hold any number of values (tags), as a list or as text such as "red|blue"."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import pyarrow as pa
import scipy.sparse

from dpoly.columns.base import Column, Hints, Where
from dpoly.columns.categorical import Categorical
from dpoly.columns.coded import Coded
from dpoly.columns.hashed import Hashed
from dpoly.columns.lists import split_tags
from dpoly.columns.profile import Profile
from dpoly.columns.text import is_list, matching
from dpoly.errors import DpolyError

SEPARATOR = "|"


@dataclass(frozen=True)
class Tags(Coded):
    """A column of tags, each of which is encoded by the `Categorical` or `Hashed` column `tag`.

    The stored values are a sparse matrix (rows, size + 1), which counts how often each code occurs in each
    cell. Its last column counts the unknown tags.
    """

    kind = "tags"

    tag: Any = None
    separator: str = SEPARATOR

    @classmethod
    def recognises(cls, profile: Profile, hints: Hints) -> bool:
        return any(map(is_list, profile.types))

    @classmethod
    def of(cls, name: str, profile: Profile, hints: Hints) -> Self:
        texts = profile.common(hints.markers)[0]
        for mark in "" if hints.separator or cls.recognises(profile, hints) else ",;":
            if 4 * (found := matching(texts, mark)).sum() > len(texts) and not matching(texts, r"\|").any():
                raise DpolyError(
                    f"The tags of column {name!r} may be separated by {mark!r}, as in "
                    f"{texts[int(found.argmax())].as_py()!r}. Give --tag-separator."
                )
        tag = Hashed.of(name, profile, hints) if hints.buckets else Categorical(name)
        return cls(name, tag=tag, separator=hints.separator or SEPARATOR).following(profile, hints)

    def following(self, profile: Profile, hints: Hints) -> Self:
        if not isinstance(tag := self.tag.following(profile, hints), Coded):
            raise DpolyError(f"The column {self.name!r} has too many different tags to count. Hash it.")
        return self._with(tag)

    def extended(self, given: Column) -> Self:
        return self._with(self.tag.extended(getattr(given, "tag", given)))

    def fitted(self, counts: Any, hints: Hints) -> Self:
        if isinstance(self.tag, Categorical):
            return self._with(self.tag.with_vocabulary(counts, hints, many=True))
        return self._with(self.tag.fitted(counts, hints))

    def _with(self, tag: Any) -> Self:
        return replace(self, tag=tag, pooled=tag.pooled)

    def outline(self) -> Self:
        return self._with(self.tag.outline())

    @property
    def size(self) -> int:
        return self.tag.size

    @property
    def slots(self) -> int:
        return self.size + 1

    @property
    def is_sparse(self) -> bool:
        return True

    @property
    def has_many_values(self) -> bool:
        return True

    def names(self) -> list[str]:
        return self.tag.names()

    def __str__(self) -> str:
        return f"tags, {self.tag}"

    def read(self, array: pa.Array, where: Where) -> Any:
        tags, rows = split_tags(array, self.separator)
        return self._counted(self.tag.read(tags, where)[:, 0], rows, len(array))

    def _counted(self, codes: Any, rows: Any, count: int) -> Any:
        """The sparse matrix (count, slots) of tag counts, from each tag's code and row. NaN codes are skipped."""
        present = ~np.isnan(codes)
        places = rows[present].astype(np.int32), codes[present].astype(np.int32)
        return scipy.sparse.csr_array((np.ones(present.sum(), np.float32), places), (count, self.slots))

    def converter(self, wanted: Column) -> Any:
        if not isinstance(wanted, Tags):
            raise DpolyError(f"The column {self.name!r} is tags in the data, and must be: {wanted}.")
        codes = self.tag.recoding(wanted.tag)[:-1, 0]
        return partial(_times, wanted._counted(codes, np.arange(self.slots), self.slots))

    def counts(self, values: Any) -> Any:
        totals = scipy.sparse.csr_array(np.ones((1, values.shape[0]), np.int64)) @ values.astype(np.int64)
        totals.resize(1, self.size + 2)
        return totals

    def features(self, values: Any) -> Any:
        return values if self.pooled else values[:, : self.width]

    def onnx_input(self, graph: Any) -> str:
        return graph.input(self.name, object, f"{self.name} tags")

    def onnx_features(self, graph: Any, value: Any) -> str:
        return self.tag.onnx_features(graph, value)


def _times(matrix: Any, values: Any, where: Where) -> Any:
    return values @ matrix
