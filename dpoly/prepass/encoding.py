"""How the values of a data set become the features of a fit: with curves or without, and what fills a gap."""

from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse

from dpoly.engine.protocol import Backend
from dpoly.errors import DpolyError
from dpoly.geco.plan import VALIDATION_ROWS, has_counts, knot_count
from dpoly.geco.settings import Settings
from dpoly.linalg.krylov import Floats
from dpoly.models.encoding import Encoding
from dpoly.models.model import Model
from dpoly.models.transfer import covering
from dpoly.prepass.columns import fitted_columns, is_table, sample_of, with_known_ranges
from dpoly.prepass.knots import place_knots
from dpoly.prepass.sample import Sample
from dpoly.sources.joined import converted
from dpoly.sources.pieces import Pieces
from dpoly.sources.source import Source

MAX_CURVE_COLUMNS = 4096
MEASURED_ROWS = 2000  # The features of this many sampled rows show how many a row stores.


@dataclass(frozen=True)
class Earlier:
    """The `model` that a warm start goes on from. The fit `resumes` from its weights, or else searches anew.

    The fit has `new_rows` with a positive weight, which with any made-up ones stand for `all_rows`. Those follow the
    first `real_rows` of its source, which is None if there are none.
    """

    model: Model
    resumes: bool
    all_rows: int
    new_rows: int
    real_rows: int | None
    has_weights: bool  # Whether the user has weighed the new rows.
    has_all_classes: bool  # If the new rows lack a class, they cannot validate without the made-up ones.
    searched_rows: int  # The penalties and the layers are those that a search chose on this many rows.
    lost: float  # This is the share of what the model explained that it does not explain on all these rows.
    # The model does better on the new rows than in validation, so it may have been trained on them. The made-up rows
    # then pass on what it knows of them, and they cannot give a score.
    may_leak: bool
    moved: dict[str, float] | None  # The stability index of each column that has drifted in the new rows.
    # The made-up rows have no noise, so intervals take these errors for them, which the model's spread has drawn.
    made_up_errors: Floats | None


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
                curves=place_knots(
                    self.encoding,
                    self.sample,
                    knots,
                    counts,
                    settings.task == "classify",
                    settings.bands or {},
                ),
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
    saved: Encoding | None = None,
    has_gaps: bool = False,
    earlier: Earlier | None = None,
) -> Encoded:
    """`rows` have a positive weight. A fit that resumes from a checkpoint keeps its `saved` encoding.

    Pixels and embeddings are not read here, unless loading them has shown that they may have gaps.
    """
    table = settings.curves is True or is_table(backend, source, pieces)
    looks = (
        table or has_gaps or not source.schema.is_plain or rows < VALIDATION_ROWS or settings.time is not None
    )
    known = earlier.model if earlier else None
    if earlier and earlier.resumes and not (looks or earlier.model.curves):
        saved = saved or earlier.model.encoding
    if saved is not None:
        source = converted(source, saved.schema)
        sample = sample_of(backend, source, rows) if looks or saved.curves else None
        return Encoded(
            source, replace(saved, limits=None), sample and with_known_ranges(sample, known), table
        )
    looks = looks or bool(known and known.curves)
    if not looks:
        return Encoded(source, Encoding(source.schema), None, False, may_hide_gaps=True)
    # An import may ask for gaps to be filled, and a fit that asks for curves overrides that.
    fills = settings.impute or settings.curves is not True and source.schema.reading.get("impute", False)
    free = settings.curves is True or settings.curves == "auto" and table and not settings.names_a_network
    seek_sentinels, seek_codes = table or has_gaps and not source.sparse, table and settings.dtype != "int8"
    source, sample = fitted_columns(
        backend,
        source,
        pieces,
        rows,
        seek_sentinels,
        seek_codes,
        settings.time,
        known,
        settings.shaped_columns,
    )
    schema = source.schema
    sample = with_known_ranges(sample, known)
    encoded = Encoded(source, Encoding(schema, None, sample.means if fills else None), sample, table)
    if earlier and earlier.resumes:
        return _resuming(encoded, earlier.model, rows, settings)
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


def _resuming(encoded: Encoded, model: Model, rows: int, settings: Settings) -> Encoded:
    """With the model's fills, and with curves that can hold the model's own, if it has any."""
    encoded = replace(encoded, encoding=replace(encoded.encoding, fills=model.encoding.fills))
    if model.curves is None:
        return encoded
    is_straight = all(each.knots is None or len(each.knots) <= 2 for each in model.curves.inputs)
    encoding = encoded.with_curves(
        2 if is_straight else knot_count(rows, len(model.curves.inputs)), settings
    ).encoding
    assert encoding.curves is not None
    return replace(
        encoded, encoding=replace(encoding, curves=covering(encoding.curves, model, encoding.schema))
    )
