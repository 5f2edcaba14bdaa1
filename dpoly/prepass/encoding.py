"""Choose how a data set's values become the features of a fit.

The main choices are whether to use curves, which expand each column into piecewise-linear basis functions,
and which values replace missing ones.
"""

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

# A fit with curves refuses a table that has more input columns than this.
MAX_CURVE_COLUMNS = 4096
# The mean number of stored (non-zero) features per row is estimated from at most this many sampled rows.
MEASURED_ROWS = 2000


@dataclass(frozen=True)
class Earlier:
    """The earlier `model` of a warm start, and how the new fit uses it.

    If `resumes`, the fit continues from the model's weights. Otherwise it searches for its penalties and
    layers afresh.

    `new_rows` is the number of new rows with a positive weight. `all_rows` adds the number of earlier rows
    that any synthetic rows stand in for. The synthetic rows follow the first `real_rows` rows of the source,
    and `real_rows` is None if there are none.
    """

    model: Model
    resumes: bool
    all_rows: int
    new_rows: int
    real_rows: int | None
    # Whether the user gave weights for the new rows.
    has_weights: bool
    # Whether the new rows contain every class of the model. If not, synthetic rows are used for validation
    # too.
    has_all_classes: bool
    # The number of rows on which the penalties and the layers were last chosen by a search.
    searched_rows: int
    # The fraction of its advantage over a constant (in R² or AUC) that the model has lost, over `all_rows`
    # rows.
    lost: float
    # Whether the model may have been trained on the new rows, as suggested by a lower loss on them than in
    # its validation. Its predictions for the synthetic rows would then leak their targets, so the new rows
    # cannot give a validation score.
    may_leak: bool
    # The population stability index of each column that has drifted in the new rows, by column name.
    moved: dict[str, float] | None
    # A simulated error for each synthetic row, drawn from the earlier model's error distribution. The
    # synthetic targets have no noise, so prediction intervals are calibrated on these errors instead.
    made_up_errors: Floats | None


@dataclass(frozen=True)
class Encoded:
    """A data set with the encoding that was chosen for its features.

    `source` has been converted to the encoding's columns. `sample` is None if the encoding was chosen without
    reading the features.
    """

    source: Source
    encoding: Encoding
    sample: Sample | None
    is_table: bool
    # Whether the features have not been read yet, and so may contain missing values that the encoding does
    # not handle.
    may_hide_gaps: bool = False

    @property
    def cells(self) -> float:
        """The mean number of feature values stored for a row. It is below the number of features only if they
        are sparse.
        """
        if self.sample is None or self.encoding.curves is None and self.source.schema.is_plain:
            return self.source.X.cells
        X = self.sample.arrays["X"]
        features = self.encoding(X[:: X.shape[0] // MEASURED_ROWS + 1])
        if not scipy.sparse.issparse(features):
            return self.encoding.width
        return min(max(features.nnz / max(features.shape[0], 1), 1), self.encoding.width - 0.5)

    @property
    def hat_cells(self) -> float:
        """The mean number of entries stored for a row when the curves' basis functions are in their compact form.

        That form has one entry for each input, except where the input is exactly at its most common knot or
        category.
        """
        assert self.sample is not None and self.encoding.curves is not None
        X, cells = self.sample.arrays["X"], 0.0
        values = self.encoding.inputs(X[:: X.shape[0] // MEASURED_ROWS + 1])
        for each, own in zip(self.encoding.curves.inputs, values, strict=True):
            level, share = each.locate(own)
            cells += np.mean((level != each.common) | (False if share is None else share > 0))
        return max(cells, 1)

    @property
    def has_counts(self) -> bool:
        """Whether many of the features are sparse counts, such as those of words or categories."""
        schema, curves = self.source.schema, self.encoding.curves is not None
        return has_counts(0 if curves else self.cells, schema.n_features, schema.many_values, curves)

    def with_curves(self, knots: int, settings: Settings) -> "Encoded":
        """Return a copy whose encoding has curves, with up to about `knots` knots for each numeric column."""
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
        """Return a copy whose encoding uses the plain values, and replaces missing ones by the column's mean."""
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
    """Choose the encoding of the features. `rows` is the number of rows with a positive weight.

    A fit that resumes from a checkpoint keeps its `saved` encoding. Pixels and embeddings are normally not
    scanned here, which saves a pass. `has_gaps` forces the scan, after loading has shown that they may have
    missing values.
    """
    table = settings.curves is True or is_table(backend, source, pieces)
    scans_features = (
        table or has_gaps or not source.schema.is_plain or rows < VALIDATION_ROWS or settings.time is not None
    )
    known = earlier.model if earlier else None
    if earlier and earlier.resumes and not (scans_features or earlier.model.curves):
        saved = saved or earlier.model.encoding
    if saved is not None:
        source = converted(source, saved.schema)
        sample = sample_of(backend, source, rows) if scans_features or saved.curves else None
        return Encoded(
            source, replace(saved, limits=None), sample and with_known_ranges(sample, known), table
        )
    scans_features = scans_features or bool(known and known.curves)
    if not scans_features:
        return Encoded(source, Encoding(source.schema), None, False, may_hide_gaps=True)
    # The store may have been imported with the option to impute missing values. A fit with `curves=True`
    # ignores that option, because curves have a feature of their own for a missing value.
    fills = settings.impute or settings.curves is not True and source.schema.reading.get("impute", False)
    may_add_curves = (
        settings.curves is True or settings.curves == "auto" and table and not settings.asks_for_plain_network
    )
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
    if not (settings.curves is True or for_gaps or may_add_curves and not only_counts):
        return encoded.without_curves()
    inputs = schema.n_numbers + sum(column.is_coded for column in schema.columns or ())
    if inputs > MAX_CURVE_COLUMNS:
        raise DpolyError(
            f"Curves are for tables of up to {MAX_CURVE_COLUMNS:,} columns, and this has {inputs:,}. Fit without them."
        )
    return encoded.with_curves(knot_count(rows, inputs), settings)


def _resuming(encoded: Encoded, model: Model, rows: int, settings: Settings) -> Encoded:
    """Return the encoding for a warm start that continues from the weights of `model`.

    It keeps the model's replacements for missing values. If the model has curves, the new knots include the
    model's, so that its curves can be represented exactly.
    """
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
