"""GECOClassifier and GECORegressor."""

from dataclasses import asdict, replace
from typing import Any, Self

import pandas as pd
from sklearn.base import ClassNamePrefixFeaturesOutMixin, RegressorMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from dpoly.data.containers import as_array
from dpoly.data.source import Source
from dpoly.errors import DpolyError
from dpoly.estimators.base import Classifier, Estimator, backend_for, is_distributed
from dpoly.export.layered import LayeredNetwork, layered
from dpoly.jobs.fit import fit
from dpoly.jobs.inspect import interactions
from dpoly.jobs.job import Job
from dpoly.models import explain
from dpoly.models.model import Model
from dpoly.models.schema import Schema
from dpoly.monitor.progress import Progress

_SHARED_DOC = """
    Parameters
    ----------
    n_neurons : int, default=40
        The most hidden units. The penalty may leave fewer; 0 gives a linear model.
    depth : {2, 3}, default=2
        2 has squares of linear functions. 3 also has products of three.
    alpha : float or "auto", default="auto"
        The penalty on the units, in whitened coordinates. "auto" chooses it by validation.
    solver : {"refined", "corrective", "greedy"}, default="refined"
        What follows each greedy step: descent on all weights, a refit of the matrix over the
        neurons' span (one output, depth 2), or a refit of the output weights.
    loss : str
        "logistic", "squared_hinge" or "squared" to classify; "squared" or "huber" to regress.
    linear_alpha : float or "auto", default="auto"
        The ridge on the linear weights. "auto" is alpha / 2, or on small data part of the search.
    whiten : bool, default=True
        False, with alpha=0, runs "greedy" and "corrective" as published.
    block_size : int or "auto", default="auto"
        The most units that a step adds: up to half of them for "refined", and otherwise 1.
    eigensolver : {"auto", "krylov", "power"}, default="auto"
        For one output. "auto" is block Krylov iteration, or the dense matrix where that is cheaper.
    tensor_step : {"alternating", "paper"}, default="alternating"
        How depth 3 finds cubes: alternating power iteration, or the paper's Figure 1.
    tau, delta : float, default=0.1
        The eigenvalue error and the chance of failure of Figure 1.
    tol : float or "auto", default="auto"
        Descent stops when iterations gain less than this share of the objective. "auto" is from
        1e-21 for tiny problems to 2e-3 for large ones.
    max_iter : int, default=1000
        The most iterations on all rows; for "greedy" and "corrective", in each refit.
    early_stopping : bool, default=False
        Hold out a fifth of the rows, or use `validation_data`, and keep the step that scores best.
    warm_start : bool, default=False
        Go on from the last fit, with its alpha unless a number is given.
    certify : bool or "auto", default="auto"
        Compute the duality gap. "auto" does so where one exists and is cheap.
    dtype : {"auto", "float32", "float64"}, default="auto"
        The precision of the blocks. "auto" is float64 up to four million values.
    device : {"cpu", "cuda"}, default="cpu"
    random_state : int, RandomState or None, default=0
    verbose : bool, default=False
        Show progress on standard error.
    %s

    Attributes
    ----------
    n_neurons_, alpha_, objective_, n_iter_ : what the fit reached, and in how many steps.
    gap_ : a bound on `objective_` minus the global minimum, or None.
    stop_reason_ : "converged", "max_neurons", "max_iter" or "early_stopping".
    history_ : a dictionary for each step, with its objective, validation scores, rounds and seconds.
    feature_importances_ : (n_features,), summing to 1.
"""


class _GECO(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Estimator):
    _task: str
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
        validation_data: tuple[Any, ...] | None = None,
    ) -> Self:
        """Fit on NumPy, pandas or SciPy input in this process, or on dask or zarr input on the current client.

        Rows of one of `groups` stay on one side of the validation split. `validation_data`, which is
        (X, y) or (X, y, sample_weight), takes that split's place.
        """
        options = self.get_params()
        warm = self.model_ if options.pop("warm_start") and hasattr(self, "model_") else None
        verbose, seed = options.pop("verbose"), self._seed(options.pop("random_state"))
        job = Job.of(task=self._task, seed=seed, **options)
        X = X if warm is None else self._in_order(X)
        source = self._source(X, y, sample_weight, groups, self._task == "classify")
        held = None if validation_data is None else _held_out(source.schema, validation_data)
        backend = backend_for(X, y, sample_weight, groups, *(validation_data or ()))
        with Progress(quiet=not verbose) as progress:
            result = fit(
                backend,
                source,
                job,
                validation=held,
                warm=warm,
                observers=[progress],
                name=type(self).__name__,
            )
        earlier = getattr(self, "history_", []) if warm else []
        self.history_ = earlier + [asdict(record) for record in result.history if record.step]
        return self._adopt(result.model)

    def _adopt(self, model: Model) -> Self:
        self.n_neurons_ = self._n_features_out = model.result["neurons"]
        self.alpha_, self.objective_, self.gap_ = (model.result[key] for key in ("alpha", "objective", "gap"))
        self.n_iter_, self.stop_reason_ = model.result["steps"], model.result["stop_reason"]
        self.feature_importances_ = explain.importances(model.function)
        return super()._adopt(model)

    def transform(self, X: Any) -> Any:
        """The neurons' activations, (n_rows, n_neurons_)."""
        return self._apply("transform", X)

    def attributions(self, X: Any) -> Any:
        """Each feature's part in each raw prediction, and last the prediction at the training mean.

        (n_rows, n_features + 1), with a third axis for several outputs. The sum over axis 1 is
        `decision_function(X)`, or a regressor's `predict(X)`.
        """
        return self._apply("attributions", X)

    def interactions(self, n: int = 10) -> pd.DataFrame:
        """The n pairs of features whose product has the largest coefficient, in standard deviations."""
        check_is_fitted(self)
        found = interactions(self.model_, n)
        return pd.DataFrame(found, columns=None if found else ["first", "second", "strength", "coefficient"])

    def to_layered(self) -> LayeredNetwork:
        """The raw prediction as affine maps and squares only. Its `to_onnx(path)` exports it."""
        check_is_fitted(self)
        return replace(layered(self.model_.function), names=self.model_.schema.names)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64"]
        return tags


def _held_out(schema: Schema, data: tuple[Any, ...]) -> Source:
    if not isinstance(data, tuple | list) or len(data) not in (2, 3):
        raise DpolyError("validation_data must be (X, y) or (X, y, sample_weight).")
    X = data[0]
    if schema.names is not None and hasattr(X, "columns"):
        if missing := [name for name in schema.names if name not in X.columns]:
            raise DpolyError(f"The validation data lacks the column {missing[0]!r}.")
        X = X[schema.names]
    features = as_array(X)
    return Source(replace(schema, width=features.shape[-1], columns=None), features, *map(as_array, data[1:]))


class GECOClassifier(Classifier, _GECO):
    __doc__ = "A polynomial network for two classes or many, which share its neurons.\n" + _SHARED_DOC % (
        'class_weight : dict, "balanced" or None, default=None'
    )
    _task = "classify"

    def __init__(
        self,
        n_neurons: int = 40,
        *,
        depth: int = 2,
        alpha: float | str = "auto",
        solver: str = "refined",
        loss: str = "logistic",
        class_weight: Any = None,
        linear_alpha: float | str = "auto",
        whiten: bool = True,
        block_size: int | str = "auto",
        eigensolver: str = "auto",
        tensor_step: str = "alternating",
        tau: float = 0.1,
        delta: float = 0.1,
        tol: float | str = "auto",
        max_iter: int = 1000,
        early_stopping: bool = False,
        warm_start: bool = False,
        certify: bool | str = "auto",
        dtype: str = "auto",
        device: str = "cpu",
        random_state: Any = 0,
        verbose: bool = False,
    ) -> None:
        self.n_neurons = n_neurons
        self.depth = depth
        self.alpha = alpha
        self.solver = solver
        self.loss = loss
        self.class_weight = class_weight
        self.linear_alpha = linear_alpha
        self.whiten = whiten
        self.block_size = block_size
        self.eigensolver = eigensolver
        self.tensor_step = tensor_step
        self.tau = tau
        self.delta = delta
        self.tol = tol
        self.max_iter = max_iter
        self.early_stopping = early_stopping
        self.warm_start = warm_start
        self.certify = certify
        self.dtype = dtype
        self.device = device
        self.random_state = random_state
        self.verbose = verbose


class GECORegressor(RegressorMixin, _GECO):
    __doc__ = "A polynomial network for one target or several, which share its neurons.\n" + _SHARED_DOC % (
        "huber_delta : float, default=0.25\n        Where the Huber loss turns linear, in standard deviations of y."
    )
    _task = "regress"

    def __init__(
        self,
        n_neurons: int = 40,
        *,
        depth: int = 2,
        alpha: float | str = "auto",
        solver: str = "refined",
        loss: str = "squared",
        huber_delta: float = 0.25,
        linear_alpha: float | str = "auto",
        whiten: bool = True,
        block_size: int | str = "auto",
        eigensolver: str = "auto",
        tensor_step: str = "alternating",
        tau: float = 0.1,
        delta: float = 0.1,
        tol: float | str = "auto",
        max_iter: int = 1000,
        early_stopping: bool = False,
        warm_start: bool = False,
        certify: bool | str = "auto",
        dtype: str = "auto",
        device: str = "cpu",
        random_state: Any = 0,
        verbose: bool = False,
    ) -> None:
        self.n_neurons = n_neurons
        self.depth = depth
        self.alpha = alpha
        self.solver = solver
        self.loss = loss
        self.huber_delta = huber_delta
        self.linear_alpha = linear_alpha
        self.whiten = whiten
        self.block_size = block_size
        self.eigensolver = eigensolver
        self.tensor_step = tensor_step
        self.tau = tau
        self.delta = delta
        self.tol = tol
        self.max_iter = max_iter
        self.early_stopping = early_stopping
        self.warm_start = warm_start
        self.certify = certify
        self.dtype = dtype
        self.device = device
        self.random_state = random_state
        self.verbose = verbose

    def predict(self, X: Any) -> Any:
        """(n_rows,), or (n_rows, n_targets). Lazy for dask input."""
        return self._apply("predict", X)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R², computed where the data is."""
        if any(map(is_distributed, (X, y, sample_weight))):
            return self._scores(X, y, sample_weight)["r2"]
        return super().score(X, y, sample_weight)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags
