"""How the values of a data set become the features of a fit: with curves or without, and what fills a gap."""

from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse

from dpoly.engine.protocol import Backend
from dpoly.errors import DpolyError
from dpoly.geco.plan import VALIDATION_ROWS, has_counts, knot_count
from dpoly.geco.settings import Settings
from dpoly.models.encoding import Encoding
from dpoly.prepass.columns import fitted_columns, is_table, sample_of
from dpoly.prepass.knots import place_knots
from dpoly.prepass.sample import Sample
from dpoly.sources.joined import converted
from dpoly.sources.pieces import Pieces
from dpoly.sources.source import Source

MAX_CURVE_COLUMNS = 4096
MEASURED_ROWS = 2000  # The features of this many sampled rows show how many a row stores.


@dataclass(frozen=True)
class Encoded:
    """`source` has the columns of the encoding's schema. `sample` is None where the features needed no pass."""

    source: Source
    encoding: Encoding
    sample: Sample | None
    is_table: bool
    may_hide_gaps: bool = False  # Whether nothing has looked at the features yet.

    @property
    def cells(self) -> float:
        """The features that a row stores. It is below their number just if they are sparse."""
        if self.sample is None or self.encoding.curves is None and self.source.schema.is_plain:
            return self.source.X.cells
        X = self.sample.arrays["X"]
        features = self.encoding(X[:: X.shape[0] // MEASURED_ROWS + 1])
        if not scipy.sparse.issparse(features):
            return self.encoding.width
        return min(max(features.nnz / max(features.shape[0], 1), 1), self.encoding.width - 0.5)

    @property
    def hat_cells(self) -> float:
        """The cells that a row stores in the compact form of curves."""
        assert self.sample is not None and self.encoding.curves is not None
        X, cells = self.sample.arrays["X"], 0.0
        values = self.encoding.inputs(X[:: X.shape[0] // MEASURED_ROWS + 1])
        for each, own in zip(self.encoding.curves.inputs, values, strict=True):
            level, share = each.locate(own)
            cells += np.mean((level != each.common) | (False if share is None else share > 0))
        return max(cells, 1)

    @property
    def has_counts(self) -> bool:
        """Whether the solver treats many of the features as sparse counts."""
        schema, curves = self.source.schema, self.encoding.curves is not None
        return has_counts(0 if curves else self.cells, schema.n_features, schema.many_values, curves)

    def with_curves(self, knots: int, settings: Settings) -> "Encoded":
        assert self.sample is not None
        counts = has_counts(0, 0, self.source.schema.many_values, curves=True)
        return replace(
            self,
            encoding=replace(
                self.encoding,
                curves=place_knots(self.encoding, self.sample, knots, counts, settings.task == "classify"),
            ),
        )

    def without_curves(self) -> "Encoded":
        assert self.sample is not None
        return replace(self, encoding=Encoding(self.source.schema, None, self.sample.means))


def encode(
    backend: Backend,
    source: Source,
    pieces: Pieces,
    rows: int,
    settings: Settings,
    earlier: Encoding | None = None,
    has_gaps: bool = False,
) -> Encoded:
    """`rows` have a positive weight. A fit that goes on from an `earlier` one keeps its encoding.

    Pixels and embeddings are not read here, unless loading them has shown that they may have gaps.
    """
    table = settings.curves is True or is_table(backend, source, pieces)
    looks = table or has_gaps or not source.schema.is_plain or rows < VALIDATION_ROWS
    if earlier is not None:
        source = converted(source, earlier.schema)
        sample = sample_of(backend, source, rows) if looks or earlier.curves else None
        return Encoded(source, replace(earlier, limits=None), sample, table)
    if not looks:
        return Encoded(source, Encoding(source.schema), None, False, may_hide_gaps=True)
    # An import may ask for gaps to be filled, and a fit that asks for curves overrides that.
    fills = settings.impute or settings.curves is not True and source.schema.reading.get("impute", False)
    free = settings.curves is True or settings.curves == "auto" and table and not settings.names_a_network
    seek_sentinels, seek_codes = table or has_gaps and not source.sparse, table and settings.dtype != "int8"
    source, sample = fitted_columns(backend, source, pieces, rows, seek_sentinels, seek_codes)
    schema = source.schema
    encoded = Encoded(source, Encoding(schema, None, sample.means if fills else None), sample, table)
    for_gaps = (
        settings.curves == "auto" and table and sample.has_gaps and not fills and settings.allows_curves
    )
    only_counts = not schema.n_numbers and encoded.has_counts
    if not (settings.curves is True or for_gaps or free and not only_counts):
        return encoded.without_curves()
    inputs = schema.n_numbers + sum(column.is_coded for column in schema.columns or ())
    if inputs > MAX_CURVE_COLUMNS:
        raise DpolyError(
            f"Curves are for tables of up to {MAX_CURVE_COLUMNS:,} columns, and this has {inputs:,}. Fit without them."
        )
    return encoded.with_curves(knot_count(rows, inputs), settings)
