"""The estimators of polynomial networks, `GECOClassifier` and `GECORegressor`."""

from inspect import cleandoc
from typing import Any

from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils.validation import check_is_fitted

from dpoly.estimators.base import Classifier
from dpoly.estimators.geco_base import GECOEstimator
from dpoly.estimators.inputs import TextOptions, as_amounts, is_distributed
from dpoly.estimators.parameters import public_estimator
from dpoly.geco.settings import Settings
from dpoly.jobs.apply import USUAL_COVERAGE
from dpoly.losses import LOSSES, make_loss
from dpoly.options import OneOf, Option

# The estimators' parameters that are not fields of the solver's `Settings`.
_OWN_PARAMETERS = {
    **TextOptions.declared(),
    "warm_start": Option(
        False,
        OneOf(True, False),
        "Continue from the fitted or loaded model when `fit` is called again. That call may be given all rows so "
        "far, or only the new ones.",
    ),
    "verbose": Option(False, OneOf(True, False), "Show the fit's progress on standard error."),
}
# The sections that the docstrings of both estimators share. `public_estimator` fills in PARAMETERS.
_SHARED_DOC = """
The network is a sum of neurons, each the square of a linear function of the features (at depth 3, also the
product of three). GECO adds neurons greedily. With the default parameters the fit chooses the regularisation
strength, the number of neurons, the curves and the product layers by validation, and the columns need no
scaling or encoding. The estimator passes scikit-learn's `check_estimator`, and works with `Pipeline`,
`GridSearchCV`, `clone` and pickle.

Only `n_neurons` may be given by position. Wrong input or parameters raise `dpoly.DpolyError`, which is a
`ValueError`.

PARAMETERS

Attributes
----------
n_neurons_ : int
    The number of neurons in the network, not counting product layers.
curves_ : bool
    Whether the model passes each numeric column through a learned piecewise-linear curve.
layers_ : int
    The number of product layers, or 0 if the model has none.
alpha_ : float
    The regularisation strength on the neurons.
linear_alpha_ : float
    The strength of the ridge penalty on the linear weights.
cube_alpha_ : float or None
    The regularisation strength on the cubic neurons of depth 3, or None if the fit admitted none.
frequency_power_ : float or None
    The power of a feature's frequency in its penalty, or None if the features are not sparse counts.
shares_ : int or None
    The number of parts of the rows that took stochastic gradient steps in parallel, or None if the fit took no
    such steps.
dtype_ : {"int8", "float32", "float64"} or None
    The precision in which the fit held the features, or None if a loaded model file does not record it.
objective_ : float
    The network's final training objective: the mean loss plus the penalties.
gap_ : float or None
    The duality gap, which is an upper bound on `objective_` minus the global minimum. It is None if it was not
    computed; see `certify`.
n_iter_ : int
    The number of steps that the fit took.
stop_reason_ : {"converged", "max_neurons", "max_iter", "max_seconds", "early_stopping"}
    Why the network's training ended. It is also `"max_seconds"` if the product layers ran out of time.
validation_ : dict or None
    The scores on the validation rows, or None if no rows were held out. `metric` names the main metric, `score`
    is its value, and `baseline` is that of a constant prediction. `weighted` tells whether row weights counted,
    and `method` how the rows were held out. The other keys are further metrics.
history_ : list of dict
    One dictionary for each step, ready for `pandas.DataFrame`. Its keys include `step`, `phase`, `seconds`,
    `rounds`, `neurons`, `alpha`, `objective`, `validation_loss` and `validation_score`. A warm start appends to
    it. An estimator from `dpoly.load` does not have this attribute.
feature_importances_ : ndarray of shape (n_features_in_,)
    For each column of X, the root mean square of all terms that involve it, scaled so that the values sum to 1.
n_features_in_ : int
    The number of columns of X, before encoding and without an offset column.
feature_names_in_ : ndarray of shape (n_features_in_,)
    The names of those columns. It exists only if the columns of X had names.
model_ : dpoly.models.model.Model
    The fitted model, which `save` writes. Its interface is internal.
{own_attributes}
Notes
-----
**Common settings.**

- `layers=0` gives a quicker fit, and a model of curves and pairs of columns alone.
- `alpha=earlier.alpha_` skips the search, given an earlier fit on similar data.
- `monotonic_cst={"age": 1}` keeps the prediction from falling as age rises, and -1 keeps it from rising.
- `interaction_cst=[["age", "region"]]` allows only that pair, and `[]` gives an additive model.
- `bands={"age": [25, 40]}` gives age a step function with these edges.
- `max_seconds` may be overrun by a little more than one pass over the data. On many rows it is also the budget
  that the fit plans for.
{own_settings}
**The published algorithms.** `solver="greedy"` is the algorithm of the GECO paper, and `solver="corrective"`
that of Shalev-Shwartz's 2013 talk, which takes one output at depth 2. They run as published with `whiten=False`
and `alpha=0`. The paper's step is `block_size=1` with `eigensolver="power"`, and its Figure 1 is
`tensor_step="paper"` with `tau` and `delta`.

**Repeating a fit.** A given `depth`, `solver` or `alpha` asks for a particular network. `curves="auto"` then
adds curves only if there are missing values, and `layers="auto"` adds no layers, as is also the case with a
given `n_neurons`. `n_neurons="auto"` doubles the limit from 40 up to 320 neurons, but a given `alpha` leaves it
at 40. To repeat a fit without its search, pass its `curves_`, `layers_`, `alpha_` and `linear_alpha_`, its
`n_neurons_` if that is above 40, and for sparse counts its `frequency_power_`. The layers are then trained again
beside that network.

**Precision.** With `dtype="auto"`, a fit uses float64 for up to four million values, and for up to 6,000 rows if
it has curves or sparse counts. Larger data gets float32, or int8 where that rounding is harmless.

**Unusual rows.** Methods that predict warn of categories that training never saw, and of numbers far outside the
training range.
"""


def _class_docstring(summary: str, own_attributes: str, own_settings: str, example: str) -> str:
    """The docstring of one estimator: `_SHARED_DOC`, with the parts that are particular to that estimator."""
    shared = _SHARED_DOC.replace("{own_attributes}", own_attributes).replace("{own_settings}", own_settings)
    return f"{summary}\n{shared}\nExamples\n--------\n{cleandoc(example)}\n"


@public_estimator(Settings, "classify", **_OWN_PARAMETERS)
class GECOClassifier(Classifier, GECOEstimator):
    __doc__ = _class_docstring(
        "A polynomial network that classifies: two classes, many classes, or several labels for each row.",
        own_attributes=(
            "classes_ : ndarray of shape (n_classes,)\n"
            "    The class labels. With several labels for each row, the positions 0, 1, ... of the columns of y.\n"
        ),
        own_settings='- `loss="squared_hinge"` and `loss="squared"` give a classifier without probabilities.\n',
        example="""
        >>> from sklearn.datasets import load_breast_cancer
        >>> from dpoly import GECOClassifier
        >>> X, y = load_breast_cancer(return_X_y=True, as_frame=True)
        >>> model = GECOClassifier().fit(X, y)
        >>> model.predict_proba(X).shape
        (569, 2)
        >>> model.validation_["metric"]
        'accuracy'
        """,
    )

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


@public_estimator(Settings, "regress", **_OWN_PARAMETERS)
class GECORegressor(RegressorMixin, GECOEstimator):
    __doc__ = _class_docstring(
        "A polynomial network for regression, on one target or on several that share its neurons.",
        own_attributes="",
        own_settings=(
            '- `loss="huber"`, with `huber_delta`, resists outliers.\n'
            '- `loss="poisson"`, `"gamma"` and `"tweedie"` suit counts, positive amounts, and amounts that are\n'
            "  often 0. They have a log link: the raw prediction is the logarithm of the prediction.\n"
            '- `loss="quantile"` predicts the one or several quantiles in `quantile`.\n'
        ),
        example="""
        >>> from sklearn.datasets import load_diabetes
        >>> from dpoly import GECORegressor
        >>> X, y = load_diabetes(return_X_y=True, as_frame=True)
        >>> model = GECORegressor(layers=0).fit(X, y)
        >>> model.predict(X).shape
        (442,)
        >>> model.predict_interval(X, coverage=0.9).shape
        (442, 2)
        """,
    )
    loss: str

    def predict(self, X: Any, *, offset: Any = None) -> Any:
        """Predict the target of each row.

        Parameters
        ----------
        X : array-like, sparse matrix or frame of shape (n_rows, n_columns)
            Rows with the columns that `fit` was given, in any container that `fit` accepts.
        offset : array-like of shape (n_rows,), float or str, default=None
            Only for a model that was fitted with an offset: its values, one number for all rows, or the name of
            a column of X. It may be left out if X has the offset column of the fit.

        Returns
        -------
        ndarray of shape (n_rows,) or (n_rows, n_outputs)
            The predictions, with a column for each of several targets or quantiles.
            For dask input, the result is a lazy dask array.
        """
        return self._apply("predict", X, offset=offset)

    def predict_interval(self, X: Any, coverage: float = USUAL_COVERAGE, *, offset: Any = None) -> Any:
        """Predict an interval that holds each row's target with a given probability.

        The intervals are calibrated on the fit's validation rows, so they hold for rows like those. If the rows
        to predict come later than the training rows, fit with `time`.

        Parameters
        ----------
        X : array-like, sparse matrix or frame of shape (n_rows, n_columns)
            Rows with the columns that `fit` was given, in any container that `fit` accepts.
        coverage : float, default=0.9
            The probability that the target lies in the interval, up to 0.999. The fit must have had enough
            validation rows: 19 for 0.9, and 199 for 0.99.
        offset : array-like of shape (n_rows,), float or str, default=None
            Only for a model that was fitted with an offset: its values, one number for all rows, or the name of
            a column of X. It may be left out if X has the offset column of the fit.

        Returns
        -------
        ndarray of shape (n_rows, 2) or (n_rows, n_targets, 2)
            The lower and the upper end of each interval. For dask input, the result is a lazy dask array.
        """
        check_is_fitted(self)
        self.model_.interval_factors(coverage)
        return self._apply("interval", X, coverage, offset=offset)

    def score(self, X: Any, y: Any, sample_weight: Any = None, *, offset: Any = None) -> float:
        """Compute the coefficient of determination R². Distributed data is scored on the workers.

        A model of several quantiles is scored by the mean of its predicted quantiles.

        Parameters
        ----------
        X : array-like, sparse matrix or frame of shape (n_rows, n_columns)
            Rows with the columns that `fit` was given, in any container that `fit` accepts.
        y : array-like of shape (n_rows,) or (n_rows, n_targets)
            The true targets.
        sample_weight : array-like of shape (n_rows,), default=None
            The weight of each row.
        offset : array-like of shape (n_rows,), float or str, default=None
            Only for a model that was fitted with an offset: its values, one number for all rows, or the name of
            a column of X. It may be left out if X has the offset column of the fit.

        Returns
        -------
        float
            R², which is 1 for perfect predictions and 0 for always predicting the mean of y.
        """
        check_is_fitted(self)
        if any(map(is_distributed, (X, y, sample_weight))) or len(self.model_.quantiles) > 1:
            return self._scores(X, y, sample_weight, offset)["r2"]
        return r2_score(
            as_amounts(self._targets(y)), self.predict(X, offset=offset), sample_weight=sample_weight
        )

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        known = isinstance(self.loss, str) and self.loss in LOSSES["regress"]
        tags.target_tags.positive_only = (
            known and make_loss("regress", self.loss, self.get_params()).has_log_link
        )
        return tags
