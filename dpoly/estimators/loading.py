"""The public function `dpoly.load`, which reads a model file as a fitted estimator."""

from typing import Any

from dpoly.estimators.geco import GECOClassifier, GECORegressor
from dpoly.estimators.vca import VCA, VCAClassifier
from dpoly.files import Location
from dpoly.geco.settings import Settings
from dpoly.models.model import load_model

# The estimator class for each kind of model and task.
ESTIMATORS: dict[tuple[str, str], Any] = {
    ("polynomial", "classify"): GECOClassifier,
    ("polynomial", "multilabel"): GECOClassifier,
    ("polynomial", "regress"): GECORegressor,
    ("vanishing", "classify"): VCAClassifier,
    ("vanishing", "transform"): VCA,
}


def load(path: Location) -> Any:
    """Read a model file as a fitted estimator. Loading runs no code from the file.

    Parameters
    ----------
    path : str or path-like
        The file or URL that an estimator's `save`, `dpoly train` or `dpoly vca` wrote. A checkpoint's file or
        folder gives the best model of its fit so far.

    Returns
    -------
    GECOClassifier, GECORegressor, VCA or VCAClassifier
        The estimator that suits the model, with the parameters of its fit.

    Raises
    ------
    DpolyError
        If the file is missing, is damaged, or has a newer format than this version of dpoly reads.

    Examples
    --------
    >>> import dpoly
    >>> model = dpoly.load("model.dpoly")  # doctest: +SKIP
    >>> model.predict(X)  # doctest: +SKIP
    """
    model = load_model(path)
    estimator = ESTIMATORS["polynomial" if model.kind == "deep" else model.kind, model.task]()
    parameters = {**model.parameters, "random_state": model.parameters.get("seed")}
    parameters |= {} if model.kind == "vanishing" else Settings.given_by(model.parameters)
    estimator.set_params(**{name: parameters[name] for name in estimator.get_params() if name in parameters})
    return estimator._adopt(model)
