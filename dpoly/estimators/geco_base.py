"""The base class of `GECOClassifier` and `GECORegressor`, which fits, explains and exports their models."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from dpoly.engine.share import one_blas_thread
from dpoly.errors import DpolyError, check_number
from dpoly.estimators import offsets
from dpoly.estimators.arrays import as_array
from dpoly.estimators.base import Estimator, backend_for
from dpoly.estimators.containers import plain_features, row_axis_of
from dpoly.estimators.effects import Effects, effects_of, explanation_frame
from dpoly.estimators.inputs import (
    TextOptions,
    has_several_columns,
    labelled_source,
    training_source,
    values_for,
)
from dpoly.export.layered import LayeredNetwork, layered
from dpoly.export.rating import rating_table
from dpoly.export.raw import export_raw
from dpoly.export.sql import to_sql
from dpoly.files import Location
from dpoly.geco.settings import Settings
from dpoly.jobs.apply import drift
from dpoly.jobs.fit import fit
from dpoly.jobs.inspect import interactions
from dpoly.models.effects import USUAL_PAIRS
from dpoly.models.model import Model
from dpoly.monitor.progress import Progress
from dpoly.prepass.offsets import with_offset
from dpoly.sources.shuffles import in_one_order
from dpoly.sources.source import Source


class GECOEstimator(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Estimator):
    """The methods for fitting, explaining and exporting that the classifier and the regressor share."""

    random_state: Any
    warm_start: bool
    verbose: bool

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        groups: Any = None,
        *,
        offset: Any = None,
        validation_data: tuple[Any, ...] | None = None,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
        offset_val: Any = None,
    ) -> Self:
        """Fit the model.

        Data in memory is fitted on threads in this process. Dask and zarr input is fitted on the current
        `distributed.Client`, or in this process if there is none.

        Parameters
        ----------
        X : array-like, sparse matrix or frame of shape (n_rows, n_columns)
            The training rows: an array (NumPy, SciPy sparse, xarray, AnnData, dask or zarr), a frame (pandas,
            Arrow, dask, or any that narwhals knows, such as polars and DuckDB), or a list of rows. Frames and
            lists may hold text, dates and vectors. Any input may have missing values.
        y : array-like of shape (n_rows,) or (n_rows, n_outputs)
            The class labels, or the numeric targets. A classifier takes a 2-D y of 0 and 1 as several labels
            for each row.
        sample_weight : array-like of shape (n_rows,), default=None
            The weight of each row. With `alpha` given, a row of weight 3 counts exactly as three rows.
        groups : array-like of shape (n_rows,), default=None
            A group label for each row. The rows of a group stay on one side of the validation split, which
            matters wherever rows are near copies of each other.
        offset : array-like of shape (n_rows,) or str, default=None
            A known part of each row's raw prediction, or the name of the column of X that holds it. With a log
            link it is a logarithm, for two classes it is in log odds, and otherwise it is in the target's
            units. The methods that predict, score or explain then need an offset too.
        validation_data : tuple, default=None
            `(X, y)` or `(X, y, sample_weight)` of validation rows, which replace the fit's own split.
        X_val : array-like, sparse matrix or frame, default=None
            The validation rows. With `y_val`, this is an alternative to `validation_data`.
        y_val : array-like, default=None
            The targets of `X_val`.
        sample_weight_val : array-like, default=None
            The weights of the rows of `X_val`.
        offset_val : array-like or str, default=None
            The offset of the validation rows.

        Returns
        -------
        self
            The fitted estimator.

        Notes
        -----
        Later data is matched to the training columns by their labels, which may be of any type. Positions are
        used if one side has no labels, or if the labels differ and one side's are only 0, 1, 2, ... A model that
        was fitted on raw columns takes those columns, and not their one-hot features.

        Take X and y from the same dask frame. Their rows then stay paired through any merge or shuffle, which
        separate `compute` calls do not ensure. A pandas y is paired with a dask frame by index. Inputs of which
        only one comes from a dask shuffle are refused, because the rows of that one have no fixed order.
        """
        if any(each is not None for each in (X_val, y_val, sample_weight_val)):
            if X_val is None or y_val is None or validation_data is not None:
                raise DpolyError("Give the validation rows either as X_val and y_val, or as validation_data.")
            validation_data = X_val, y_val, sample_weight_val
        options = self.get_params()
        warm = self.model_ if options.pop("warm_start") and hasattr(self, "model_") else None
        verbose, seed = options.pop("verbose"), self._seed(options.pop("random_state"))
        text = TextOptions(**{name: options.pop(name) for name in TextOptions.declared()})
        task = "multilabel" if self._task == "classify" and has_several_columns(y) else self._task
        if warm:
            X, column = offsets.for_model(warm.schema, X, offset), warm.parameters.get("offset")
        elif offset is None:
            column = None
        else:
            X, column = offsets.for_fit(X, offset, row_axis_of(X, y, sample_weight, groups))
        if offset_val is not None and (validation_data is None or column is None):
            raise DpolyError("offset_val is for a fit with an offset and validation rows. Leave it out.")
        settings = Settings(task=task, seed=seed, offset=column, **options)
        source = training_source(self, X, y, sample_weight, groups, task, warm.schema if warm else None, text)
        held = None if validation_data is None else _held_out(source, settings, validation_data, offset_val)
        backend = backend_for(X, y, sample_weight, groups, *(validation_data or ()))
        with Progress(quiet=not verbose) as progress:
            result = fit(
                backend,
                source,
                settings,
                validation=held,
                warm=warm,
                observers=[progress],
                name=type(self).__name__,
                # A regression needs validation rows to calibrate its intervals, which may take a second fit
                # without those rows. None leaves that decision to `fit`, and False forbids the second fit.
                may_refit=None if task == "regress" and not (warm and warm.spread) else False,
            )
        earlier = getattr(self, "history_", []) if warm else []
        by_step = {record.step: asdict(record) for record in result.history if record.step}
        self.history_ = earlier + list(by_step.values())
        return self._adopt(result.model)

    def _adopt(self, model: Model) -> Self:
        self.n_neurons_ = self._n_features_out = model.result["neurons"]
        self.alpha_, self.objective_, self.gap_ = (model.result[key] for key in ("alpha", "objective", "gap"))
        self.linear_alpha_, self.cube_alpha_ = model.result["linear_alpha"], model.result["cube_alpha"]
        self.frequency_power_ = model.result.get("frequency_power")
        self.shares_ = model.result.get("shares")
        self.validation_ = model.result.get("validation")
        self.dtype_ = model.result.get("dtype")
        self.n_iter_, self.stop_reason_ = model.result["steps"], model.result["stop_reason"]
        self.curves_, self.layers_ = model.curves is not None, model.function.n_layers
        self.__dict__.pop("feature_importances_", None)
        return super()._adopt(model)

    @cached_property
    def feature_importances_(self) -> Any:
        """The importance of each column of X, as an array of shape (n_features_in_,) that sums to 1.

        A column's importance is the root mean square of all terms that involve it. It describes the column as
        given, and not its encoded features. It is computed on first use.
        """
        check_is_fitted(self)
        with one_blas_thread():
            shares, place = self.model_.importances(), self.model_.schema.offset_place
        return shares if place is None else np.delete(shares, place)

    def transform(self, X: Any) -> Any:
        """Compute the neurons' activations. Product layers are not included.

        Parameters
        ----------
        X : array-like, sparse matrix or frame of shape (n_rows, n_columns)
            Rows with the columns that `fit` was given, in any container that `fit` accepts.

        Returns
        -------
        ndarray of shape (n_rows, n_neurons_)
            The value of each neuron on each row. For dask input, the result is a lazy dask array.
        """
        return self._apply_to_columns("transform", self._with_any_offset(X))

    def attributions(self, X: Any, *, offset: Any = None) -> Any:
        """Split each raw prediction into one contribution for each column, and a baseline.

        For numeric columns without curves, the contributions are integrated gradients in closed form, and the
        baseline is the raw prediction at the training mean. For any other model they are the values of `explain`.

        Parameters
        ----------
        X : array-like, sparse matrix or frame of shape (n_rows, n_columns)
            Rows with the columns that `fit` was given, in any container that `fit` accepts.
        offset : array-like of shape (n_rows,), float or str, default=None
            Only for a model that was fitted with an offset: its values, one number for all rows, or the name of
            a column of X. It may be left out if X has the offset column of the fit.

        Returns
        -------
        ndarray of shape (n_rows, n_columns + 1) or (n_rows, n_columns + 1, n_outputs)
            The contributions of the columns as given (not of their encoded features), and last the baseline.
            The sum over axis 1 is exactly the raw prediction: `decision_function(X)`, or a regressor's
            `predict(X)`, or with a log link its logarithm. For dask input, the result is a lazy dask array.

        Notes
        -----
        An offset counts as a column. Beside an offset, a sparse matrix of over 256 columns counts as one
        column, named `X`.
        """
        return self._apply("attributions", X, offset=offset)

    def explain(self, X: Any, *, offset: Any = None) -> Any:
        """Split each raw prediction into one contribution for each column, as a frame.

        At depth 2, a column gets its own curve and half of each of its pairs, which are its Shapley values when
        the columns are taken as independent. Product layers are split by integrated gradients.

        Parameters
        ----------
        X : array-like, sparse matrix or frame of shape (n_rows, n_columns)
            Rows with the columns that `fit` was given, in any container that `fit` accepts.
        offset : array-like of shape (n_rows,), float or str, default=None
            Only for a model that was fitted with an offset: its values, one number for all rows, or the name of
            a column of X. It may be left out if X has the offset column of the fit.

        Returns
        -------
        pandas.DataFrame
            A column for each column of the model, and last the `baseline`. A row sums exactly to the raw
            prediction: `decision_function(X)`, or a regressor's `predict(X)`, or with a log link its logarithm.
            With several outputs, the frame's columns are pairs (output, column). The frame has the index of a
            pandas X, and is a lazy dask frame for dask input.
        """
        check_is_fitted(self)
        X = offsets.for_model(self.model_.schema, X, offset)
        X = in_one_order([plain_features(X, self.model_.schema.reading.get("row_axis"))])[0]
        parts = self._apply_to_columns("explanations", X)
        return explanation_frame(self.model_, parts, X)

    def effects(self, n_pairs: int = USUAL_PAIRS) -> Effects:
        """Describe the model as a curve for each column and a surface for each of the strongest pairs.

        Parameters
        ----------
        n_pairs : int, default=6
            The largest number of pairs of columns to return.

        Returns
        -------
        Effects
            The baseline, the curves and the surfaces, on the scale of the raw prediction.
        """
        check_is_fitted(self)
        check_number("n_pairs", n_pairs, numbers.Integral, 0, math.inf)
        with one_blas_thread():
            return effects_of(self.model_, n_pairs)

    def drift(self, X: Any) -> pd.DataFrame:
        """Measure how far the distribution of each column has moved from that of the training rows.

        Parameters
        ----------
        X : array-like, sparse matrix or frame of shape (n_rows, n_columns)
            Rows with the columns that `fit` was given, in any container that `fit` accepts.

        Returns
        -------
        pandas.DataFrame
            A row for each column of the model, indexed by name, with the most changed first. Its columns are:

            - `psi`: the population stability index;
            - `gaps`: the number of missing values;
            - `unseen`: the number of values whose category training never saw;
            - `out_of_range`: the number of values outside the training range;
            - `moved`: whether `psi` is at least 0.1 and a G-test gives a p-value below 1e-5.

        Raises
        ------
        DpolyError
            If the model has no profile of its training columns, as models of images and embeddings have not.
        """
        check_is_fitted(self)
        values, given = values_for(self.model_.schema, self._with_any_offset(X))
        found = drift(backend_for(X), self.model_, Source(given, as_array(values)))
        place, columns = self.model_.schema.offset_place, self.model_.schema.all_columns
        # The offset column was filled with zeros above, so its drift is meaningless and is left out.
        offset = [] if place is None else [columns[place].name]
        return pd.DataFrame(found).set_index("column").drop(index=offset, errors="ignore")

    def to_onnx(
        self,
        path: Location,
        *,
        dtype: str = "float64",
        interval: float | None = None,
        overwrite: bool = False,
    ) -> None:
        """Write the whole model as one ONNX graph, from raw columns to the answer.

        The graph has an input for each named column, or the one input `X`. A classifier's outputs are `label`
        and either `probabilities` or `scores`. A regressor's output is `prediction`. This needs the `onnx` extra.

        Parameters
        ----------
        path : str or path-like
            The file or URL to write.
        dtype : {"float64", "float32"}, default="float64"
            The precision of the graph. float32 halves the file, and is refused if it would round a column by
            over a thousandth of its range.
        interval : float, default=None
            For a regressor, the coverage of a prediction interval, such as 0.9. The graph then also has the
            outputs `lower` and `upper`.
        overwrite : bool, default=False
            Whether to replace an existing file. Otherwise an existing file raises `DpolyError`.
        """
        self._check_writing(path, overwrite)
        export_raw(self.model_, path, dtype, overwrite, interval)

    def to_table(self) -> pd.DataFrame:
        """Return the model as a rating table, whose terms add up to the raw prediction.

        The model must have one output, curves, depth 2 and no product layers. It may have no tags, vectors or
        hashed columns, and its pairs may take up to 1,048,576 rows of the table.

        Returns
        -------
        pandas.DataFrame
            A row for the base, and one for each band, knot, category and cell of a pair. Its columns are:

            - `column`, `kind`, `level`, `value`: the column, the kind of row, its text, and its number if any;
            - `column_2`, `kind_2`, `level_2`, `value_2`: the same for the second column of a pair;
            - `term`: what the row adds to the raw prediction;
            - `bend`: only if the curves are parabolas between their knots. At the fraction s of the way to
              the next knot, add `bend * s * (1 - s)` to the interpolated term;
            - `factor`: `exp(term)`, only with a log link or the logistic loss;
            - `rows`, `weight`: the number of training rows behind the term, and their total weight.
        """
        check_is_fitted(self)
        return rating_table(self.model_)

    def to_sql(
        self,
        dialect: str = "duckdb",
        table: str | Sequence[str] = "data",
        *,
        keep: Sequence[str] = (),
        offset: str | int | None = None,
    ) -> str:
        """Return the model as one SQL SELECT statement without joins.

        The model must have one output, depth 2 and no product layers. This needs the `sql` extra.

        Parameters
        ----------
        dialect : {"duckdb", "postgresql", "sqlite"}, default="duckdb"
            The database that will run the query.
        table : str or sequence of str, default="data"
            The table to read. It may be qualified, as `"main.policies"` or `("main", "policies")`.
        keep : sequence of str, default=()
            Columns of the table to copy to the result before the prediction, such as a key.
        offset : str or 0, default=None
            For a model with an offset, the name of the column that holds it, or 0 for no offset. By default
            it is the column that the fit used, or `offset` if the fit was given values.

        Returns
        -------
        str
            A query that gives the `prediction` for each row of the table, and with the logistic loss also the
            `probability` of the second class.
        """
        check_is_fitted(self)
        if not (offset is None or isinstance(offset, str) or offset == 0):
            raise DpolyError(f"The offset of a query is the name of a column, or 0 for none, not {offset!r}.")
        model = (
            self.model_
            if offset is None
            else self.model_.with_offset_from(str(offset) if offset != 0 else None)
        )
        return to_sql(model, dialect, table, [keep] if isinstance(keep, str) else keep)

    def _with_any_offset(self, X: Any) -> Any:
        """Add an offset of 0 to X if the model has an offset, for methods whose result does not depend on it."""
        check_is_fitted(self)
        return X if self.model_.schema.offset_place is None else offsets.for_model(self.model_.schema, X, 0.0)

    def interactions(self, n: int = 10) -> pd.DataFrame:
        """List the pairs of columns that interact most strongly.

        The meaning of a pair's strength depends on the model:

        - With curves or columns of many categories, it is the root mean square of the pair's surface.
        - With product layers, it is the root mean square of all terms that involve both columns.
        - Otherwise it is the size of the coefficient of the product of two features, each measured in standard
          deviations. At depth 3 that coefficient is taken at the training mean.

        Parameters
        ----------
        n : int, default=10
            The largest number of pairs to return.

        Returns
        -------
        pandas.DataFrame
            A row for each pair, the strongest first, with the names `first` and `second` and the `strength`.
            Where the strength comes from a coefficient, the frame also has the signed `coefficient`, and with
            several outputs the `output` that it affects most.
        """
        check_is_fitted(self)
        with one_blas_thread():
            found = interactions(self.model_, n)
        return pd.DataFrame(found, columns=None if found else ["first", "second", "strength", "coefficient"])

    def to_layered(self) -> LayeredNetwork:
        """Return the raw prediction as a network of affine maps and squares only.

        The model must have been fitted with `curves=False` and without an offset. The result is the polynomial
        alone: it does not fill missing values, clamp far inputs, sort quantiles, apply a floor, or limit the
        outputs of product layers. A model with product layers therefore gives a warning.

        Returns
        -------
        LayeredNetwork
            A callable network, which takes the encoded features and can be exported by its `to_onnx`.
        """
        check_is_fitted(self)
        schema = self.model_.schema
        return replace(
            layered(self.model_.plain_polynomial()), names=schema.labels() if schema.is_named else None
        )

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64"]
        return tags


def _held_out(source: Source, settings: Settings, data: tuple[Any, ...], offset: Any) -> Source:
    """Build the `Source` of the user's validation rows, read with the same columns as the training `source`."""
    if not isinstance(data, tuple | list) or len(data) not in (2, 3):
        raise DpolyError("validation_data must be (X, y) or (X, y, sample_weight).")
    X = data[0]
    if settings.offset is not None:
        X = offsets.for_model(with_offset(source, settings)[0].schema, X, offset, "offset_val")
    return labelled_source(source.schema, X, data[1], data[2] if data[2:] else None)
