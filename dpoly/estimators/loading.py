"""From a model file to a fitted estimator."""

from typing import Any

from dpoly.estimators.geco import GECOClassifier, GECORegressor
from dpoly.estimators.vca import VCA, VCAClassifier
from dpoly.files import Location
from dpoly.geco.settings import Settings
from dpoly.models.model import load_model

ESTIMATORS: dict[tuple[str, str], Any] = {
    ("polynomial", "classify"): GECOClassifier,
    ("polynomial", "multilabel"): GECOClassifier,
    ("polynomial", "regress"): GECORegressor,
    ("vanishing", "classify"): VCAClassifier,
    ("vanishing", "transform"): VCA,
}


def load(path: Location) -> Any:
    """The fitted estimator of a model file or URL. Loading runs no code from the file."""
    model = load_model(path)
    estimator = ESTIMATORS["polynomial" if model.kind == "deep" else model.kind, model.task]()
    parameters = {**model.parameters, "random_state": model.parameters.get("seed")}
    parameters |= {} if model.kind == "vanishing" else Settings.given_by(model.parameters)
    estimator.set_params(**{name: parameters[name] for name in estimator.get_params() if name in parameters})
    return estimator._adopt(model)
